// Vectors of `kLanes` lanes, and what every instruction set does with them in the same words.

using Floats [[gnu::vector_size(4 * kLanes)]] = float;
using Ints [[gnu::vector_size(4 * kLanes)]] = int32_t;
using Words [[gnu::vector_size(4 * kLanes)]] = Word;

template <typename Vector>
INLINE Vector load(const void* from) {
  Vector vector;
  memcpy(&vector, from, sizeof vector);
  return vector;
}

template <typename Vector>
INLINE void store(void* to, Vector vector) {
  memcpy(to, &vector, sizeof vector);
}

INLINE Floats splat(float value) { return value - Floats{}; }
INLINE Ints splat(Word value) { return static_cast<int32_t>(value) + Ints{}; }
INLINE Floats to_floats(Ints values) { return __builtin_convertvector(values, Floats); }

#ifdef __clang__
#define SHUFFLE(index) __builtin_shufflevector(a, b, (index)...)
#else
#define SHUFFLE(index) __builtin_shuffle(a, b, Ints{(index)...})
#endif

template <int... kLane>
INLINE void zip(Floats a, Floats b, float* to, std::integer_sequence<int, kLane...>) {
  store(to, SHUFFLE(kLane % 2 * kLanes + kLane / 2));
  store(to + kLanes, SHUFFLE(kLane % 2 * kLanes + kLane / 2 + kLanes / 2));
}

// Stores their lanes in turns.
INLINE void zip(Floats a, Floats b, float* to) {
  zip(a, b, to, std::make_integer_sequence<int, kLanes>{});
}

// One stage of a transposition: two rows exchange every other run of `kRun` lanes.
template <int kRun, int... kLane>
INLINE void exchange(Floats& upper, Floats& lower, std::integer_sequence<int, kLane...>) {
  const Floats a = upper, b = lower;
  upper = SHUFFLE(kLane & kRun ? kLanes + kLane - kRun : kLane);
  lower = SHUFFLE(kLane & kRun ? kLanes + kLane : kLane + kRun);
}

#undef SHUFFLE

template <int kRun = kLanes / 2>
INLINE void transpose(Floats* rows) {
  UNROLLED for (int row = 0; row < kLanes; ++row) {
    if (row & kRun) continue;
    exchange<kRun>(rows[row], rows[row | kRun], std::make_integer_sequence<int, kLanes>{});
  }
  if constexpr (kRun > 1) transpose<kRun / 2>(rows);
}
