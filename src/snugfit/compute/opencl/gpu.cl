// For GPUs. A work-group makes one tile of the result. It stages both operands in local memory, a
// slice at a time, and each work-item keeps ITEM_ROWS x ITEM_COLUMNS sums in registers.

#define ITEM_ROWS (TILE_ROWS / GROUP_ROWS)
#define ITEM_COLUMNS (TILE_COLUMNS / GROUP_COLUMNS)
#define SLICE 16

// One more float in each line of a slice spreads a column over the banks of local memory.
#define LINE(count) ((count) + 1)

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
                  int batch, local const Place* rows, int count, local const Place* terms,
                  int depth) {
  const int first = matrix->start + first_offset(matrix, batch);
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

// The same for encoded weights, of which each work-item takes eight.
INLINE void stage_encoded(local float* slice, global const float* data, constant Matrix* matrix,
                          Scales scales, local const Place* rows, int count,
                          local const Place* terms, int depth) {
  const int step = matrix->is_column_major ? 1 : LINE(count);
  for (int i = 8 * item_index(); i < count * SLICE; i += 8 * GROUP_SIZE) {
    const int row = matrix->is_column_major ? i % count : i / SLICE;
    const int term = matrix->is_column_major ? i / count : i % SLICE;
    const int index = (rows[row].offset + terms[term].offset) & ~7;
    float8 values = 0;
    if (term < depth) values = decode_eight(bytes_in(data, matrix), matrix->encoding, scales, index);
    EACH(j, 8) {
      slice[term * LINE(count) + row + j * step] = values.s0;
      values = values.s12345670;
    }
  }
}

INLINE int index_of(constant Matrix* matrix, int batch, int row, int column) {
  return matrix->start + first_offset(matrix, batch) + locate(&matrix->rows, row).offset +
         locate(&matrix->columns, column).offset;
}

#define EACH_SUM EACH(r, ITEM_ROWS) EACH(c, ITEM_COLUMNS)

// Each of this work-item's places in the result. Arrays are indexed only in `EACH_SUM`, by
// constants, so that they can stay in registers.
#define EACH_PLACE                                                       \
  for (int i = 0, row, column; i < ITEM_ROWS * ITEM_COLUMNS; ++i)        \
    if (row = corner.top + i / ITEM_COLUMNS * GROUP_ROWS + y,            \
        column = corner.edge + i % ITEM_COLUMNS * GROUP_COLUMNS + x,     \
        row < p->rows && column < p->columns)

KERNEL multiply(constant Product* p, global const float* left, global const float* right,
                global const float* bias, global float* result, global int* tally) {
  local Place left_rows[TILE_ROWS], right_rows[TILE_COLUMNS];
  local Place left_terms[SLICE], right_terms[SLICE];
  local float left_slice[SLICE * LINE(TILE_ROWS)], right_slice[SLICE * LINE(TILE_COLUMNS)];

  const Corner corner = find_corner(p);
  const Scales scales = SCALES_IN(bias, p);
  const int batch = corner.batch, y = get_local_id(1), x = get_local_id(0);
  const int stop = p->span.stop_term;
  tabulate(left_rows, TILE_ROWS, &p->left.rows, corner.top, p->rows);
  tabulate(right_rows, TILE_COLUMNS, &p->right.rows, corner.edge, p->columns);

  float sums[ITEM_ROWS][ITEM_COLUMNS], totals[ITEM_ROWS][ITEM_COLUMNS];
  EACH_SUM sums[r][c] = totals[r][c] = 0;
  const bool goes_on = p->accumulates || p->span.first_term > 0;
  if (goes_on || p->has_bias) {
    EACH_PLACE {
      const float before =
          goes_on ? result[index_of(&p->result, batch, row, column)]
                  : p->beta * read(bias, &p->bias, index_of(&p->bias, batch, row, column));
      EACH_SUM totals[r][c] = i == r * ITEM_COLUMNS + c ? before : totals[r][c];
    }
  }

  for (int done = p->span.first_term; done < stop; done += SLICE) {
    tabulate(left_terms, SLICE, &p->left.columns, done, stop);
    tabulate(right_terms, SLICE, &p->right.columns, done, stop);
    barrier(CLK_LOCAL_MEM_FENCE);  // the places are there, and the last slices are used up
    const int depth = stop - done;
    stage(left_slice, left, &p->left, batch, left_rows, TILE_ROWS, left_terms, depth);
    if (p->right.encoding) {
      stage_encoded(right_slice, right, &p->right, scales, right_rows, TILE_COLUMNS, right_terms,
                    depth);
    } else {
      stage(right_slice, right, &p->right, batch, right_rows, TILE_COLUMNS, right_terms, depth);
    }
    barrier(CLK_LOCAL_MEM_FENCE);
    for (int term = 0; term < SLICE; ++term) {
      local const float* a = left_slice + term * LINE(TILE_ROWS) + y;
      local const float* b = right_slice + term * LINE(TILE_COLUMNS) + x;
      EACH_SUM sums[r][c] = a[r * GROUP_ROWS] * b[c * GROUP_COLUMNS] + sums[r][c];
    }
    if ((done + SLICE) % SUM_BLOCK == 0 || depth <= SLICE) {
      EACH_SUM {
        totals[r][c] = p->alpha * sums[r][c] + totals[r][c];
        sums[r][c] = 0;
      }
    }
  }

  EACH_PLACE {
    float total = 0;
    EACH_SUM total = i == r * ITEM_COLUMNS + c ? totals[r][c] : total;
    result[index_of(&p->result, batch, row, column)] = total;
  }
  sign_off(tally);
}
