// For GPUs. A work-group makes one tile of the result. It stages both operands in local memory, a
// slice at a time, and each work-item keeps ITEM_ROWS x ITEM_COLUMNS sums in registers.

#define TILE_ROWS (GROUP_ROWS * ITEM_ROWS)
#define TILE_COLUMNS (GROUP_COLUMNS * ITEM_COLUMNS)
#define GROUP_SIZE (GROUP_ROWS * GROUP_COLUMNS)
#define SLICE 16

// One more float in each line of a slice spreads a column over the banks of local memory.
#define LINE(count) ((count) + 1)

INLINE int item_index(void) { return (int)(get_local_id(1) * GROUP_COLUMNS + get_local_id(0)); }

// An index past the end stands for the last.
INLINE void tabulate(local Place* places, int count, constant Axis* axis, int first, int length) {
  for (int i = item_index(); i < count; i += GROUP_SIZE) {
    places[i] = locate(axis, min(first + i, length - 1));
  }
}

INLINE float read(global const float* data, constant Matrix* matrix, int index) {
  if (matrix->skew == 0) return data[index];
  return as_float(vload4(index, (global const uchar*)data + matrix->skew));
}

// Neighbouring work-items read neighbouring floats, whichever way the matrix lies.
INLINE void stage(local float* slice, global const float* data, constant Matrix* matrix,
                  local const Place* rows, int count, local const Place* terms, int depth) {
  const int first = matrix->start + first_offset(matrix);
  for (int i = item_index(); i < count * SLICE; i += GROUP_SIZE) {
    const int row = matrix->is_column_major ? i % count : i / SLICE;
    const int term = matrix->is_column_major ? i / count : i % SLICE;
    const Place a = rows[row], b = terms[term];
    const bool is_inside = !matrix->is_padded || ((uint)(matrix->y + a.y + b.y) < matrix->height &&
                                                  (uint)(matrix->x + a.x + b.x) < matrix->width);
    float value = 0;
    if (is_inside && term < depth) value = read(data, matrix, first + a.offset + b.offset);
    slice[term * LINE(count) + row] = value;
  }
}

INLINE int index_of(constant Matrix* matrix, int row, int column) {
  return matrix->start + first_offset(matrix) + locate(&matrix->rows, row).offset +
         locate(&matrix->columns, column).offset;
}

#define EACH_SUM                                        \
  _Pragma("unroll") for (int r = 0; r < ITEM_ROWS; ++r) \
      _Pragma("unroll") for (int c = 0; c < ITEM_COLUMNS; ++c)

kernel __attribute__((reqd_work_group_size(GROUP_COLUMNS, GROUP_ROWS, 1))) void multiply(
    constant Product* p, global const float* left, global const float* right,
    global const float* bias, global float* result) {
  local Place left_rows[TILE_ROWS], right_rows[TILE_COLUMNS];
  local Place left_terms[SLICE], right_terms[SLICE];
  local float left_slice[SLICE * LINE(TILE_ROWS)], right_slice[SLICE * LINE(TILE_COLUMNS)];

  const int top = get_group_id(1) * TILE_ROWS, edge = get_group_id(0) * TILE_COLUMNS;
  const int y = get_local_id(1), x = get_local_id(0);
  tabulate(left_rows, TILE_ROWS, &p->left.rows, top, p->rows);
  tabulate(right_rows, TILE_COLUMNS, &p->right.rows, edge, p->columns);

  float sums[ITEM_ROWS][ITEM_COLUMNS], totals[ITEM_ROWS][ITEM_COLUMNS];
  EACH_SUM sums[r][c] = totals[r][c] = 0;

  for (int done = 0; done < p->depth; done += SLICE) {
    tabulate(left_terms, SLICE, &p->left.columns, done, p->depth);
    tabulate(right_terms, SLICE, &p->right.columns, done, p->depth);
    barrier(CLK_LOCAL_MEM_FENCE);  // the places are there, and the last slices are used up
    stage(left_slice, left, &p->left, left_rows, TILE_ROWS, left_terms, p->depth - done);
    stage(right_slice, right, &p->right, right_rows, TILE_COLUMNS, right_terms, p->depth - done);
    barrier(CLK_LOCAL_MEM_FENCE);
    for (int term = 0; term < SLICE; ++term) {
      local const float* a = left_slice + term * LINE(TILE_ROWS) + y;
      local const float* b = right_slice + term * LINE(TILE_COLUMNS) + x;
      EACH_SUM sums[r][c] = a[r * GROUP_ROWS] * b[c * GROUP_COLUMNS] + sums[r][c];
    }
    if ((done + SLICE) % SUM_BLOCK == 0) {
      EACH_SUM {
        totals[r][c] += sums[r][c];
        sums[r][c] = 0;
      }
    }
  }

  EACH_SUM totals[r][c] += sums[r][c];
  for (int i = 0; i < ITEM_ROWS * ITEM_COLUMNS; ++i) {
    const int row = top + i / ITEM_COLUMNS * GROUP_ROWS + y;
    const int column = edge + i % ITEM_COLUMNS * GROUP_COLUMNS + x;
    if (row >= p->rows || column >= p->columns) continue;
    float total = 0;  // picked with constant indexes, so that the array can stay in registers
    EACH_SUM total = i == r * ITEM_COLUMNS + c ? totals[r][c] : total;
    float added = 0;
    if (p->has_bias) added = p->beta * read(bias, &p->bias, index_of(&p->bias, row, column));
    result[index_of(&p->result, row, column)] = p->alpha * total + added;
  }
}
