// What recomputing needs of the core: blocks that cannot change unseen, and blocks with no bytes.
//
// The tape, in Python, puts up every fence and takes it down. A traced operator is told of a fence
// before it runs. Any other access faults, and waits for the tape's keeper thread to clear the way.
#include <algorithm>

#include "core.h"

namespace snugfit {

// False for a slab, or if code outside torch has the address and may write there by a system call.
bool Core::seal(int64_t id) {
  Lock lock(mutex_);
  Block* block = find(id);
  if (!running_ || !block || block->loans || block->tenants) return false;
  if (block->fence != Fence::None) return true;
  claim_faults();
  ++protections_;
  block->fence = Fence::Sealed;
  const auto is_clean = [](const VTensor& part) { return part.clean; };
  if (std::all_of(block->parts.begin(), block->parts.end(), is_clean)) return true;
  if (pages::forbid_writes(block->range)) return true;
  unseal(*block);
  return false;
}

void Core::unseal(int64_t id) {
  Lock lock(mutex_);
  if (id == 0) unseal_all();
  if (Block* block = find(id)) unseal(*block);
}

void Core::unseal_all() {
  for (auto& [end, block] : blocks_) unseal(*block);
}

void Core::unseal(Block& block) {
  if (block.fence != Fence::Sealed) return;
  block.fence = Fence::None;
  ++protections_;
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

// Throws a sealed block's bytes away. False if it is in use, or has been lent.
bool Core::drop(int64_t id) {
  Lock lock(mutex_);
  const auto is_held = [](const VTensor& part) { return part.holds || part.pinned; };
  const auto is_moving = [](const VTensor& part) { return part.move != Move::None; };
  Block* block;
  for (;; progress_.wait(lock)) {
    block = find(id);
    if (!running_ || !block || block->origin != Origin::Pool || block->fence != Fence::Sealed ||
        block->loans || std::any_of(block->parts.begin(), block->parts.end(), is_held)) {
      return false;
    }
    for (VTensor& part : block->parts) cancel(part);
    if (std::none_of(block->parts.begin(), block->parts.end(), is_moving)) break;
  }

  claim_faults();
  ++protections_;
  block->fence = Fence::Dropped;
  const auto has_frame = [](const VTensor& part) {
    return part.place == Place::Memory && part.reusable;
  };
  const bool whole = std::all_of(block->parts.begin(), block->parts.end(), has_frame);
  if (char* frames = whole ? pages::detach_frames(block->range) : nullptr) {
    recycle({frames, block->range.bytes});
  } else {
    pages::map_nothing(block->range);
  }
  for (VTensor& part : block->parts) {
    if (part.slot != kNoSlot) swap_.give_slot(std::exchange(part.slot, kNoSlot), part.range.bytes);
    part.clean = part.retired = false;
    set_place(part, Place::Nowhere);
  }
  counters_.evicted_bytes += static_cast<int64_t>(block->range.bytes);
  if (!reads_.empty()) work_.notify_one();
  return true;
}

// Gives a dropped block the frames of a new one of the same size, which is left with none. The
// block is then sealed. After a refusal both are partly filled, and a second call finishes.
void Core::refill(int64_t id, char* from) {
  Lock lock(mutex_);
  Block *block = find(id), *donor = find(from, 1);
  if (!block || block->fence != Fence::Dropped) return;
  if (!donor || donor->tenants || donor->range.bytes != block->range.bytes) {
    throw Refusal{EINVAL, 0};
  }

  for (size_t i = 0; i < block->parts.size(); ++i) {
    VTensor &part = block->parts[i], &gift = donor->parts[i];
    if (part.place != Place::Nowhere) continue;
    gift.pinned = true;
    if (gift.place != Place::Memory || gift.move != Move::None) fetch_now(lock, {&gift});
    const bool given =
        pages::forbid_writes(gift.range) && pages::hand_over(gift.range, part.range.begin);
    if (!given) throw Refusal{ENOMEM, 0};
    if (gift.slot != kNoSlot) swap_.give_slot(std::exchange(gift.slot, kNoSlot), gift.range.bytes);
    part.reusable = gift.reusable;
    gift.clean = false;
    set_place(gift, Place::Nowhere);
    set_place(part, Place::Memory);
  }
  donor->fence = Fence::Dropped;
  block->fence = Fence::Sealed;
  ++protections_;
}

bool Core::is_fenced(char* address) {
  Lock lock(mutex_);
  const Block* block = find(address, 1);
  return block && block->fence != Fence::None;
}

// Waits for the keeper. False if the bytes at this address are still missing then.
bool Core::summon(char* address) {
  Lock lock(mutex_);
  const Block* before = find(address, 1);
  const int64_t id = before ? before->id : 0;
  summon(lock, address, 1);
  const Block* block = find(id);
  return !block || block->fence != Fence::Dropped;
}

void Core::summon(Lock& lock, char* data, size_t bytes) {
  const Block* block = find(data, bytes);
  if (!block || block->fence == Fence::None) return;
  const int64_t id = block->id;
  summonses_.insert(id);
  const auto summoner = summoners_.insert(pthread_self());
  summoned_.notify_all();
  progress_.wait(lock, [&] { return keeper_dismissed_ || !summonses_.count(id); });
  summoners_.erase(summoner);
  if (Block* left = keeper_dismissed_ ? find(id) : nullptr) unseal(*left);
}

// The keeper's side: it has dealt with one block, and waits for the next. 0 tells it to end.
int64_t Core::next_summons(int64_t answered) {
  Lock lock(mutex_);
  summonses_.erase(answered);
  progress_.notify_all();
  summoned_.wait(lock, [this] { return keeper_dismissed_ || !summonses_.empty(); });
  return keeper_dismissed_ ? 0 : *summonses_.begin();
}

bool Core::is_summoning(pthread_t thread) {
  Lock lock(mutex_);
  return thread ? summoners_.count(thread) : !summoners_.empty();
}

void Core::dismiss_keeper() {
  Lock lock(mutex_);
  keeper_dismissed_ = true;
  summonses_.clear();
  summoned_.notify_all();
  progress_.notify_all();
}

}  // namespace snugfit
