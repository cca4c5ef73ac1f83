// The product of packed panels. The sums of `kRows` tokens by `kVectors` panels stay in registers.
//
// A `Format` has the type of its `Sums`, its `kValuesPerWord`, and `add`, which is its instruction.
#include "pack.inc"

struct Float32 {
  using Sums = Floats;
  static constexpr int kValuesPerWord = 1;

  template <int kRow>
  INLINE static Sums add(Sums sums, Words weights, const Word* inputs) {
    return fma(Floats(weights), splat(read<float>(inputs + kRow)), sums);
  }
};

template <typename Format, int kRow = 0>
INLINE void add_products(typename Format::Sums (&sums)[kRows][kVectors], const Words* weights,
                         const Word* inputs) {
  UNROLLED for (int vector = 0; vector < kVectors; ++vector) {
    sums[kRow][vector] = Format::template add<kRow>(sums[kRow][vector], weights[vector], inputs);
  }
  if constexpr (kRow + 1 < kRows) add_products<Format, kRow + 1>(sums, weights, inputs);
}

#define EACH_SUM                                 \
  UNROLLED for (int row = 0; row < kRows; ++row) \
  UNROLLED for (int vector = 0; vector < kVectors; ++vector)

// Each block is summed by itself and then added, so the cut into tiles changes no bit.
template <typename Format>
[[gnu::noinline]] void add_blocks(const Tile& tile, const Word* inputs, const Word* weights,
                                  Floats (&totals)[kRows][kVectors]) {
  constexpr bool kIsScaled = Format::kValuesPerWord == 4;
  const int64_t stride = tile.weight_stride;
  for (int64_t left = tile.depth; left > 0; left -= kBlockDepth) {
    const Word *input_header = inputs, *weight_header = weights;
    typename Format::Sums sums[kRows][kVectors] = {};
    if constexpr (kIsScaled) {
      EACH_SUM {
        sums[row][vector] = Format::kOffset == kComplemented
                                ? load<Ints>(weight_header + vector * stride + kLanes)
                                : splat(input_header[kLanes + row]);
      }
      inputs += 2 * kLanes, weights += 2 * kLanes;
    }
    const int64_t steps = std::min<int64_t>(left, kBlockDepth) / Format::kValuesPerWord;
    const Word* end = inputs + steps * kLanes;
    do {
      Words loaded[kVectors];
      UNROLLED for (int at = 0; at < kVectors; ++at) {
        loaded[at] = load<Words>(weights + at * stride);
      }
      add_products<Format>(sums, loaded, inputs);
      inputs += kLanes, weights += kLanes;
    } while (inputs != end);
    EACH_SUM {
      if constexpr (kIsScaled) {
        totals[row][vector] =
            fma(to_floats(sums[row][vector]) * load<Floats>(weight_header + vector * stride),
                splat(read<float>(input_header + row)), totals[row][vector]);
      } else {
        totals[row][vector] += sums[row][vector];
      }
    }
  }
}

template <typename Format>
void multiply(const Tile& tile) {
  constexpr int64_t kColumns = kVectors * kLanes;
  const int64_t stride = tile.result_stride;
  for (int64_t token = 0; token < tile.tokens; token += kRows) {
    const Word* inputs = tile.inputs + token / kLanes * tile.input_stride + token % kLanes;
    const int64_t rows = std::min<int64_t>(kRows, tile.tokens - token);
    for (int64_t column = 0; column < tile.columns; column += kColumns) {
      const int64_t columns = std::min(kColumns, tile.columns - column);
      const bool is_whole = rows == kRows && columns == kColumns;
      float* result = tile.result + token * stride + column;
      Floats totals[kRows][kVectors];
      if (is_whole && tile.accumulates) {
        EACH_SUM totals[row][vector] = load<Floats>(result + row * stride + vector * kLanes);
      } else {
        EACH_SUM totals[row][vector] = Floats{};
        for (int row = 0; row < rows * tile.accumulates; ++row) {
          memcpy(totals[row], result + row * stride, 4 * static_cast<size_t>(columns));
        }
      }
      const bool is_last = column + kColumns >= tile.columns;
      const float* next = is_last ? result - column + kRows * stride : result + kColumns;
      EACH_SUM __builtin_prefetch(next + row * stride + vector * kLanes, 1, 2);

      add_blocks<Format>(tile, inputs, tile.weights + column / kLanes * tile.weight_stride, totals);
      if (is_whole) {
        EACH_SUM store(result + row * stride + vector * kLanes, totals[row][vector]);
      } else {
        for (int row = 0; row < rows; ++row) {
          memcpy(result + row * stride, totals[row], 4 * static_cast<size_t>(columns));
        }
      }
    }
  }
}

#undef EACH_SUM

// With no packing, for a few tokens.
inline float dot(const float* first, const float* second, int64_t count) {
  Floats sums[4] = {};
  int64_t at = 0;
  for (; at + 4 * kLanes <= count; at += 4 * kLanes) {
    UNROLLED for (int part = 0; part < 4; ++part) {
      const int64_t place = at + part * kLanes;
      sums[part] = fma(load<Floats>(first + place), load<Floats>(second + place), sums[part]);
    }
  }
  float lanes[kLanes];
  store(lanes, (sums[0] + sums[1]) + (sums[2] + sums[3]));
  UNROLLED for (int width = kLanes / 2; width; width /= 2) {
    for (int lane = 0; lane < width; ++lane) lanes[lane] += lanes[lane + width];
  }
  for (; at < count; ++at) lanes[0] += first[at] * second[at];
  return lanes[0];
}

inline void add_squares(const float* values, int64_t count, float factor, float* sums) {
  int64_t at = 0;
  for (; at + kLanes <= count; at += kLanes) {
    const Floats some = load<Floats>(values + at);
    store(sums + at, fma(some * factor, some, load<Floats>(sums + at)));
  }
  for (; at < count; ++at) sums[at] += values[at] * factor * values[at];
}

template <typename Format, bool kIsRounded>
constexpr Arithmetic kFloating = {
    Format::kValuesPerWord,
    0,
    kIsRounded && Format::kValuesPerWord == 1,
    pack_floats<true, kIsRounded, Format::kValuesPerWord>,
    pack_floats<true, kIsRounded, Format::kValuesPerWord>,
    pack_floats<false, kIsRounded, Format::kValuesPerWord>,
    multiply<Format>,
};

template <typename Format, bool kIsEmulated>
constexpr Arithmetic kInteger = {
    4,
    2,
    kIsEmulated,
    pack_int8<true, true, Format::kOffset>,
    pack_int8<true, false, Format::kOffset>,
    pack_int8<false, false, Format::kOffset>,
    multiply<Format>,
};

// Where `Bfloat16` is `Float32`, operands are rounded and then multiplied as float32.
template <typename Bfloat16, typename Int8, bool kEmulatesInt8 = false>
constexpr InstructionSet instruction_set(const char* name) {
  return {name,
          kLanes,
          kEncodings,
          dot,
          add_squares,
          {kFloating<Float32, false>, kFloating<Bfloat16, true>, kInteger<Int8, kEmulatesInt8>}};
}
