// The encodings of GGUF and bitsandbytes. Each multiplies in the order that ggml does, and so
// gives its bits. Most functions decode one block.

#define EACH_VECTOR(at, count) UNROLLED for (int at = 0; at < (count); at += kLanes)

INLINE Ints signed_bytes(const uint8_t* from) { return (bytes(from) ^ 128) - 128; }

template <int kValues, int kBytes, void kDecode(const uint8_t*, const uint8_t*, float*)>
void blocks(const Matrix& matrix, const uint8_t* from, int64_t count, float* to) {
  for (; count > 0; count -= kValues, from += kBytes, to += kValues) {
    kDecode(from, matrix.table, to);
  }
}

inline void float32(const Matrix&, const uint8_t* from, int64_t count, float* to) {
  memcpy(to, from, 4 * static_cast<size_t>(count));
}

template <bool kIsBrain>
void float16(const Matrix&, const uint8_t* from, int64_t count, float* to) {
  int64_t at = 0;
  for (; at + kLanes <= count; at += kLanes) {
    store(to + at, kIsBrain ? Floats(Words(shorts(from + 2 * at)) << 16) : halves(from + 2 * at));
  }
  for (; at < count; ++at) {
    const Word bits = Word{read<uint16_t>(from + 2 * at)} << 16;
    to[at] = kIsBrain ? read<float>(&bits) : half(from + 2 * at);
  }
}

