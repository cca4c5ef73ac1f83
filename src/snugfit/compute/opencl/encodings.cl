// Decodes frozen weights where they lie, eight at a time. `jobs/frozen.py` lists the same types.

enum { F16 = 1, Q4_0 = 2, Q5_0 = 6, Q8_0 = 8, Q4_K = 12, Q5_K = 13, Q6_K = 14, BF16 = 30 };

typedef global const uchar* Bytes;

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

INLINE float8 q4_or_5_0(Bytes block, int at, bool has_fifth) {
  int8 codes = eight_bytes(block + (has_fifth ? 6 : 2) + at % 16) >> (at / 16 * 4) & 15;
  if (has_fifth) codes |= ((int8)(block[2 + at / 8]) >> (int8)(0, 1, 2, 3, 4, 5, 6, 7) & 1) << 4;
  return half_at(block) * to_floats(codes - (has_fifth ? 16 : 8));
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
  const int8 high = eight_bytes(block + 128 + at / 128 * 32 + at % 32) >> (at % 128 / 32 * 2) & 3;
  return half_at(block + 208) * (char)block[192 + at / 16] * to_floats((low | high << 4) - 32);
}

// `index` counts values, and is a multiple of 8.
static float8 decode_eight(Bytes data, int encoding, uint index) {
  const uint small = index / 32, large = index / 256;
  switch (encoding) {
    case F16: return from_halves(eight_shorts(data + 2 * index));
    case BF16: return as_float8(eight_shorts(data + 2 * index) << 16);
    case Q4_0: return q4_or_5_0(data + 18 * small, index % 32, false);
    case Q5_0: return q4_or_5_0(data + 22 * small, index % 32, true);
    case Q4_K: return q4_or_5_k(data + 144 * large, index % 256, false);
    case Q5_K: return q4_or_5_k(data + 176 * large, index % 256, true);
    case Q6_K: return q6_k(data + 210 * large, index % 256);
    default: {  // Q8_0
      const int8 codes = eight_bytes(data + 34 * small + 2 + index % 32);
      return half_at(data + 34 * small) * to_floats((codes ^ 128) - 128);
    }
  }
}
