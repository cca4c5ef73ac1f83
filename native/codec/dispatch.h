// Chooses, at run time, the type of the words and the instruction set.
#pragma once

#include <cstdint>

namespace snugfit::codec {

#if defined(__x86_64__) && !defined(SNUGFIT_BASELINE_CPU)
// Everything that `work` calls is inlined here, and so compiled again for the newer processors.
template <typename Work>
[[gnu::target("avx2,bmi,bmi2"), gnu::flatten]] bool run_with_avx2(Work work) {
  return work();
}
#endif

// Returns `work(Word{})`, or false if no word has that size.
template <typename Work>
bool with_word(uint64_t word_bytes, Work work) {
  const auto run = [&](auto word) {
#if defined(__x86_64__) && !defined(SNUGFIT_BASELINE_CPU)
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("bmi2")) {
      return run_with_avx2([&] { return work(word); });
    }
#endif
    return work(word);
  };
  if (word_bytes == 1) return run(uint8_t{});
  if (word_bytes == 2) return run(uint16_t{});
  if (word_bytes == 4) return run(uint32_t{});
  return word_bytes == 8 && run(uint64_t{});
}

}  // namespace snugfit::codec