// Q4_0, Q4_1, Q5_0 and Q5_1: a scale, perhaps a minimum, perhaps the fifth bits, then nibbles.
template <bool kHasMinimum, bool kHasFifth>
INLINE void q4_or_5(const uint8_t* from, const uint8_t*, float* to) {
  static constexpr int32_t kPlaces[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  const float scale = half(from), minimum = kHasMinimum ? half(from + 2) : 0;
  from += 2 + 2 * kHasMinimum;
  const Ints fifths = splat(read<Word>(from));
  EACH_VECTOR(at, 16) {
    const Ints pairs = bytes(from + 4 * kHasFifth + at);
    UNROLLED for (int upper = 0; upper < 2; ++upper) {
      Ints codes = upper ? pairs >> 4 : pairs & 15;
      if (kHasFifth) codes |= (fifths >> (load<Ints>(kPlaces + at) + 16 * upper) & 1) << 4;
      store(to + 16 * upper + at, kHasMinimum ? scale * to_floats(codes) + minimum
                                              : scale * to_floats(codes - (8 << kHasFifth)));
    }
  }
}

INLINE void q8_0(const uint8_t* from, const uint8_t*, float* to) {
  const float scale = half(from);
  EACH_VECTOR(at, 32) store(to + at, scale * to_floats(signed_bytes(from + 2 + at)));
}

// Of 256 values in 64 bytes, those from `at` on. Each 32 bytes hold 128 in four planes.
INLINE Ints two_bits(const uint8_t* from, int at) {
  return bytes(from + at / 128 * 32 + at % 32) >> (at % 128 / 32 * 2) & 3;
}

INLINE void q2_k(const uint8_t* from, const uint8_t*, float* to) {
  const float scale = half(from + 80), floor = half(from + 82);
  EACH_VECTOR(at, 256) {
    const int both = from[at / 16];
    store(to + at, scale * float(both & 15) * to_floats(two_bits(from + 16, at)) -
                       floor * float(both >> 4));
  }
}

INLINE void q3_k(const uint8_t* from, const uint8_t*, float* to) {
  const float scale = half(from + 108);
  EACH_VECTOR(at, 256) {
    const int group = at / 16, low = from[96 + group % 8] >> (group / 8 * 4) & 15;
    const int high = from[104 + group % 4] >> (group / 4 * 2) & 3;
    const Ints codes = two_bits(from + 32, at) | (bytes(from + at % 32) >> (at / 32) & 1) << 2;
    store(to + at, scale * float((low | high << 4) - 32) * to_floats(codes - 4));
  }
}

// Twelve bytes hold six bits each of eight scales, and then of eight minimums.
template <bool kHasFifth>
INLINE void q4_or_5_k(const uint8_t* from, const uint8_t*, float* to) {
  const Word first = read<Word>(from + 4), second = read<Word>(from + 8);
  const Word rest = read<Word>(from + 12), six = 0x3f3f3f3f, four = 0x0f0f0f0f, top = 0x30303030;
  const Word unpacked[] = {first & six, (rest & four) | (first >> 2 & top), second & six,
                           (rest >> 4 & four) | (second >> 2 & top)};
  float factors[16];
  EACH_VECTOR(at, 16) {
    store(factors + at, to_floats(bytes(reinterpret_cast<const uint8_t*>(unpacked) + at)));
  }
  const float scale = half(from), floor = -half(from + 2);
  UNROLLED for (int group = 0; group < 8; ++group) {
    const Floats step = splat(scale * factors[group]), base = splat(floor * factors[8 + group]);
    EACH_VECTOR(at, 32) {
      const Ints pairs = bytes(from + 16 + 32 * kHasFifth + group / 2 * 32 + at);
      Ints codes = group % 2 ? pairs >> 4 : pairs & 15;
      if (kHasFifth) codes |= (bytes(from + 16 + at) >> group & 1) << 4;
      store(to + 32 * group + at, fma(step, to_floats(codes), base));  // the product is exact
    }
  }
}

INLINE void q6_k(const uint8_t* from, const uint8_t*, float* to) {
  float steps[16];
  const float scale = half(from + 208);
  EACH_VECTOR(at, 16) store(steps + at, scale * to_floats(signed_bytes(from + 192 + at)));
  EACH_VECTOR(at, 256) {
    const Ints low = bytes(from + at / 128 * 64 + at % 64) >> (at % 128 / 64 * 4) & 15;
    store(to + at, steps[at / 16] * to_floats((low | two_bits(from + 128, at) << 4) - 32));
  }
}

// 32 values from a table of 16.
INLINE void nibbles(const uint8_t* from, const float* table, float scale, float* to) {
  EACH_VECTOR(at, 16) {
    const Ints pairs = bytes(from + at);
    store(to + at, scale * look_up(table, pairs & 15));
    store(to + 16 + at, scale * look_up(table, pairs >> 4));
  }
}

constexpr float kNonLinear[] = {-127, -104, -83, -65, -49, -35, -22, -10,
                                1,    13,   25,  38,  53,  69,  89,  113};
constexpr float kTwiceFloat4[] = {0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12};

INLINE void iq4_nl(const uint8_t* from, const uint8_t*, float* to) {
  nibbles(from + 2, kNonLinear, half(from), to);
}

INLINE void iq4_xs(const uint8_t* from, const uint8_t*, float* to) {
  for (int group = 0; group < 8; ++group) {
    const int low = read<Word>(from + 4) >> 4 * group & 15;
    const int high = read<uint16_t>(from + 2) >> 2 * group & 3;
    const float step = half(from) * float((low | high << 4) - 32);
    nibbles(from + 8 + 16 * group, kNonLinear, step, to + 32 * group);
  }
}

INLINE void mxfp4(const uint8_t* from, const uint8_t*, float* to) {
  const Word half_scale = *from < 2 ? 0x00200000u << *from : Word(*from - 1) << 23;
  nibbles(from + 1, kTwiceFloat4, read<float>(&half_scale), to);
}

INLINE void nvfp4(const uint8_t* from, const uint8_t*, float* to) {
  for (int group = 0; group < 4; ++group) {
    const int exponent = from[group] >> 3 & 15, mantissa = from[group] & 7;
    const int units = exponent ? (8 + mantissa) << (exponent - 1) : mantissa;
    const float half_scale = from[group] == 0x7f ? 0 : float(units) / 1024;
    for (int at = 0; at < 16; ++at) {
      *to++ = half_scale * kTwiceFloat4[from[4 + 8 * group + at % 8] >> (at / 8 * 4) & 15];
    }
  }
}

// A byte holds up to five digits of a fraction in base 3.
INLINE void tq1_0(const uint8_t* from, const uint8_t*, float* to) {
  const float scale = half(from + 52);
  for (const int width : {32, 16, 4}) {
    for (int power = 1; power <= (width == 4 ? 27 : 81); power *= 3) {
      for (int at = 0; at < width; ++at) {
        *to++ = scale * float((uint8_t(from[at] * power) * 3 >> 8) - 1);
      }
    }
    from += width;
  }
}

INLINE void tq2_0(const uint8_t* from, const uint8_t*, float* to) {
  EACH_VECTOR(at, 256) store(to + at, half(from + 64) * to_floats(two_bits(from, at) - 1));
}

// The IQ types of under four bits name points of a grid, four or eight values at a time.
template <int kCount>
INLINE void point(const uint8_t* grid, int index, float scale, Word signs, float* to) {
  static constexpr Word kBits[] = {1, 2, 4, 8, 16, 32, 64, 128};
  float values[kCount];
  memcpy(values, grid + sizeof values * index, sizeof values);
  for (int at = 0; at < kCount; ++at) {
    const float value = scale * values[at];
    const Word bits = read<Word>(&value) ^ (signs & kBits[at] ? 1u << 31 : 0);
    values[at] = read<float>(&bits);
  }
  memcpy(to, values, sizeof values);
}

// Seven signs are stored, and the eighth makes their number even.
INLINE Word even_signs(Word bits) { return (bits & 127) | Word(__builtin_parity(bits & 127)) << 7; }
INLINE int nibble(const uint8_t* from, int index) { return from[index / 2] >> index % 2 * 4 & 15; }

INLINE void iq2_xxs(const uint8_t* from, const uint8_t* grid, float* to) {
  for (int eight = 0; eight < 32; ++eight) {
    const uint8_t* group = from + 2 + eight / 4 * 8;
    const Word extra = read<Word>(group + 4);
    point<8>(grid, group[eight % 4], half(from) * (0.5f + float(extra >> 28)) * 0.25f,
             even_signs(extra >> eight % 4 * 7), to + 8 * eight);
  }
}

INLINE void iq2_xs(const uint8_t* from, const uint8_t* grid, float* to) {
  for (int eight = 0; eight < 32; ++eight) {
    const int code = read<uint16_t>(from + 2 + 2 * eight);
    point<8>(grid, code & 511, half(from) * (0.5f + float(nibble(from + 66, eight / 2))) * 0.25f,
             even_signs(Word(code >> 9)), to + 8 * eight);
  }
}

INLINE void iq2_s(const uint8_t* from, const uint8_t* grid, float* to) {
  for (int eight = 0; eight < 32; ++eight) {
    const int index = from[2 + eight] | (from[66 + eight / 4] >> eight % 4 * 2 & 3) << 8;
    point<8>(grid, index, half(from) * (0.5f + float(nibble(from + 74, eight / 2))) * 0.25f,
             from[34 + eight], to + 8 * eight);
  }
}

INLINE void iq3_xxs(const uint8_t* from, const uint8_t* grid, float* to) {
  for (int four = 0; four < 64; ++four) {
    const Word extra = read<Word>(from + 66 + four / 8 * 4);
    point<4>(grid, from[2 + four], half(from) * (0.5f + float(extra >> 28)) * 0.5f,
             even_signs(extra >> four % 8 / 2 * 7) >> four % 2 * 4, to + 4 * four);
  }
}

INLINE void iq3_s(const uint8_t* from, const uint8_t* grid, float* to) {
  for (int four = 0; four < 64; ++four) {
    const int index = from[2 + four] | (from[66 + four / 8] >> four % 8 & 1) << 8;
    point<4>(grid, index, half(from) * float(1 + 2 * nibble(from + 106, four / 8)),
             Word(nibble(from + 74, four)), to + 4 * four);
  }
}

INLINE void shifted_point(const uint8_t* grid, int index, float scale, bool is_down, float* to) {
  float values[8];
  memcpy(values, grid + sizeof values * index, sizeof values);
  for (int at = 0; at < 8; ++at) to[at] = scale * (values[at] + (is_down ? -0.125f : 0.125f));
}

INLINE void iq1_s(const uint8_t* from, const uint8_t* grid, float* to) {
  for (int eight = 0; eight < 32; ++eight) {
    const int extra = read<uint16_t>(from + 34 + eight / 4 * 2);
    shifted_point(grid, from[2 + eight] | (extra >> eight % 4 * 3 & 7) << 8,
                  half(from) * float(2 * (extra >> 12 & 7) + 1), extra >> 15, to + 8 * eight);
  }
}

// Its scale is spread over the top nibbles of the four words that hold the groups' factors.
INLINE void iq1_m(const uint8_t* from, const uint8_t* grid, float* to) {
  const uint8_t scale[] = {uint8_t(from[49] >> 4 | (from[51] & 0xf0)),
                           uint8_t(from[53] >> 4 | (from[55] & 0xf0))};
  for (int eight = 0; eight < 32; ++eight) {
    const int factor = read<uint16_t>(from + 48 + eight / 8 * 2) >> eight % 8 / 2 * 3 & 7;
    const int extra = nibble(from + 32, eight);
    shifted_point(grid, from[eight] | (extra & 7) << 8, half(scale) * float(2 * factor + 1),
                  extra >> 3, to + 8 * eight);
  }
}

// Its table has the 16 values. Where scales are quantized too, their 256 and their offset follow.
// Blocks run on from row to row, and the first of two values is in the high nibble.
inline void bitsandbytes(const Matrix& matrix, const uint8_t* from, int64_t count, float* to) {
  const float* table = reinterpret_cast<const float*>(matrix.table);
  const int64_t first = 2 * (from - matrix.data), end = first + count;
  int64_t block = first >> __builtin_ctzll(matrix.scale_block);
  for (int64_t at = first; at < end; ++block) {
    float scale;
    if (matrix.outer_block) {
      const int64_t outer = block >> __builtin_ctzll(matrix.outer_block);
      scale = table[16 + matrix.scales[block]] * read<float>(matrix.outer_scales + 4 * outer);
      scale += table[16 + 256];
    } else {
      scale = read<float>(matrix.scales + 4 * block);
    }
    const int64_t stop = std::min(end, (block + 1) * matrix.scale_block);
    for (; at + 2 * kLanes <= stop; at += 2 * kLanes, to += 2 * kLanes) {
      const Ints pairs = bytes(matrix.data + at / 2);
      zip(scale * look_up(table, pairs >> 4), scale * look_up(table, pairs & 15), to);
    }
    for (; at < stop; ++at) *to++ = scale * table[matrix.data[at / 2] >> (at % 2 ? 0 : 4) & 15];
  }
}

#define BLOCKS(values, bytes, ...) values, bytes, blocks<values, bytes, __VA_ARGS__>

constexpr Encoding kEncodings[] = {
    {kFloat32, "F32", 1, 4, float32},
    {1, "F16", 1, 2, float16<false>},
    {30, "BF16", 1, 2, float16<true>},
    {2, "Q4_0", BLOCKS(32, 18, q4_or_5<false, false>)},
    {3, "Q4_1", BLOCKS(32, 20, q4_or_5<true, false>)},
    {6, "Q5_0", BLOCKS(32, 22, q4_or_5<false, true>)},
    {7, "Q5_1", BLOCKS(32, 24, q4_or_5<true, true>)},
    {8, "Q8_0", BLOCKS(32, 34, q8_0)},
    {10, "Q2_K", BLOCKS(256, 84, q2_k)},
    {11, "Q3_K", BLOCKS(256, 110, q3_k)},
    {12, "Q4_K", BLOCKS(256, 144, q4_or_5_k<false>)},
    {13, "Q5_K", BLOCKS(256, 176, q4_or_5_k<true>)},
    {14, "Q6_K", BLOCKS(256, 210, q6_k)},
    {16, "IQ2_XXS", BLOCKS(256, 66, iq2_xxs)},
    {17, "IQ2_XS", BLOCKS(256, 74, iq2_xs)},
    {18, "IQ3_XXS", BLOCKS(256, 98, iq3_xxs)},
    {19, "IQ1_S", BLOCKS(256, 50, iq1_s)},
    {20, "IQ4_NL", BLOCKS(32, 18, iq4_nl)},
    {21, "IQ3_S", BLOCKS(256, 110, iq3_s)},
    {22, "IQ2_S", BLOCKS(256, 82, iq2_s)},
    {23, "IQ4_XS", BLOCKS(256, 136, iq4_xs)},
    {29, "IQ1_M", BLOCKS(256, 56, iq1_m)},
    {34, "TQ1_0", BLOCKS(256, 54, tq1_0)},
    {35, "TQ2_0", BLOCKS(256, 66, tq2_0)},
    {39, "MXFP4", BLOCKS(32, 17, mxfp4)},
    {40, "NVFP4", BLOCKS(64, 36, nvfp4)},
    {kBitsAndBytes, "NF4", 2, 1, bitsandbytes},
    {},
};

#undef BLOCKS
#undef EACH_VECTOR
