// AVX2 and AVX-512, with and without their instructions for int8 and bfloat16.
#include "kernels.h"

#ifdef __x86_64__
#include <cpuid.h>

// GCC 12 warns of its own intrinsics' undefined vectors.
#ifndef __clang__
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#include <immintrin.h>

BEGIN_TARGET("avx2,fma,f16c")
namespace snugfit::kernels::avx2 {

constexpr int kLanes = 8, kRows = 4, kVectors = 2;
#include "vectors.inc"

INLINE Floats fma(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
INLINE Ints bytes(const uint8_t* from) { return Ints(_mm256_cvtepu8_epi32(_mm_loadu_si64(from))); }
INLINE Ints shorts(const uint8_t* from) { return Ints(_mm256_cvtepu16_epi32(load<__m128i>(from))); }
INLINE Floats halves(const uint8_t* from) { return _mm256_cvtph_ps(load<__m128i>(from)); }
INLINE float half(const uint8_t* from) { return _cvtsh_ss(read<uint16_t>(from)); }

INLINE Floats look_up(const float* table, Ints codes) {
  return _mm256_blendv_ps(_mm256_permutevar8x32_ps(load<Floats>(table), __m256i(codes)),
                          _mm256_permutevar8x32_ps(load<Floats>(table + 8), __m256i(codes)),
                          Floats(codes << 28));
}

// The instruction multiplies unsigned bytes by signed ones, and saturates each pair's sum at 16
// bits. With the weights' signs moved to the inputs, no factor passes 128, and no pair saturates.
// An input is complemented and not negated, since on Zen negating takes a multiplier's turn.
struct Int8 {
  using Sums = Ints;
  static constexpr int kValuesPerWord = 4, kOffset = kComplemented;

  template <int kRow>
  INLINE static Sums add(Sums sums, Words weights, const Word* inputs) {
    const __m256i signs = _mm256_cmpgt_epi8(__m256i{}, __m256i(weights));
    const __m256i magnitudes = _mm256_abs_epi8(__m256i(weights));
    __m256i product;
    asm("vpxor %2, %3, %1\n\tvpmaddubsw %1, %4, %1\n\tvpmaddwd %5, %1, %1\n\tvpaddd %1, %0, %0"
        : "+x"(sums), "=&x"(product)
        : "x"(signs), "x"(splat(inputs[kRow])), "x"(magnitudes), "x"(_mm256_set1_epi16(1)));
    return sums;
  }
};

// Newer instructions are in assembly, since GCC copies the sums around its intrinsics.
struct VnniInt8 {
  using Sums = Ints;
  static constexpr int kValuesPerWord = 4, kOffset = 128;

  template <int kRow>
  INLINE static Sums add(Sums sums, Words weights, const Word* inputs) {
    asm("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sums) : "x"(weights), "x"(splat(inputs[kRow])));
    return sums;
  }
};

#include "decode.inc"
#include "multiply.inc"

constexpr InstructionSet kPlain = instruction_set<Float32, Int8>("avx2");
constexpr InstructionSet kWithVnni = instruction_set<Float32, VnniInt8>("avx-vnni");

}  // namespace snugfit::kernels::avx2
END_TARGET

BEGIN_TARGET("avx512f,avx512bw,avx512dq,avx512vl,fma,f16c")
namespace snugfit::kernels::avx512 {

constexpr int kLanes = 16, kRows = 8, kVectors = 2;
#include "vectors.inc"

INLINE Floats fma(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
INLINE Ints bytes(const uint8_t* from) { return Ints(_mm512_cvtepu8_epi32(load<__m128i>(from))); }
INLINE Ints shorts(const uint8_t* from) { return Ints(_mm512_cvtepu16_epi32(load<__m256i>(from))); }
INLINE Floats halves(const uint8_t* from) { return _mm512_cvtph_ps(load<__m256i>(from)); }
INLINE float half(const uint8_t* from) { return _cvtsh_ss(read<uint16_t>(from)); }

INLINE Floats look_up(const float* table, Ints codes) {
  return _mm512_permutexvar_ps(__m512i(codes), load<Floats>(table));
}

struct Int8 {
  using Sums = Ints;
  static constexpr int kValuesPerWord = 4, kOffset = 128;

  template <int kRow>
  INLINE static Sums add(Sums sums, Words weights, const Word* inputs) {
    asm("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(weights), "v"(splat(inputs[kRow])));
    return sums;
  }
};

struct Bfloat16 {
  using Sums = Floats;
  static constexpr int kValuesPerWord = 2;

  template <int kRow>
  INLINE static Sums add(Sums sums, Words weights, const Word* inputs) {
    asm("vdpbf16ps %2, %1, %0" : "+v"(sums) : "v"(weights), "v"(splat(inputs[kRow])));
    return sums;
  }
};

#include "decode.inc"
#include "multiply.inc"

constexpr InstructionSet kWithVnni = instruction_set<Float32, Int8>("avx512-vnni");
constexpr InstructionSet kWithBfloat16 = instruction_set<Bfloat16, Int8>("avx512-bf16");

}  // namespace snugfit::kernels::avx512
END_TARGET
#endif

namespace snugfit::kernels {

const InstructionSet** list_x86(const InstructionSet** sets) {
#ifdef __x86_64__
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return sets;
  if (__builtin_cpu_supports("avx512vnni")) {
    if (__builtin_cpu_supports("avx512bf16")) *sets++ = &avx512::kWithBfloat16;
    *sets++ = &avx512::kWithVnni;
  }
  unsigned features = 0, unused;
  __get_cpuid_count(7, 1, &features, &unused, &unused, &unused);
  if (features & bit_AVXVNNI) *sets++ = &avx2::kWithVnni;
  *sets++ = &avx2::kPlain;
#endif
  return sets;
}

}  // namespace snugfit::kernels
