// Products with a matrix that stays in its file's encoding, and is decoded a tile at a time.
//
// `product.cpp` cuts the work into tiles for any processor. The loops inside a tile are in the
// `.inc` files, which `x86.cpp` and `portable.cpp` compile once for each instruction set.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <cstring>
#include <utility>

#define SNUGFIT_PRAGMA(text) _Pragma(#text)
#ifdef __clang__
#define BEGIN_TARGET(features) \
  SNUGFIT_PRAGMA(clang attribute push(__attribute__((target(features))), apply_to = function))
#define END_TARGET SNUGFIT_PRAGMA(clang attribute pop)
#else
#define BEGIN_TARGET(features) SNUGFIT_PRAGMA(GCC push_options) SNUGFIT_PRAGMA(GCC target(features))
#define END_TARGET SNUGFIT_PRAGMA(GCC pop_options)
#endif

#define INLINE [[gnu::always_inline]] inline
#define UNROLLED SNUGFIT_PRAGMA(GCC unroll 16)

namespace snugfit::kernels {

// `snugfit/weights/kernels.py` mirrors this.
struct Matrix {
  int64_t encoding;  // ggml's number for it, or `kBitsAndBytes`
  int64_t rows, columns;
  int64_t head_rows;  // if not 0, the two halves of each so many rows are stored interleaved
  int64_t scale_block, outer_block;  // bitsandbytes: values for each scale, scales for each outer
  const uint8_t* data;
  const uint8_t* table;  // an IQ type's grid, or what bitsandbytes' codes stand for
  const uint8_t* scales;
  const uint8_t* outer_scales;

  int64_t stored_row(int64_t row) const {
    if (!head_rows) return row;
    const int64_t within = row % head_rows, half = head_rows / 2;
    return row - within + (within < half ? 2 * within : 2 * (within - half) + 1);
  }
};

constexpr int64_t kFloat32 = 0, kBitsAndBytes = 255;

struct Encoding {
  int64_t number;
  const char* name;
  int64_t block_values, block_bytes;
  // `from` is at a block's start, and `count` is whole blocks.
  void (*decode)(const Matrix& matrix, const uint8_t* from, int64_t count, float* to);
};

// Operands are packed in panels, with one vector lane for each token or column of the result. A
// lane's 32 bits hold one float32, two bfloat16 or four int8 values that are summed together.
using Word = uint32_t;

// A panel is packed so many values deep at a time. In int8 they share a rotation and a scale.
constexpr int kBlockDepth = 256;

// An int8 format's `kOffset` is added to its stored weights. This value of it adds nothing, and says
// that a negative weight's product comes out too low by the weight's magnitude.
constexpr int kComplemented = -1;

// Packs one block of a panel. `depth` is a multiple of 16, and in int8 a power of two.
using Pack = void (*)(const float* from, int64_t stride, int depth, Word* to);

struct Tile {
  const Word *inputs, *weights;
  int64_t input_stride, weight_stride;  // from panel to panel
  int64_t tokens, columns, depth;
  float* result;
  int64_t result_stride;
  bool accumulates;
};

struct Arithmetic {
  int values_per_word;
  int header_vectors;  // before each block
  bool is_emulated;    // it is no faster than float32
  Pack pack_inputs;    // from a row for each lane
  Pack pack_rows;      // the same, for weights
  Pack pack_columns;   // weights, from a column for each lane
  void (*multiply)(const Tile& tile);
};

struct InstructionSet {
  const char* name;
  int lanes;
  const Encoding* encodings;  // ended by one with no name
  float (*dot)(const float* first, const float* second, int64_t count);
  void (*add_squares)(const float* values, int64_t count, float factor, float* sums);
  Arithmetic precisions[3];  // float32, bfloat16 and int8

  const Encoding* find(int64_t number) const {
    const Encoding* encoding = encodings;
    while (encoding->name && encoding->number != number) ++encoding;
    return encoding->name ? encoding : nullptr;
  }
};

// torch's `torch_parallel_for`, so that its own threads do the work.
using ParallelFor = int32_t (*)(int64_t begin, int64_t end, int64_t grain,
                                void (*work)(int64_t begin, int64_t end, void* context),
                                void* context);

// inputs x weights', or with `is_transposed`, inputs x weights. Python mirrors this too.
struct Product {
  const InstructionSet* set;
  ParallelFor parallel_for;
  int64_t threads, precision, is_transposed, tokens;
  Matrix weights;
  const float* inputs;
  float* result;
  char* scratch;
  const Product* low_rank;  // if any, a second product that is added while the result is cached
};

int64_t scratch_bytes(const Product& product);
void multiply(const Product& product);
void decode(const Product& product);  // all of its weights, as the result

// Those that this processor has, the fastest first. Each returns the end of what it has listed.
const InstructionSet** list_x86(const InstructionSet** sets);
const InstructionSet** list_portable(const InstructionSet** sets);

// Calls `work(task, thread)` for each task. Threads take them as they come free.
template <typename Work>
void share(const Product& product, int64_t threads, int64_t tasks, const Work& work) {
  std::atomic<int64_t> next{0};
  auto serve = [&](int64_t thread) {
    for (int64_t task; (task = next++) < tasks;) work(task, thread);
  };
  const auto call = [](int64_t thread, int64_t, void* context) {
    (*static_cast<decltype(serve)*>(context))(thread);
  };
  product.parallel_for(0, std::min(threads, tasks), 1, call, &serve);
}

inline int64_t round_up(int64_t count, int64_t unit) { return (count + unit - 1) / unit * unit; }

template <typename Value>
INLINE Value read(const void* from) {
  Value value;
  memcpy(&value, from, sizeof value);
  return value;
}

}  // namespace snugfit::kernels
