// Decodes frozen weights where they lie, eight at a time. `jobs/frozen.py` lists the same types.

enum {
  F16 = 1, Q4_0 = 2, Q4_1 = 3, Q5_0 = 6, Q5_1 = 7, Q8_0 = 8, Q2_K = 10, Q3_K = 11, Q4_K = 12,
  Q5_K = 13, Q6_K = 14, IQ4_NL = 20, IQ4_XS = 23, BF16 = 30, NF4 = 255
};

typedef global const uchar* Bytes;

// Those of bitsandbytes: the values of its 16 codes, and then a scale for each `block` weights.
typedef struct {
  global const float* floats;
  uint block;
} Scales;

// They take the place of a bias.
#define SCALES_IN(buffer, p) {(buffer) + (p)->bias.start, (p)->bias.columns.digits[2].base}

constant float NON_LINEAR[16] = {-127, -104, -83, -65, -49, -35, -22, -10,
                                 1,    13,   25,  38,  53,  69,  89,  113};

#define LOOK_UP(table, v)                                                          \
  (float8)(table[(v).s0], table[(v).s1], table[(v).s2], table[(v).s3], table[(v).s4], \
           table[(v).s5], table[(v).s6], table[(v).s7])

typedef struct __attribute__((packed)) {
  uchar8 values;
} UnalignedBytes;
typedef struct __attribute__((packed)) {
  ushort8 values;
} UnalignedShorts;

// PoCL would not inline `convert_int8` and its kin.
#define WIDEN(type, v) (type)((v).s0, (v).s1, (v).s2, (v).s3, (v).s4, (v).s5, (v).s6, (v).s7)

INLINE int8 eight_bytes(Bytes from) {
  const uchar8 values = ((global const UnalignedBytes*)from)->values;
  return WIDEN(int8, values);
}

INLINE int8 eight_shorts(Bytes from) {
  const ushort8 values = ((global const UnalignedShorts*)from)->values;
  return WIDEN(int8, values);
}

INLINE float8 to_floats(int8 codes) { return WIDEN(float8, codes); }

// With no denormal float on the way, which a GPU would take for 0.
INLINE float8 from_halves(int8 bits) {
  const int8 size = bits & 0x7fff;
  const int8 normal = (size << 13) + (size >= 0x7c00 ? (int8)(224 << 23) : (int8)(112 << 23));
  const int8 tiny = as_int8(to_floats(size) * 0x1p-24f);
  return as_float8((size < 0x400 ? tiny : normal) | (bits & 0x8000) << 16);
}

INLINE float half_at(Bytes from) { return from_halves((int8)(from[0] | from[1] << 8)).s0; }

// Of 32 values in 16 bytes, those from `at` on.
INLINE int8 four_bits(Bytes from, int at) { return eight_bytes(from + at % 16) >> (at / 16 * 4) & 15; }

// Of 256 values in 64 bytes. Each 32 bytes hold 128 in four planes.
INLINE int8 two_bits(Bytes from, int at) {
  return eight_bytes(from + at / 128 * 32 + at % 32) >> (at % 128 / 32 * 2) & 3;
}

// A scale, perhaps a minimum, perhaps the fifth bits, and then the other four.
INLINE float8 q4_or_5(Bytes block, int at, bool has_minimum, bool has_fifth) {
  Bytes bits = block + (has_minimum ? 4 : 2);
  int8 codes = four_bits(bits + (has_fifth ? 4 : 0), at);
  if (has_fifth) codes |= ((int8)(bits[at / 8]) >> (int8)(0, 1, 2, 3, 4, 5, 6, 7) & 1) << 4;
  if (has_minimum) return half_at(block) * to_floats(codes) + half_at(block + 2);
  return half_at(block) * to_floats(codes - (has_fifth ? 16 : 8));
}

INLINE float8 q2_k(Bytes block, int at) {
  const int both = block[at / 16];
  const float minimum = half_at(block + 82) * (both >> 4);
  return half_at(block + 80) * (both & 15) * to_floats(two_bits(block + 16, at)) - minimum;
}

