// Copying tensors out for a snapshot, and keeping them as they are until that is done.
//
// A held part is write-protected, wherever it is. A writer faults, and waits for the release. The
// saver is Python, though, and that writer may have the GIL. So once the saver has stalled, the
// writer leaves it a copy of the part and goes on.
#include <algorithm>
#include <chrono>
#include <cstring>

#include "core.h"
#include "faults.h"

namespace snugfit {
namespace {

constexpr double kWriterPatienceSeconds = 2;

// No copy can stand in when a block is freed or the core stops, so giving up fails the save.
constexpr double kOwnerPatienceSeconds = 60;

constexpr auto kNap = std::chrono::milliseconds(20);

}  // namespace

// Returns the part of `range` that is held under this ticket, which may be none of it.
Range Core::hold(int64_t ticket, Range range) {
  Lock lock(mutex_);
  Block* block = find(range.begin, range.bytes);
  // Where others have the address, a system call might write, and would fail instead of waiting.
  if (!running_ || !block || block->exports || block->exposed) return {};
  if (block->protection == Protection::NoAccess) return {};
  std::vector<VTensor*> parts;
  for (VTensor& part : block->parts) {
    if (part.range.end() <= range.begin || part.range.begin >= range.end()) continue;
    if (part.guard != Guard::Closed) return {};  // its copy is of an earlier moment
    parts.push_back(&part);
  }
  claim_faults();
  ++protection_changes_;
  bool closed = true;
  for (VTensor* part : parts) {
    ++part->holds;
    closed &= pages::forbid_writes(part->range);
  }
  holds_[ticket] = std::move(parts);
  copied_out_at_ = now_seconds();
  if (!closed) {
    release(lock, ticket);
    return {};
  }
  char* begin = std::max(range.begin, block->range.begin);
  return {begin, static_cast<size_t>(std::min(range.end(), block->range.end()) - begin)};
}

// An unknown ticket is ignored.
void Core::release(int64_t ticket) {
  Lock lock(mutex_);
  release(lock, ticket);
}

void Core::release(Lock& lock, int64_t ticket) {
  const auto found = holds_.extract(ticket);
  if (!found) return;
  for (VTensor* part : found.mapped()) {
    if (--part->holds == 0 && part->guard != Guard::Copying) drop_copy(lock, *part);
    if (part->move != Move::Running) reopen(*part);
  }
  progress_.notify_all();
}

// Copies without making anything resident for longer than that takes. With a ticket it gives the
// bytes as they were when the hold began, or returns false if those are lost.
bool Core::copy_out(char* to, Range from, int64_t ticket) {
  Lock lock(mutex_);
  while (from.bytes) {
    if (ticket && !holds_.count(ticket)) return false;
    VTensor* part = ticket ? part_at(from.begin) : nullptr;
    Range piece = from;
    if (part) {
      piece.bytes = std::min(from.bytes, static_cast<size_t>(part->range.end() - from.begin));
      if (part->guard == Guard::Open && !part->copy) return false;
      if (part->guard == Guard::Open) piece.begin = part->copy + (from.begin - part->range.begin);
      ++part->readers;
    }
    lock.unlock();
    pages::read_ahead(piece);
    memcpy(to, piece.begin, piece.bytes);
    lock.lock();
    if (part && --part->readers == 0 && part->guard == Guard::Copying) progress_.notify_all();
    if (ticket) copied_out_at_ = now_seconds();
    if (running_) drop_pages_read(piece);
    to += piece.bytes;
    from = {from.begin + piece.bytes, from.bytes - piece.bytes};
  }
  return true;
}

// Returns when no hold keeps this part from being written.
void Core::await_guard(Lock& lock, VTensor& part) {
  const double started = now_seconds();
  while (part.guarded()) {
    if (part.guard == Guard::Closed && now_seconds() > copied_out_at_ + kWriterPatienceSeconds) {
      leave_copy(lock, part);
    } else {
      progress_.wait_for(lock, kNap);
    }
  }
  if (is_in_operator()) counters_.stall_seconds += now_seconds() - started;
}

// Returns when there is no hold on this block, or on any if it is null.
void Core::await_savers(Lock& lock, const Block* block) {
  const auto matters = [&](const auto& hold) { return !block || hold.second[0]->block == block; };
  for (;;) {
    const auto hold = std::find_if(holds_.begin(), holds_.end(), matters);
    if (hold == holds_.end()) return;
    if (now_seconds() > copied_out_at_ + kOwnerPatienceSeconds) {
      release(lock, hold->first);
    } else {
      progress_.wait_for(lock, kNap);
    }
  }
}

// Returns when no saver, and no writer on its behalf, will read this block again.
void Core::await_release(Lock& lock, Block& block) {
  const auto in_use = [](const VTensor& part) {
    return part.holds || part.readers || part.guard != Guard::Closed;
  };
  while (std::any_of(block.parts.begin(), block.parts.end(), in_use)) {
    progress_.wait_for(lock, kNap);
    await_savers(lock, &block);
  }
}

// The copy is a block like any other, so it counts against the budget and can be swapped.
void Core::leave_copy(Lock& lock, VTensor& part) {
  part.guard = Guard::Copying;
  try {
    const Range copy{salloc(lock, part.range.bytes, 0), part.range.bytes};
    lock.unlock();
    memcpy(copy.begin, part.range.begin, copy.bytes);
    lock.lock();
    add_block(copy.begin, copy, Origin::Pool);
    part.copy = copy.begin;
  } catch (const OutOfMemory&) {  // the save fails, and training goes on
  }
  progress_.wait(lock, [&] { return part.readers == 0; });
  part.guard = Guard::Open;
  if (part.holds == 0) drop_copy(lock, part);
  if (part.move != Move::Running) reopen(part);
  progress_.notify_all();
}

void Core::drop_copy(Lock& lock, VTensor& part) {
  if (char* copy = std::exchange(part.copy, nullptr)) remove_block(lock, *find(copy, 1), false);
  part.guard = Guard::Closed;
}

// A forked child has no saver.
void Core::forget_holds() {
  holds_.clear();
  for (auto& [end, block] : blocks_) {
    for (VTensor& part : block->parts) {
      const bool guarded = part.guarded();
      part.holds = part.readers = 0;
      part.guard = Guard::Closed;
      part.copy = nullptr;
      if (guarded) reopen(part);
    }
  }
}

}  // namespace snugfit
