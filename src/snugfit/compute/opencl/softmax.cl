// Attention's softmax and its gradient, in place. A work-item has one row.

INLINE float sum_of(float8 v) {
  const float4 four = v.lo + v.hi;
  return (four.s0 + four.s1) + (four.s2 + four.s3);
}

// Past the row's end it reads `rest`.
INLINE float8 read_row(global const float* row, int at, int length, float rest) {
  if (at + 8 <= length) return READ_EIGHT(row + at);
#define LANE(i) (at + i < length ? row[at + i] : rest)
  return (float8)(LANE(0), LANE(1), LANE(2), LANE(3), LANE(4), LANE(5), LANE(6), rest);
#undef LANE
}

INLINE void write_row(global float* row, int at, int length, float8 values) {
  if (at + 8 <= length) {
    EIGHT(row + at) = values;
    return;
  }
  for (; at < length; ++at, values = values.s12345670) row[at] = values.s0;
}

// e to a power that is at most about 0. PoCL's own works on one float at a time. A result that
// would be denormal, and so slow to multiply, is 0.
INLINE float8 power_of_e(float8 x) {
  const float8 rounded = x * 1.44269504f + 0x1.8p23f, whole = rounded - 0x1.8p23f;
  const float8 r = x - whole * 0.693359375f + whole * 2.12194440e-4f;
  float8 series = 1.0f / 5040;
  series = (((series * r + 1.0f / 720) * r + 1.0f / 120) * r + 1.0f / 24) * r + 1.0f / 6;
  series = ((series * r + 0.5f) * r + 1) * r + 1;
  return x < -80 ? (float8)0 : series * as_float8((as_int8(rounded) + 127) << 23);
}

INLINE float greater(float a, float b) { return a > b ? a : b; }

// A row that is all masked gets weights of 0, as in torch.
INLINE float make_weights(global float* scores, int seen) {
  float8 most = -INFINITY, sums = 0;
  for (int at = 0; at < seen; at += 8) {
    const float8 values = read_row(scores, at, seen, -INFINITY);
    most = values > most ? values : most;
  }
  const float4 four = most.lo > most.hi ? most.lo : most.hi;
  float largest = greater(greater(four.s0, four.s1), greater(four.s2, four.s3));
  largest = largest == -INFINITY ? 0 : largest;
  for (int at = 0; at < seen; at += 8) {
    const float8 weights = power_of_e(read_row(scores, at, seen, -INFINITY) - largest);
    write_row(scores, at, seen, weights);
    sums += weights;
  }
  const float sum = sum_of(sums) == 0 ? 1 : sum_of(sums), factor = 1 / sum;
  for (int at = 0; at < seen; at += 8) {
    write_row(scores, at, seen, read_row(scores, at, seen, 0) * factor);
  }
  return largest + log(sum);
}

// Under a mask of huge finite numbers, `total` is too coarse for the weights to sum to 1.
INLINE void make_slopes(global float* scores, global float* slopes, int seen, float total) {
  float8 sums = 0, masses = 0;
  for (int at = 0; at < seen; at += 8) {
    const float8 weights = power_of_e(read_row(scores, at, seen, -INFINITY) - total);
    write_row(scores, at, seen, weights);
    sums += weights * read_row(slopes, at, seen, 0);
    masses += weights;
  }
  const float mass = sum_of(masses), mean = mass == 0 ? 0 : sum_of(sums) / mass;
  for (int at = 0; at < seen; at += 8) {
    const float8 centred = read_row(slopes, at, seen, 0) - mean;
    write_row(slopes, at, seen, read_row(scores, at, seen, 0) * centred);
  }
}

KERNEL softmax(constant Softmax* p, global float* scores, global float* totals,
               global float* slopes, global int* tally) {
  const int row = group_index(&p->span) * GROUP_SIZE + item_index();
  if (row < p->rows) {
    const int seen = p->causal_rows ? min(row % p->causal_rows + 1, p->columns) : p->columns;
    scores += p->scores.start + row * p->columns;
    slopes += p->slopes.start + row * p->columns;
    totals += p->totals.start + p->totals.offset + locate(&p->totals.rows, row).offset;
    if (p->has_slopes) {
      make_slopes(scores, slopes, seen, *totals);
    } else {
      *totals = make_weights(scores, seen);
    }
    for (int at = seen; at < p->columns; ++at) scores[at] = slopes[at] = 0;
  }
  sign_off(tally);
}
