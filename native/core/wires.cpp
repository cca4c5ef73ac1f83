// Buffers that a collective sends from and receives into. A socket takes no page faults: on a
// protected page its call fails, and the peers are left waiting. So these blocks never move.
#include "core.h"

namespace snugfit {

int64_t Core::wire(char* data, size_t bytes) {
  Lock lock(mutex_);
  request_access(lock, data, bytes);
  Block* block = find(data, bytes);
  if (!running_ || !block) return 0;
  add_wire(*block);
  settle(lock, *block);
  std::vector<VTensor*> parts;
  for (VTensor& part : block->parts) parts.push_back(&part);
  try {
    fetch_now(lock, parts);
  } catch (const OutOfMemory&) {
    remove_wire(block->id);
    throw;
  }
  for (VTensor* part : parts) mark_dirty(*part);
  touch(*block);
  return block->id;
}

void Core::unwire(int64_t id) {
  Lock lock(mutex_);
  remove_wire(id);
}

void Core::wire_new_blocks(bool on) {
  Lock lock(mutex_);
  wiring_new_blocks_ += on ? 1 : -1;
  if (wiring_new_blocks_) return;
  for (int64_t id : std::exchange(wired_new_blocks_, {})) remove_wire(id);
}

void Core::add_wire(Block& block) {
  ++block.wires;
  ++block.exports;
}

void Core::remove_wire(int64_t id) {
  if (Block* block = find(id)) {
    --block->wires;
    --block->exports;
  }
}

}  // namespace snugfit
