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
  int is_column_major;
  int is_padded, y, x, height, width;
  Axis rows, columns;
} Matrix;

typedef struct {
  int rows, columns, depth, has_bias;
  float alpha, beta;
  Matrix left, right, bias, result;
} Product;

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

// Of this work-item's batch, from the start of the tensor.
INLINE int first_offset(constant Matrix* matrix) {
  return matrix->offset + (int)get_global_id(2) * matrix->batch_stride;
}
