// For CPU devices. A work-item makes one large tile of the result, alone. It packs blocks of both
// operands to fit the caches, and keeps REGISTER_ROWS x PANEL sums in vector registers.

#define VECTORS (PANEL / 16)
#define STRIP 96   // rows of the left operand that are packed at once
#define TABLE (TILE_COLUMNS > SUM_BLOCK ? TILE_COLUMNS : SUM_BLOCK)

// The extra floats keep lines and panels from falling into the same sets of a cache.
#define LINE_FLOATS (SUM_BLOCK + 16)
#define PANEL_FLOATS (SUM_BLOCK * PANEL + 16)

typedef struct __attribute__((packed)) {
  float value;
} UnalignedFloat;

#define GROUP(array, index) (*(const int8*)((array) + (index)))

// The places of a stretch of an axis, in groups of eight. Past its end the last is repeated.
typedef struct {
  int offset[TABLE], y[TABLE], x[TABLE];
  int step[TABLE / 8];  // between the offsets of a group, or -1 if they are uneven
  int least[TABLE / 8], most[TABLE / 8];  // of a group's offsets
  int count;
} __attribute__((aligned(32))) Table;

static void tabulate(Table* table, constant Axis* axis, int first, int count) {
  const Digit last = axis->digits[2];
  table->count = count;
  for (int i = 0; i < count;) {
    const Place place = locate(axis, first + i);
    const int run = min(last.base - (first + i) % last.base, count - i);
    for (int j = 0; j < run; ++j, ++i) {
      table->offset[i] = place.offset + j * last.stride;
      table->y[i] = place.y + j * last.dy;
      table->x[i] = place.x + j * last.dx;
    }
  }
  for (int i = count; i % 8; ++i) {
    table->offset[i] = table->offset[i - 1];
    table->y[i] = table->y[i - 1];
    table->x[i] = table->x[i - 1];
  }
  for (int i = 0; i < count; i += 8) {
    const int8 offsets = GROUP(table->offset, i);
    const int step = offsets.s1 - offsets.s0;
    const bool is_even = all(offsets == offsets.s0 + step * (int8)(0, 1, 2, 3, 4, 5, 6, 7));
    table->step[i / 8] = is_even ? step : -1;
    int least = offsets.s0, most = offsets.s0;
    EACH(j, 8) {
      least = table->offset[i + j] < least ? table->offset[i + j] : least;
      most = table->offset[i + j] > most ? table->offset[i + j] : most;
    }
    table->least[i / 8] = least;
    table->most[i / 8] = most;
  }
}

INLINE float8 gather(global const float* data, int8 at) {
  global const UnalignedFloat* f = (global const UnalignedFloat*)data;
  return (float8)(f[at.s0].value, f[at.s1].value, f[at.s2].value, f[at.s3].value, f[at.s4].value,
                  f[at.s5].value, f[at.s6].value, f[at.s7].value);
}

// In three rounds, each of which is one shuffle a vector on AVX.
INLINE void transpose(float8 v[8]) {
  float8 t[8], u[8];
  EACH(i, 4) {
    const float8 a = v[2 * i], b = v[2 * i + 1];
    t[2 * i] = (float8)(a.s0, b.s0, a.s1, b.s1, a.s4, b.s4, a.s5, b.s5);
    t[2 * i + 1] = (float8)(a.s2, b.s2, a.s3, b.s3, a.s6, b.s6, a.s7, b.s7);
  }
  EACH(i, 4) {
    const float8 a = t[i / 2 * 4 + i % 2], b = t[i / 2 * 4 + i % 2 + 2];
    u[2 * i] = (float8)(a.s01, b.s01, a.s45, b.s45);
    u[2 * i + 1] = (float8)(a.s23, b.s23, a.s67, b.s67);
  }
  EACH(i, 4) {
    v[i] = (float8)(u[i].lo, u[i + 4].lo);
    v[i + 4] = (float8)(u[i].hi, u[i + 4].hi);
  }
}

