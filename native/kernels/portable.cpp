// Vectors of four lanes, which every 64-bit processor has, and ARM's dot products on them.
#include "kernels.h"

#ifdef __aarch64__
#include <arm_neon.h>
#include <sys/auxv.h>
#endif

namespace snugfit::kernels::portable {

#ifdef __aarch64__
constexpr int kLanes = 4, kRows = 4, kVectors = 4;
#include "vectors.inc"

INLINE Floats fma(Floats a, Floats b, Floats c) { return vfmaq_f32(c, a, b); }
INLINE Ints shorts(const uint8_t* from) { return Ints(vmovl_u16(load<uint16x4_t>(from))); }
INLINE Floats halves(const uint8_t* from) { return vcvt_f32_f16(load<float16x4_t>(from)); }
INLINE float half(const uint8_t* from) { return read<__fp16>(from); }

INLINE Ints bytes(const uint8_t* from) {
  constexpr uint8x16_t kSpread = {0, 16, 16, 16, 1, 16, 16, 16, 2, 16, 16, 16, 3, 16, 16, 16};
  return Ints(vqtbl1q_u8(uint8x16_t(splat(read<Word>(from))), kSpread));
}

INLINE Floats look_up(const float* table, Ints codes) {
  return Floats(vqtbl4q_u8(load<uint8x16x4_t>(table), uint8x16_t(codes * 0x04040404 + 0x03020100)));
}

// In assembly, it needs no newer target for the code around it.
struct DotInt8 {
  using Sums = Ints;
  static constexpr int kValuesPerWord = 4, kOffset = 0;

  template <int kRow>
  INLINE static Sums add(Sums sums, Words weights, const Word* inputs) {
    asm(".arch armv8.2-a+dotprod\n\tsdot %0.4s, %1.16b, %2.4b[%c3]"
        : "+w"(sums)
        : "w"(weights), "w"(load<Words>(inputs)), "i"(kRow));
    return sums;
  }
};
#else
constexpr int kLanes = 4, kRows = 4, kVectors = 2;
#include "vectors.inc"

INLINE Floats fma(Floats a, Floats b, Floats c) { return a * b + c; }
INLINE Ints bytes(const uint8_t* from) { return Ints{from[0], from[1], from[2], from[3]}; }

INLINE Ints shorts(const uint8_t* from) {
  using Shorts [[gnu::vector_size(2 * kLanes)]] = uint16_t;
  return __builtin_convertvector(load<Shorts>(from), Ints);
}

INLINE Floats from_halves(Ints bits) {
  const Ints rest = bits & 0x7fff, normal = (rest << 13) + (112 << 23);
  const Ints finite = rest < 0x400 ? Ints(to_floats(rest) * 0x1p-24f) : normal;
  return Floats(Words(rest < 0x7c00 ? finite : normal | 0x7f800000) | Words(bits >> 15) << 31);
}

INLINE Floats halves(const uint8_t* from) { return from_halves(shorts(from)); }
INLINE float half(const uint8_t* from) { return from_halves(Ints{read<uint16_t>(from)})[0]; }

INLINE Floats look_up(const float* table, Ints codes) {
  return Floats{table[codes[0]], table[codes[1]], table[codes[2]], table[codes[3]]};
}
#endif

// For a run that began on another processor, and keeps its precision.
struct Int8 {
  using Sums = Ints;
  static constexpr int kValuesPerWord = 4, kOffset = 0;

  template <int kRow>
  INLINE static Sums add(Sums sums, Words weights, const Word* inputs) {
    UNROLLED for (int shift = 0; shift < 32; shift += 8) {
      sums += (Ints(weights << shift) >> 24) * (int32_t(inputs[kRow] << shift) >> 24);
    }
    return sums;
  }
};

#include "decode.inc"
#include "multiply.inc"

constexpr InstructionSet kPlain = instruction_set<Float32, Int8, true>("portable");
#ifdef __aarch64__
constexpr InstructionSet kWithDot = instruction_set<Float32, DotInt8>("neon-dot");
#endif

}  // namespace snugfit::kernels::portable

namespace snugfit::kernels {

const InstructionSet** list_portable(const InstructionSet** sets) {
#ifdef __aarch64__
  if (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) *sets++ = &portable::kWithDot;
#endif
  *sets++ = &portable::kPlain;
  return sets;
}

}  // namespace snugfit::kernels