INLINE float8 q3_k(Bytes block, int at) {
  const int group = at / 16, low = block[96 + group % 8] >> (group / 8 * 4) & 15;
  const int high = block[104 + group % 4] >> (group / 4 * 2) & 3;
  const int8 codes = two_bits(block + 32, at) | (eight_bytes(block + at % 32) >> (at / 32) & 1) << 2;
  return half_at(block + 108) * ((low | high << 4) - 32) * to_floats(codes - 4);
}

// Six bits each of eight scales and eight minimums. The last four of both are in two parts.
INLINE float8 q4_or_5_k(Bytes block, int at, bool has_fifth) {
  const int group = at / 32;
  int scale = block[4 + group % 4], minimum = block[8 + group % 4];
  if (group >= 4) {
    scale = (block[8 + group] & 15) | scale >> 6 << 4;
    minimum = block[8 + group] >> 4 | minimum >> 6 << 4;
  }
  Bytes nibbles = block + (has_fifth ? 48 : 16) + group / 2 * 32;
  int8 codes = eight_bytes(nibbles + at % 32) >> (group % 2 * 4) & 15;
  if (has_fifth) codes |= (eight_bytes(block + 16 + at % 32) >> group & 1) << 4;
  return half_at(block) * (scale & 63) * to_floats(codes) - half_at(block + 2) * (minimum & 63);
}

INLINE float8 q6_k(Bytes block, int at) {
  const int8 low = eight_bytes(block + at / 128 * 64 + at % 64) >> (at % 128 / 64 * 4) & 15;
  const int8 high = two_bits(block + 128, at);
  return half_at(block + 208) * (char)block[192 + at / 16] * to_floats((low | high << 4) - 32);
}

INLINE float8 iq4_nl(Bytes block, int at) {
  const int8 codes = four_bits(block + 2, at);
  return half_at(block) * LOOK_UP(NON_LINEAR, codes);
}

INLINE float8 iq4_xs(Bytes block, int at) {
  const int group = at / 32, low = block[4 + group / 2] >> (group % 2 * 4) & 15;
  const int high = block[2 + group / 4] >> (group % 4 * 2) & 3;
  const int8 codes = four_bits(block + 8 + 16 * group, at % 32);
  return half_at(block) * ((low | high << 4) - 32) * LOOK_UP(NON_LINEAR, codes);
}

// The first of two values is in the high half of their byte.
INLINE float8 nf4(Bytes data, Scales scales, uint index) {
  Bytes from = data + index / 2;
  const int4 pairs = (int4)(from[0], from[1], from[2], from[3]);
  const int8 codes = pairs.s00112233 >> (int8)(4, 0, 4, 0, 4, 0, 4, 0) & 15;
  return scales.floats[16 + index / scales.block] * LOOK_UP(scales.floats, codes);
}

// `index` counts values, and is a multiple of 8.
static float8 decode_eight(Bytes data, int encoding, Scales scales, uint index) {
  const uint small = index / 32, large = index / 256;
  switch (encoding) {
    case F16: return from_halves(eight_shorts(data + 2 * index));
    case BF16: return as_float8(eight_shorts(data + 2 * index) << 16);
    case Q4_0: return q4_or_5(data + 18 * small, index % 32, false, false);
    case Q4_1: return q4_or_5(data + 20 * small, index % 32, true, false);
    case Q5_0: return q4_or_5(data + 22 * small, index % 32, false, true);
    case Q5_1: return q4_or_5(data + 24 * small, index % 32, true, true);
    case Q2_K: return q2_k(data + 84 * large, index % 256);
    case Q3_K: return q3_k(data + 110 * large, index % 256);
    case Q4_K: return q4_or_5_k(data + 144 * large, index % 256, false);
    case Q5_K: return q4_or_5_k(data + 176 * large, index % 256, true);
    case Q6_K: return q6_k(data + 210 * large, index % 256);
    case IQ4_NL: return iq4_nl(data + 18 * small, index % 32);
    case IQ4_XS: return iq4_xs(data + 136 * large, index % 256);
    case NF4: return nf4(data, scales, index);
    default: {  // Q8_0
      const int8 codes = eight_bytes(data + 34 * small + 2 + index % 32);
      return half_at(data + 34 * small) * to_floats((codes ^ 128) - 128);
    }
  }
}