// Eight lines from `line` on, each of eight lanes from `lane` on.
INLINE void read_square(float8 v[8], global const float* data, const Matrix* matrix, Scales scales,
                        int origin, const Table* lines, int line, const Table* lanes, int lane) {
  const int8 offsets = origin + GROUP(lanes->offset, lane);
  const int step = lanes->step[lane / 8];
  if (matrix->encoding) {
    float8 decoded[8];
#pragma nounroll
    for (int i = 0; i < 8; ++i) {
      const int index = offsets.s0 + lines->offset[line + i];
      decoded[i] = decode_eight((Bytes)data, matrix->encoding, scales, index);
    }
    EACH(i, 8) v[i] = decoded[i];
    return;
  }
  if (step == 1 && !matrix->is_padded) {
    EACH(i, 8) v[i] = READ_EIGHT(data + offsets.s0 + lines->offset[line + i]);
    return;
  }
  if (!matrix->is_padded && step != 2) {
    EACH(i, 8) v[i] = gather(data, offsets + lines->offset[line + i]);
    return;
  }
  const int8 y = matrix->y + GROUP(lanes->y, lane), x = matrix->x + GROUP(lanes->x, lane);
  int8 is_inside[8];
  EACH(i, 8) {
    is_inside[i] = (as_uint8(y + lines->y[line + i]) < (uint)matrix->height) &
                   (as_uint8(x + lines->x[line + i]) < (uint)matrix->width);
  }
  // Padding is read as whatever lies there, if that is still in the tensor, and then masked.
  const bool is_safe = offsets.s0 + lines->least[line / 8] >= 0 &&
                       offsets.s0 + lines->most[line / 8] + 8 * step <= matrix->extent;
  global const float* first = data + offsets.s0;
  if (is_safe && step == 1) {
    EACH(i, 8) v[i] = READ_EIGHT(first + lines->offset[line + i]);
  } else if (is_safe && step == 2) {
    EACH(i, 8) {
      global const float* run = first + lines->offset[line + i];
      v[i] = (float8)(READ_EIGHT(run).even, READ_EIGHT(run + 8).even);
    }
  } else {
    EACH(i, 8) v[i] = gather(data, (offsets + lines->offset[line + i]) & is_inside[i]);
  }
  EACH(i, 8) v[i] = as_float8(as_int8(v[i]) & is_inside[i]);
}

// Puts the element at (u, v) in `to[u * u_floats + v / PANEL * panel_floats + v % PANEL]`. It is
// read along whichever of the two lies closer together.
static void pack(float* to, int u_floats, int panel_floats, global const float* buffer,
                 constant Matrix* source, Scales scales, int batch, const Table* us,
                 const Table* vs, bool along_u) {
  const Matrix matrix = *source;
  global const float* data = (global const float*)bytes_in(buffer, source);
  const int origin = first_offset(source, batch);
  const Table *lines = along_u ? vs : us, *lanes = along_u ? us : vs;
  for (int line = 0; line < lines->count; line += 8) {
    for (int lane = 0; lane < lanes->count; lane += 8) {
      float8 square[8];
      read_square(square, data, &matrix, scales, origin, lines, line, lanes, lane);
      if (along_u) transpose(square);
      const uint u = along_u ? lane : line, v = along_u ? line : lane;
      float* corner = to + u * u_floats + v / PANEL * panel_floats + v % PANEL;
      EACH(i, 8) *(float8*)(corner + i * u_floats) = square[i];
    }
  }
}

// Where the sums of one block go. The first block of a sum starts from the bias.
typedef struct {
  global float* result;
  global const float* bias;  // null if there is none
  Table rows, columns, bias_rows, bias_columns;
  float alpha, beta;
  bool is_first;
} Target;

INLINE float8 read_eight(global const float* line, const Table* columns, int column) {
  if (columns->step[column / 8] == 1) return READ_EIGHT(line + columns->offset[column]);
  return gather(line, GROUP(columns->offset, column));
}

INLINE void add_eight(const Target* target, int row, int column, float8 sums) {
  const Table* columns = &target->columns;
  global float* line = target->result + target->rows.offset[row];
  float8 before = 0;
  if (!target->is_first) {
    before = read_eight(line, columns, column);
  } else if (target->bias) {
    global const float* bias_line = target->bias + target->bias_rows.offset[row];
    before = target->beta * read_eight(bias_line, &target->bias_columns, column);
  }
  const float8 after = target->alpha * sums + before;
  if (columns->step[column / 8] == 1) {
    EIGHT(line + columns->offset[column]) = after;
    return;
  }
  const float8 spilled = after;
  const float* values = (const float*)&spilled;
  for (int i = 0; i < min(8, columns->count - column); ++i) {
    line[columns->offset[column + i]] = values[i];
  }
}

