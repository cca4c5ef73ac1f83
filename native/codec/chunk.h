// Codes one chunk of an array, alone or against the same chunk of an earlier snapshot.
// `docs/snapshot-format.md` specifies the bytes.
#pragma once

#include <cstddef>
#include <cstdint>

namespace snugfit::codec {

enum Coding : uint8_t { kRaw, kValue, kDelta, kDriftingDelta };

// All buffers are aligned to 8 bytes. `snugfit/snapshots/codec.py` mirrors this record.
struct Encoding {
  const void* chunk;
  const void* reference;  // as long as the chunk, or null
  int64_t bytes;          // a multiple of `word_bytes`
  int64_t word_bytes;     // 1, 2, 4 or 8
  int64_t mantissa_bits;  // 0 unless the words are floats
  void* scratch;          // of `3 * bytes + kSpareBytes`
  uint8_t* stored;        // of `bytes + kSpareBytes`

  // The outcome. It is never more than one byte longer than the chunk.
  int64_t stored_bytes, uses_reference;
};

constexpr size_t kSpareBytes = 4096;

void encode(Encoding& encoding);

// Decodes over the reference, if `chunk` holds one. Safe on any bytes: false if they are no chunk.
bool decode(const uint8_t* stored, size_t stored_bytes, void* chunk, size_t bytes,
            bool has_reference);

}  // namespace snugfit::codec
