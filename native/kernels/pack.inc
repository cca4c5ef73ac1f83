// From a block of float32 values to a block of a panel. Every lane is worked on by itself, so the
// width of the vectors changes no bit.

// Sixteen steps of depth, from a row for each lane or from a column.
template <bool kFromRows>
INLINE void gather(const float* from, int64_t stride, int at, Floats* to) {
  if constexpr (kFromRows) {
    UNROLLED for (int first = 0; first < 16; first += kLanes) {
      UNROLLED for (int lane = 0; lane < kLanes; ++lane) {
        to[first + lane] = load<Floats>(from + lane * stride + at + first);
      }
      transpose(to + first);
    }
  } else {
    UNROLLED for (int step = 0; step < 16; ++step) {
      to[step] = load<Floats>(from + (at + step) * stride);
    }
  }
}

// To the nearest, with ties to even, in the upper half of each word.
INLINE Words to_bfloat16(Floats values) {
  const Words bits = Words(values), rounded = bits + 0x7fff + (bits >> 16 & 1);
  return (values == values ? rounded : bits | 0x400000) & 0xffff0000;
}

template <bool kFromRows, bool kIsRounded, int kValuesPerWord>
void pack_floats(const float* from, int64_t stride, int depth, Word* to) {
  for (int at = 0; at < depth; at += 16) {
    Floats values[16];
    gather<kFromRows>(from, stride, at, values);
    UNROLLED for (int step = 0; step < 16; step += kValuesPerWord) {
      Words words = kIsRounded ? to_bfloat16(values[step]) : Words(values[step]);
      if constexpr (kValuesPerWord == 2) words = words >> 16 | to_bfloat16(values[step + 1]);
      store(to, words);
      to += kLanes;
    }
  }
}

template <int kCount>
INLINE void hadamard(Floats* values) {
  UNROLLED for (int run = 1; run < kCount; run *= 2) {
    UNROLLED for (int at = 0; at < kCount; ++at) {
      if (at & run) continue;
      const Floats first = values[at], second = values[at | run];
      values[at] = first + second;
      values[at | run] = first - second;
    }
  }
}

// The rotation's stages across groups of 16. Returns the largest magnitude, or any NaN.
template <int kGroups>
INLINE Floats rotate_groups(Floats* block) {
  Ints largest = Ints(splat(1e-30f));
  for (int step = 0; step < 16; ++step) {
    Floats values[kGroups];
    UNROLLED for (int group = 0; group < kGroups; ++group) values[group] = block[16 * group + step];
    hadamard<kGroups>(values);
    UNROLLED for (int group = 0; group < kGroups; ++group) {
      block[16 * group + step] = values[group];
      const Ints magnitude = Ints(values[group]) & 0x7fffffff;
      largest = magnitude > largest ? magnitude : largest;
    }
  }
  return Floats(largest);
}

// Both operands are rotated alike, which leaves their product as it was. A language model has a
// few huge activations, and the rotation spreads each over its block, where it would otherwise
// round the rest to zero. The signs keep a block's mean from gathering in one value.
//
// The header has the scales, and what to start a sum from so as to make up for `kOffset`.
template <bool kFromRows, bool kIsInput, int kOffset>
void pack_int8(const float* from, int64_t stride, int depth, Word* to) {
  constexpr int kSigns = 0x7888;
  Floats block[kBlockDepth];
  for (int at = 0; at < depth; at += 16) {
    Floats values[16];
    gather<kFromRows>(from, stride, at, values);
    UNROLLED for (int step = 0; step < 16; ++step) {
      if (kSigns >> step & 1) values[step] = -values[step];
    }
    hadamard<16>(values);
    UNROLLED for (int step = 0; step < 16; ++step) block[at + step] = values[step];
  }
  const Floats largest = depth == 256   ? rotate_groups<16>(block)
                         : depth == 128 ? rotate_groups<8>(block)
                         : depth == 64  ? rotate_groups<4>(block)
                         : depth == 32  ? rotate_groups<2>(block)
                                        : rotate_groups<1>(block);

  // Adding this rounds a value to a whole number, and leaves that plus 128 in the lowest byte.
  const Floats rounder = splat(0x1p23f + 128), inverse = 127 / largest;
  Words sums{};
  for (int at = 0; at < depth; at += 4) {
    Words words = Words{} - 0x4b000000;
    UNROLLED for (int step = 0; step < 4; ++step) {
      const Words bits = Words(fma(block[at + step], inverse, rounder));
      words += bits << 8 * step;
      const Ints value = Ints(bits - Words(rounder));
      sums += Words(kIsInput ? value : value < 0 ? value : 0);
    }
    store(to + (2 + at / 4) * kLanes, kIsInput || kOffset <= 0 ? words ^ 0x80808080 : words);
  }
  store(to, largest * (1.0f / 127 / float(kIsInput ? depth : 1)));
  if (kIsInput) store(to + kLanes, sums * Word(-std::max(kOffset, 0)));
  if (!kIsInput && kOffset == kComplemented) store(to + kLanes, -sums);
}
