// What both families share: the records of `products.py`, as `variants.py` encodes them.
#pragma OPENCL FP_CONTRACT ON

// A sum is made in blocks of this many terms, which keeps a long one accurate. Every variant has
// the same blocks, so tuning changes no bit.
#define SUM_BLOCK 256

#define INLINE static inline __attribute__((always_inline))

typedef struct {
  int base, stride, dy, dx;
} Digit;

typedef struct {
  Digit digits[3];
} Axis;

typedef struct {
  // The tensor is `start` floats and `skew` bytes into its buffer. Weights that are mapped from a
  // file can be at any address. Results never are.
  int start, skew, extent;
  int offset, batch_stride;
  int is_column_major, encoding;
  int is_padded, y, x, height, width;
  Axis rows, columns;
} Matrix;

// The work-groups and the terms that one launch has.
typedef struct {
  int first_group, groups, first_term, stop_term;
} Span;

typedef struct {
  Span span;
  int rows, columns, has_bias, accumulates;
  float alpha, beta;
  Matrix left, right, bias, result;
} Product;

typedef struct {
  Span span;
  int rows, columns, causal_rows, has_slopes;
  Matrix scores, totals, slopes;
} Softmax;

// A tensor need not be aligned for a vector, or even for a float. `vload8` would allow for the
// first, but PoCL does not inline it, which costs a sixth of the speed.
typedef struct __attribute__((packed)) {
  float8 floats;
} Unaligned;

#define EIGHT(pointer) (((global Unaligned*)(pointer))->floats)
#define READ_EIGHT(pointer) (((global const Unaligned*)(pointer))->floats)

#define EACH(i, count) _Pragma("unroll") for (int i = 0; i < (count); ++i)

// What an index adds to an element's offset, and to its place in an image.
typedef struct {
  int offset, y, x;
} Place;

INLINE Place locate(constant Axis* axis, int index) {
  Place place = {0, 0, 0};
  for (int d = 2; d >= 0 && index > 0; --d) {
    const Digit digit = axis->digits[d];
    const int rest = index < digit.base ? 0 : index / digit.base;
    const int value = index - rest * digit.base;
    place.offset += value * digit.stride;
    place.y += value * digit.dy;
    place.x += value * digit.dx;
    index = rest;
  }
  return place;
}

// From the start of the tensor.
INLINE int first_offset(constant Matrix* matrix, int batch) {
  return matrix->offset + batch * matrix->batch_stride;
}

INLINE global const uchar* bytes_in(global const float* buffer, constant Matrix* matrix) {
  return (global const uchar*)(buffer + matrix->start) + matrix->skew;
}

#define GROUP_SIZE (GROUP_ROWS * GROUP_COLUMNS)

INLINE int item_index(void) { return (int)(get_local_id(1) * GROUP_COLUMNS + get_local_id(0)); }
INLINE int group_index(constant Span* span) { return span->first_group + (int)get_group_id(2); }

// Of this work-group's tile of the result.
typedef struct {
  int batch, top, edge;
} Corner;

INLINE Corner find_corner(constant Product* p) {
  const int across = (p->columns + TILE_COLUMNS - 1) / TILE_COLUMNS;
  const int down = (p->rows + TILE_ROWS - 1) / TILE_ROWS, group = group_index(&p->span);
  const Corner corner = {group / across / down, group / across % down * TILE_ROWS,
                         group % across * TILE_COLUMNS};
  return corner;
}

// A driver that ends a launch early may not say so. Then the tally falls short.
INLINE void sign_off(global int* tally) {
  if (GROUP_SIZE > 1) barrier(CLK_GLOBAL_MEM_FENCE);
  if (item_index() == 0) atomic_inc(tally);
}

// The hint keeps Intel's compiler from spending a minute on vectors of work-items.
#if GROUP_SIZE == 1
#define HINT __attribute__((vec_type_hint(float16)))
#else
#define HINT
#endif

#define KERNEL kernel __attribute__((reqd_work_group_size(GROUP_COLUMNS, GROUP_ROWS, 1))) HINT void
