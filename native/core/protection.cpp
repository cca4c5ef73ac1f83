// What recomputing needs of the core: blocks that are read-only, and blocks with no bytes.
//
// The tape, in Python, sets and lifts every protection. `begin_operator` reports one that is in an
// operator's way. Any other access faults, and waits for the fault server, a Python thread.
#include <algorithm>

#include "core.h"
#include "python.h"

namespace snugfit {

// False for a slab, or if code outside torch has the address and may write there by a system call.
bool Core::protect(int64_t id) {
  Lock lock(mutex_);
  Block* block = find(id);
  if (!running_ || !block || block->exports || block->tenants) return false;
  if (block->protection != Protection::None) return true;
  claim_faults();
  ++protection_changes_;
  block->protection = Protection::ReadOnly;
  const auto is_clean = [](const VTensor& part) { return part.clean; };
  if (std::all_of(block->parts.begin(), block->parts.end(), is_clean)) return true;
  if (pages::forbid_writes(block->range)) return true;
  unprotect(*block);
  return false;
}

void Core::unprotect(int64_t id) {
  Lock lock(mutex_);
  if (id == 0) unprotect_all();
  if (Block* block = find(id)) unprotect(*block);
}

void Core::unprotect_all() {
  for (auto& [end, block] : blocks_) unprotect(*block);
}

void Core::unprotect(Block& block) {
  if (block.protection != Protection::ReadOnly) return;
  block.protection = Protection::None;
  ++protection_changes_;
  const auto is_free = [](const VTensor& part) {
    return !part.clean && !part.holds && part.move != Move::Running;
  };
  if (std::all_of(block.parts.begin(), block.parts.end(), is_free)) {
    pages::allow_writes(block.range);
    return;
  }
  for (VTensor& part : block.parts) {
    if (part.move != Move::Running) reopen(part);  // a move opens it as it ends
  }
}

// Throws a read-only block's bytes away. False if it is in use, or has been exported.
bool Core::drop(int64_t id) { return donate(id, 0); }

// The same, but its frames go to `heir_id`, a new unbacked block of the same size, which so takes
// over its bytes. False also if a part is not resident. An exception leaves the block dropped.
bool Core::donate(int64_t id, int64_t heir_id) {
  Lock lock(mutex_);
  const auto is_held = [](const VTensor& part) { return part.holds || part.pinned; };
  const auto is_moving = [](const VTensor& part) { return part.move != Move::None; };
  Block* block;
  for (;; progress_.wait(lock)) {
    block = find(id);
    if (!running_ || !block || block->origin != Origin::Pool ||
        block->protection != Protection::ReadOnly || block->exports ||
        std::any_of(block->parts.begin(), block->parts.end(), is_held)) {
      return false;
    }
    for (VTensor& part : block->parts) cancel(part);
    if (std::none_of(block->parts.begin(), block->parts.end(), is_moving)) break;
  }

  const auto has_frame = [](const VTensor& part) {
    return part.place == Place::Memory && part.reusable;
  };
  const bool whole = std::all_of(block->parts.begin(), block->parts.end(), has_frame);
  Block* heir = find(heir_id);
  if (heir_id && !(whole && heir && heir->range.bytes == block->range.bytes)) return false;

  claim_faults();
  ++protection_changes_;
  block->protection = Protection::NoAccess;
  ++drops_.count;
  char* frames = whole ? pages::detach_frames(block->range) : nullptr;
  if (!frames) pages::map_nothing(block->range);
  if (frames && !heir) recycle({frames, block->range.bytes});
  for (VTensor& part : block->parts) {
    swap_.give_slot(part.slot);
    note_new_mapping(part);
    part.clean = false;
    set_place(part, Place::Nowhere);
  }
  counters_.evicted_bytes += static_cast<int64_t>(block->range.bytes);
  if (!reads_.empty()) work_.notify_one();
  if (heir) inherit(*heir, frames);
  return true;
}

void Core::inherit(Block& heir, char* frames) {
  if (!frames) throw OutOfMemory{ENOMEM, 0};
  const char* end = frames + heir.range.bytes;
  for (VTensor& part : heir.parts) {
    if (!pages::move({frames, part.range.bytes}, part.range.begin)) {
      pages::destroy({frames, static_cast<size_t>(end - frames)});
      throw OutOfMemory{ENOMEM, 0};
    }
    frames += part.range.bytes;
    part.unbacked = false;
    set_place(part, Place::Memory);
  }
}

// The block that holds these bytes, or 0. It moves nothing.
int64_t Core::block_at(char* data, size_t bytes) {
  Lock lock(mutex_);
  const Block* block = find(data, bytes);
  return block ? block->id : 0;
}

// Gives a dropped block the frames of a new one of the same size, which is left with none. The
// block is then read-only. After a failure both are partly filled, and a second call finishes.
void Core::restore(int64_t id, char* from) {
  Lock lock(mutex_);
  Block *block = find(id), *donor = find(from, 1);
  if (!block || block->protection != Protection::NoAccess) return;
  if (!donor || donor->tenants || donor->range.bytes != block->range.bytes) {
    throw OutOfMemory{EINVAL, 0};
  }

  for (size_t i = 0; i < block->parts.size(); ++i) {
    VTensor &part = block->parts[i], &gift = donor->parts[i];
    if (part.place != Place::Nowhere) continue;
    gift.pinned = true;
    if (gift.place != Place::Memory || gift.move != Move::None) fetch_now(lock, {&gift});
    const bool given =
        pages::forbid_writes(gift.range) && pages::hand_over(gift.range, part.range.begin);
    if (!given) throw OutOfMemory{ENOMEM, 0};
    swap_.give_slot(gift.slot);
    std::swap(part.maps_swap, gift.maps_swap);
    std::swap(part.mapped_slot, gift.mapped_slot);
    part.reusable = gift.reusable;
    gift.clean = false;
    set_place(gift, Place::Nowhere);
    set_place(part, Place::Memory);
  }
  donor->protection = Protection::NoAccess;
  block->protection = Protection::ReadOnly;
  ++protection_changes_;
}

bool Core::is_protected(char* address) {
  Lock lock(mutex_);
  const Block* block = find(address, 1);
  return block && block->protection != Protection::None;
}

// Waits for the fault server. False if the bytes at this address are still missing then.
bool Core::request_access(char* address) {
  Lock lock(mutex_);
  const Block* before = find(address, 1);
  const int64_t id = before ? before->id : 0;
  request_access(lock, address, 1);
  const Block* block = find(id);
  return !block || block->protection != Protection::NoAccess;
}

void Core::request_access(Lock& lock, char* data, size_t bytes) {
  const Block* block = find(data, bytes);
  if (!block || block->protection == Protection::None) return;
  const int64_t id = block->id;
  await_fault_server(lock, id);
  if (Block* left = fault_server_stopped_ ? find(id) : nullptr) unprotect(*left);
}

void Core::await_fault_server(Lock& lock, int64_t id) {
  pending_faults_.insert(id);
  const auto waiter = faulting_threads_.insert(pthread_self());
  fault_pending_.notify_all();
  progress_.wait(lock, [&] { return fault_server_stopped_ || !pending_faults_.count(id); });
  faulting_threads_.erase(waiter);
}

void Core::request_drops(bool on) {
  Lock lock(mutex_);
  drops_.thread = on ? pthread_self() : pthread_t{};
  drops_.futile = false;
}

// Asks the fault server to drop activations. False if there is no use in asking.
bool Core::await_drops(Lock& lock, int64_t wanted_bytes) {
  if (!pthread_equal(drops_.thread, pthread_self()) || drops_.futile || fault_server_stopped_ ||
      leaving_bytes_ >= wanted_bytes || python::holds_gil()) {
    return false;
  }
  const int64_t before = drops_.count;
  await_fault_server(lock, -wanted_bytes);
  drops_.futile = drops_.count == before;
  return true;  // the lock was released, so the caller must look again in any case
}

// The fault server's side: it has answered one request, and waits for the next. That is a block,
// minus the bytes to drop, `kCoolingRequest`, or 0 to end.
int64_t Core::next_pending_fault(int64_t answered) {
  Lock lock(mutex_);
  pending_faults_.erase(answered);
  progress_.notify_all();
  fault_pending_.wait(lock, [this] { return fault_server_stopped_ || !pending_faults_.empty(); });
  return fault_server_stopped_ ? 0 : *pending_faults_.begin();
}

bool Core::is_faulting(pthread_t thread) {
  Lock lock(mutex_);
  return thread ? faulting_threads_.count(thread) : !faulting_threads_.empty();
}

void Core::stop_fault_server() {
  Lock lock(mutex_);
  fault_server_stopped_ = true;
  pending_faults_.clear();
  fault_pending_.notify_all();
  progress_.notify_all();
}

}  // namespace snugfit
