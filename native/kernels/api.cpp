// The C interface that `snugfit/weights/kernels.py` loads.
#include "kernels.h"

#define EXPORT extern "C" [[gnu::visibility("default")]]

namespace snugfit::kernels {

// Fills in up to eight, the fastest first, and returns their number.
EXPORT int64_t sf_instruction_sets(const InstructionSet** sets) {
  return list_portable(list_x86(sets)) - sets;
}

EXPORT const char* sf_name(const InstructionSet* set) { return set->name; }

EXPORT const Encoding* sf_encodings(const InstructionSet* set) { return set->encodings; }

EXPORT bool sf_is_emulated(const InstructionSet* set, int64_t precision) {
  return set->precisions[precision].is_emulated;
}

EXPORT int64_t sf_scratch_bytes(const Product* product) { return scratch_bytes(*product); }

EXPORT void sf_multiply(const Product* product) { multiply(*product); }

EXPORT void sf_decode(const Product* product) { decode(*product); }

}  // namespace snugfit::kernels
