// The C interface that `snugfit/snapshots/codec.py` loads.
#include "chunk.h"

#define EXPORT extern "C" [[gnu::visibility("default")]]

EXPORT void sf_encode(snugfit::codec::Encoding* encoding) { snugfit::codec::encode(*encoding); }

EXPORT bool sf_decode(const uint8_t* stored, size_t stored_bytes, void* chunk, size_t bytes,
                      bool has_reference) {
  return snugfit::codec::decode(stored, stored_bytes, chunk, bytes, has_reference);
}
