// Feeds the decoder what the encoder made, whole and damaged, in buffers of exactly their size.
#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <random>
#include <vector>

#include "codec/chunk.h"

namespace {

using namespace snugfit::codec;
using Buffer = std::vector<uint8_t>;

std::mt19937_64 generator(1);

size_t below(size_t bound) { return generator() % bound; }

void check(bool condition, const char* what) {
  if (condition) return;
  fprintf(stderr, "failed: %s\n", what);
  exit(1);
}

// Each word is its old self, with a step that depends on it, and some noise.
Buffer changed(Buffer words, size_t word_bytes, size_t mantissa_bits) {
  const size_t noise_bits = below(8 * word_bytes + 1), drift = below(2) * below(999);
  const size_t first = below(3) ? 0 : below(words.size() / word_bytes) * word_bytes;
  for (size_t at = first; at < words.size(); at += word_bytes) {
    uint64_t word = 0;
    memcpy(&word, &words[at], word_bytes);
    if (mantissa_bits >= 8) word += drift * (word >> (mantissa_bits - 8) & 255);
    if (noise_bits) word += generator() >> (64 - noise_bits);
    memcpy(&words[at], &word, word_bytes);
  }
  return words;
}

Buffer damaged(Buffer stored) {
  for (size_t edits = 1 + below(3); edits && !stored.empty(); --edits) {
    const size_t at = below(std::min(stored.size(), size_t{4} << below(16)));  // mostly the header
    const uint8_t byte = static_cast<uint8_t>(below(2) ? generator() : below(12));
    if (const size_t kind = below(8); kind == 0) {
      stored.resize(below(stored.size()));
    } else if (kind == 1) {
      stored.insert(stored.begin() + static_cast<ptrdiff_t>(at), 1 + below(12), byte);
    } else {
      stored[at] = byte;
    }
  }
  return {stored.begin(), stored.end()};
}

}  // namespace

int main(int, char** arguments) {
  const size_t kinds[][2] = {{1, 0}, {2, 7}, {2, 10}, {4, 0}, {4, 23}, {8, 0}, {8, 52}};
  size_t codings[4] = {}, refused = 0;
  for (int round = atoi(arguments[1]); round > 0; --round) {
    const auto [word_bytes, mantissa_bits] = kinds[below(std::size(kinds))];
    const size_t bytes = word_bytes * (below(8) ? 1 + below(900) : 16384 + below(900));
    const Buffer old = changed(Buffer(bytes), word_bytes, 0);
    const Buffer chunk = changed(old, word_bytes, mantissa_bits);
    Buffer scratch(3 * bytes + kSpareBytes), stored(bytes + kSpareBytes);
    Encoding job{};
    job.chunk = chunk.data(), job.reference = below(4) ? old.data() : nullptr;
    job.bytes = int64_t(bytes), job.word_bytes = int64_t(word_bytes);
    job.mantissa_bits = int64_t(mantissa_bits);
    job.scratch = scratch.data(), job.stored = stored.data();
    encode(job);
    const Buffer whole(stored.begin(), stored.begin() + job.stored_bytes);
    ++codings[whole[0]];

    Buffer out = old;
    check(decode(whole.data(), whole.size(), out.data(), bytes, job.uses_reference), "decoding");
    check(out == chunk, "contents");
    for (int trial = 0; trial < 30; ++trial) {
      const Buffer input = damaged(whole);
      Buffer target(old.begin(), old.end() - (below(8) ? 0 : static_cast<ptrdiff_t>(below(bytes))));
      refused +=
          !decode(input.data(), input.size(), target.data(), target.size(), job.uses_reference);
    }
  }
  check(*std::min_element(codings, codings + 4) > 0 && refused > 0, "coverage");
  puts("passed");
}