INLINE void multiply_panel(const Target* target, int row, int column, const float* strip,
                           const float* panel, int depth) {
  float16 sums[REGISTER_ROWS][VECTORS];
  EACH(r, REGISTER_ROWS) EACH(v, VECTORS) sums[r][v] = 0;
#pragma unroll 4
  for (int term = 0; term < depth; ++term) {
    float16 right[VECTORS];
    EACH(v, VECTORS) right[v] = ((const float16*)panel)[term * VECTORS + v];
    EACH(r, REGISTER_ROWS) {
      EACH(v, VECTORS) sums[r][v] = strip[r * LINE_FLOATS + term] * right[v] + sums[r][v];
    }
  }
  const Table* columns = &target->columns;
  bool is_whole = row + REGISTER_ROWS <= target->rows.count && column + PANEL <= columns->count;
  EACH(i, PANEL / 8) is_whole = is_whole && columns->step[column / 8 + i] == 1;
  if (is_whole && !(target->is_first && target->bias)) {  // the common case, from the registers
    const bool is_first = target->is_first;
    const float alpha = target->alpha;
    EACH(v, VECTORS) {
      const int low = columns->offset[column + 16 * v], high = columns->offset[column + 16 * v + 8];
      EACH(r, REGISTER_ROWS) {
        global float* line = target->result + target->rows.offset[row + r];
        EIGHT(line + low) = alpha * sums[r][v].lo + (is_first ? 0 : EIGHT(line + low));
        EIGHT(line + high) = alpha * sums[r][v].hi + (is_first ? 0 : EIGHT(line + high));
      }
    }
    return;
  }
  float16 spilled[REGISTER_ROWS][VECTORS];
  EACH(r, REGISTER_ROWS) EACH(v, VECTORS) spilled[r][v] = sums[r][v];
  for (int r = 0; r < min(REGISTER_ROWS, target->rows.count - row); ++r) {
    for (int at = 0; at < min(PANEL, columns->count - column); at += 8) {
      add_eight(target, row + r, column + at, ((const float8*)spilled[r])[at / 8]);
    }
  }
}

KERNEL multiply(constant Product* p, global const float* left, global const float* right,
                global const float* bias, global float* result, global int* tally) {
  float strip[STRIP * LINE_FLOATS] __attribute__((aligned(64)));
  float panels[TILE_COLUMNS / PANEL * PANEL_FLOATS] __attribute__((aligned(64)));
  Table left_rows, left_terms, right_rows, right_terms;
  Target target;
  const Corner corner = find_corner(p);
  const Scales scales = SCALES_IN(bias, p);
  const int batch = corner.batch, all_terms = p->span.stop_term;
  target.result = result + p->result.start + first_offset(&p->result, batch);
  target.bias = (global const float*)bytes_in(bias, &p->bias) + first_offset(&p->bias, batch);
  if (!p->has_bias) target.bias = 0;
  target.alpha = p->alpha;
  target.beta = p->beta;

  const int top = corner.top, bottom = min(top + TILE_ROWS, p->rows);
  const int edge = corner.edge, columns = min(TILE_COLUMNS, p->columns - edge);
  tabulate(&right_rows, &p->right.rows, edge, columns);
  tabulate(&target.columns, &p->result.columns, edge, columns);
  if (target.bias) tabulate(&target.bias_columns, &p->bias.columns, edge, columns);

  // Packing fills whole squares only. Stale floats beside them could be slow denormals.
  const int reach = min(SUM_BLOCK, all_terms);
  for (int i = 0; i < reach * PANEL; ++i) panels[(columns - 1) / PANEL * PANEL_FLOATS + i] = 0;
  for (int r = 0; r < min(STRIP, bottom - top + REGISTER_ROWS); ++r) {
    for (int i = 0; i < reach; ++i) strip[r * LINE_FLOATS + i] = 0;
  }

  for (int done = 0; done == 0 || done < all_terms; done += SUM_BLOCK) {
    const int depth = min(SUM_BLOCK, all_terms - done);
    target.is_first = done == 0 && !p->accumulates;
    tabulate(&left_terms, &p->left.columns, done, depth);
    tabulate(&right_terms, &p->right.columns, done, depth);
    pack(panels, PANEL, PANEL_FLOATS, right, &p->right, scales, batch, &right_terms, &right_rows,
         !p->right.is_column_major);

    for (int first = top; first < bottom; first += STRIP) {
      const int rows = min(STRIP, bottom - first);
      tabulate(&left_rows, &p->left.rows, first, rows);
      tabulate(&target.rows, &p->result.rows, first, rows);
      if (target.bias && target.is_first) tabulate(&target.bias_rows, &p->bias.rows, first, rows);
      pack(strip, LINE_FLOATS, PANEL, left, &p->left, scales, batch, &left_rows, &left_terms,
           p->left.is_column_major);
      for (int row = 0; row < rows; row += REGISTER_ROWS) {
        for (int column = 0; column < columns; column += PANEL) {
          multiply_panel(&target, row, column, strip + row * LINE_FLOATS,
                         panels + column / PANEL * PANEL_FLOATS, depth);
        }
      }
    }
  }
  sign_off(tally);
}
