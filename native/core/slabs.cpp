// Tensors that share a frame, because the kernel limits how many mappings a process may have.
//
// A slab is a block of one vTensor. It is filled front to back, moves as a whole, and goes with
// its last tensor. Its tensors are swapped like any other, but never recomputed.
#include "core.h"

namespace snugfit {

char* Core::allocate_in_slab(Lock& lock, size_t bytes) {
  const auto has_room = [bytes](const Block& slab) {
    const VTensor& part = slab.parts[0];
    const bool writable = part.move == Move::None && !part.clean && !part.holds;
    return part.place == Place::Memory && writable && slab.filled_bytes + bytes <= kFrameBytes;
  };
  Block* slab = find(open_slab_);
  if (!slab || !has_room(*slab)) {
    char* frame = assemble_patiently(lock, kFrameBytes);
    slab = &add_block(frame, {frame, kFrameBytes}, Origin::Pool);
    open_slab_ = slab->id;
  }
  touch(*slab);
  ++slab->tenants;
  return slab->range.begin + std::exchange(slab->filled_bytes, slab->filled_bytes + bytes);
}

}  // namespace snugfit
