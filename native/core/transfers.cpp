// Moving vTensors between memory and the drive, while any thread may read or write them.
//
// Out: forbid writes, write the slot, then map the slot over the range.
// In:  forbid writes, read into a spare frame, then move the frame over the range.
// Readers see the right bytes throughout. A writer faults, and waits for the move to end.
#include <fcntl.h>
#include <time.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <random>

#include "core.h"
#include "faults.h"

namespace snugfit {
namespace {

void sleep_seconds(double seconds) {
  if (seconds <= 0) return;
  const time_t whole = static_cast<time_t>(seconds);
  const timespec time{whole, static_cast<long>((seconds - static_cast<double>(whole)) * 1e9)};
  nanosleep(&time, nullptr);
}

void sleep_at_random(int64_t max_microseconds) {
  if (max_microseconds == 0) return;
  thread_local std::minstd_rand random(std::random_device{}());
  sleep_seconds(static_cast<double>(random() % static_cast<uint64_t>(max_microseconds)) * 1e-6);
}

// Whether the middle of a part lies between two fractions of its block.
bool lies_between(const VTensor& part, double from, double to) {
  const Range whole = part.block->range;
  const size_t middle = static_cast<size_t>(part.range.begin - whole.begin) + part.range.bytes / 2;
  const double fraction = static_cast<double>(middle) / static_cast<double>(whole.bytes);
  return from <= fraction && fraction < to;
}

}  // namespace

void Core::split(int64_t id, double from, double to) {
  Lock lock(mutex_);
  Block* block = find(id);
  if (!running_ || !block || block->exports) return;
  // A first step cannot tell its batch from a frozen weight, so its program may expect no write.
  if (avoids_writes_ && is_changing(*block)) return;
  for (VTensor& part : block->parts) {
    if (!lies_between(part, from, to) || part.pinned) continue;
    // What a fork keeps is still written, so that the next fork need not keep it.
    if (part.clean && is_kept_by_fork(part)) continue;
    part.place == Place::Memory ? evict(part) : cancel(part);
  }
}

void Core::merge(int64_t id, double from, double to) {
  Lock lock(mutex_);
  Block* block = find(id);
  if (!running_ || !block || block->exports) return;
  touch(*block);
  for (VTensor& part : block->parts) {
    if (!lies_between(part, from, to)) continue;
    // A write that is still queued stays so: someone counts on the room until this read begins.
    const bool on_drive = part.place == Place::Swap || part.place == Place::File;
    if (on_drive && part.move == Move::None) enqueue(part, false);
    if (part.place == Place::Memory && part.move != Move::None) part.wanted_back = true;
  }
}

// Whether the access that faulted at this address is worth another try.
bool Core::resolve_fault(char* address) {
  [[gnu::tls_model("initial-exec")]] static thread_local struct {
    char* address;
    uint64_t protections;
  } last;

  Lock lock(mutex_);
  while (VTensor* part = part_at(address)) {
    if (part->block->protection != Protection::None) {
      break;  // it has just been put up, and the next fault will deal with it
    } else if (part->guarded()) {
      await_guard(lock, *part);
    } else if (part->move == Move::Running) {
      progress_.wait(lock);
    } else {
      mark_dirty(*part);
      break;
    }
  }
  // The cause may have passed before the lock was free. Only a repeat with no change is real.
  const bool repeated = last.address == address && last.protections == protection_changes_;
  last = {address, protection_changes_};
  return !repeated;
}

// Copies from a live block that nothing writes meanwhile. Of a part on the drive it reads only the
// pages that are asked for, and makes nothing resident.
void Core::read_through(char* to, Range from) {
  const size_t page = pages::page_bytes();
  Lock lock(mutex_);
  while (from.bytes) {
    VTensor* part = part_at(from.begin);
    size_t bytes = std::min(from.bytes, page - reinterpret_cast<uintptr_t>(from.begin) % page);
    if (part) bytes = std::min(from.bytes, static_cast<size_t>(part->range.end() - from.begin));
    bool copied = false;
    if (part && part->place == Place::Swap) {
      const size_t offset = static_cast<size_t>(from.begin - part->range.begin);
      const size_t lead = offset % page, length = round_up(lead + bytes, page);
      const Range frame{salloc(lock, kFrameBytes, 0), kFrameBytes};
      const int64_t slot = part->slot + static_cast<int64_t>(offset - lead);
      const double started = now_seconds();
      held_bytes_ += static_cast<int64_t>(frame.bytes);
      if (part->place == Place::Swap) {  // still, though the lock was released
        copied = 0 == run_unlocked(lock, *part, [&] {
                   const int error = swap_.read({frame.begin, length}, slot);
                   if (!error) memcpy(to, frame.begin + lead, bytes);
                   return error;
                 });
        counters_.read_bytes += static_cast<int64_t>(length);
        progress_.notify_all();
      }
      held_bytes_ -= static_cast<int64_t>(frame.bytes);
      pool_.give(frame);
      counters_.stall_seconds += now_seconds() - started;
    }
    if (!copied) {
      lock.unlock();
      memcpy(to, from.begin, bytes);
      lock.lock();
      if (running_) drop_pages_read({from.begin, bytes});
    }
    to += bytes;
    from = {from.begin + bytes, from.bytes - bytes};
  }
}

// Frees a resident part's frame: at once if its slot is up to date, or else after a write.
void Core::evict(VTensor& part) {
  part.wanted_back = false;
  if (part.move != Move::None) return;
  ++evictions_;
  if (part.clean) {
    if (const int error = release_frame(part)) drive_error_ = error;
    if (!reads_.empty()) work_.notify_one();
  } else if (settings_.forgetful && !part.block->exports) {
    if (const int error = forget(part)) drive_error_ = error;
  } else if (!drive_error_) {
    enqueue(part, false);
  }
}

// Returns when these pinned parts are resident and at rest.
void Core::fetch_now(Lock& lock, const std::vector<VTensor*>& parts) {
  size_t missing_bytes = 0;
  for (VTensor* part : parts) {
    if (part->move == Move::Running) continue;
    cancel(*part);
    if (part->place != Place::Memory) missing_bytes += part->range.bytes;
  }
  if (missing_bytes > pool_.bytes()) require_fit(lock, missing_bytes);

  const auto needs_frame = [](VTensor* part) {
    return part->place != Place::Memory && part->move == Move::None;
  };
  const auto is_moving = [](VTensor* part) { return part->move != Move::None; };
  const auto finish_moves = [&] {
    while (std::any_of(parts.begin(), parts.end(), is_moving)) wait_for_drive(lock);
  };
  try {
    for (VTensor* part : parts) {
      if (!needs_frame(part)) continue;
      missing_bytes -= std::min(missing_bytes, part->range.bytes);
      char* frame = salloc(lock, part->range.bytes, missing_bytes);
      cancel(*part);
      if (!running_ || !needs_frame(part)) {  // the lock was released, and things have moved on
        pages::destroy({frame, part->range.bytes});
        continue;
      }
      part->incoming = frame;
      held_bytes_ += static_cast<int64_t>(part->range.bytes);
      enqueue(*part, true);
    }
  } catch (const OutOfMemory&) {
    finish_moves();
    throw;
  }
  finish_moves();
  if (drive_error_ && std::any_of(parts.begin(), parts.end(), needs_frame)) report_drive_error();
}

void Core::enqueue(VTensor& part, bool urgent) {
  auto& queue = part.place == Place::Memory ? writes_ : reads_;
  auto position = queue.end();
  if (urgent) {  // behind the other urgent reads, which have their frames too
    position =
        std::find_if(queue.begin(), queue.end(), [](VTensor* other) { return !other->incoming; });
  }
  part.queued = queue.insert(position, &part);
  part.move = Move::Queued;
  if (part.place == Place::Memory) leaving_bytes_ += static_cast<int64_t>(part.range.bytes);
  work_.notify_one();
}

void Core::cancel(VTensor& part) {
  if (part.move != Move::Queued) return;
  const int64_t bytes = static_cast<int64_t>(part.range.bytes);
  (part.place == Place::Memory ? writes_ : reads_).erase(part.queued);
  if (part.place == Place::Memory) leaving_bytes_ -= bytes;
  if (part.incoming) {
    pages::destroy({part.incoming, part.range.bytes});
    held_bytes_ -= bytes;
    part.incoming = nullptr;
  }
  part.move = Move::None;
  part.wanted_back = false;
  progress_.notify_all();
}

// Returns when no part of an exported block is moving or guarded.
void Core::settle(Lock& lock, Block& block) {
  const auto is_moving = [](const VTensor& part) { return part.move != Move::None; };
  for (;;) {
    for (VTensor& part : block.parts) {
      if (part.guarded()) await_guard(lock, part);
    }
    for (VTensor& part : block.parts) cancel(part);
    if (std::none_of(block.parts.begin(), block.parts.end(), is_moving)) return;
    progress_.wait(lock);
  }
}

void Core::mark_dirty(VTensor& part) {
  if (!part.clean) return;
  part.clean = part.in_source = false;
  reopen(part);
}

// Allows writes again, unless there is another reason to forbid them.
void Core::reopen(VTensor& part) {
  if (!part.clean && !part.closed()) pages::allow_writes(part.range);
  ++protection_changes_;
}

void Core::set_place(VTensor& part, Place place) {
  const int change = (place == Place::Memory) - (part.place == Place::Memory);
  held_bytes_ += change * static_cast<int64_t>(part.range.bytes);
  part.place = place;
  if (place == Place::Memory) touch(*part.block);
}

// Replaces a clean part's frame by a mapping of its slot, or of its source.
int Core::release_frame(VTensor& part) {
  const bool in_source = part.in_source, is_private = in_source || swap_.is_shared(part.slot);
  const int error = replace_frame(part, is_private ? Place::File : Place::Swap, [&] {
    if (in_source) return map_source(part);
    return pages::map_file(part.range, swap_.fd(), part.slot, !is_private, !part.closed());
  });
  if (error) return error;
  if (is_private && !in_source) note_private_mapping(part);
  counters_.evicted_bytes += static_cast<int64_t>(part.range.bytes);
  return 0;
}

// The pages of a private mapping that it has not written go on showing the slot, so that stays.
void Core::note_private_mapping(VTensor& part) {
  part.maps_swap = true;
  part.mapped_slot = swap_.share_slot(part.slot);
}

void Core::note_new_mapping(VTensor& part) {
  part.maps_swap = false;
  swap_.give_slot(part.mapped_slot);
}

void Core::recycle(Range frames) {
  if (settings_.jitter_microseconds) memset(frames.begin, 0xFF, frames.bytes);
  pool_.give(frames);
}

void Core::serve_transfers() {
  Lock lock(mutex_);
  while (running_) {
    if (std::exchange(swap_is_cached_, false)) {
      uncache_swap(lock);
      continue;
    }
    VTensor* part = next_transfer();
    if (!part) {
      work_.wait(lock);
      continue;
    }
    const bool writing = part->place == Place::Memory;
    (writing ? writes_ : reads_).erase(part->queued);
    part->move = Move::Running;
    if (!writes_.empty() || !reads_.empty()) work_.notify_one();
    claim_faults();
    const int error = writing ? write_out(lock, *part) : read_in(lock, *part);
    part->move = Move::None;
    ++protection_changes_;
    if (error) {
      reopen(*part);
      drive_error_ = error;
      while (!writes_.empty()) cancel(*writes_.front());
    }
    if (std::exchange(part->wanted_back, false) && running_ && part->place == Place::Swap &&
        !part->block->exports) {
      enqueue(*part, false);
    }
    progress_.notify_all();
  }
}

void Core::uncache_swap(Lock& lock) {
  const int fd = fcntl(swap_.fd(), F_DUPFD_CLOEXEC, 0);  // `stop` may close the core's own
  if (fd < 0) return;
  lock.unlock();
  SwapFile::uncache(fd);
  close(fd);
  lock.lock();
}

// A read that an operator waits for, then a write that one waits for, then reads that have room.
VTensor* Core::next_transfer() {
  if (!reads_.empty()) {
    VTensor* part = reads_.front();
    if (!part->incoming && !waiting_for_room_ && (part->incoming = try_salloc(part->range.bytes))) {
      held_bytes_ += static_cast<int64_t>(part->range.bytes);
    }
    if (part->incoming) return part;
  }
  return writes_.empty() ? nullptr : writes_.front();
}

int Core::write_out(Lock& lock, VTensor& part) {
  int error = pages::forbid_writes(part.range) ? 0 : errno;
  if (!error) {
    if (part.slot != kNoSlot && swap_.is_shared(part.slot)) swap_.give_slot(part.slot);
    if (part.slot == kNoSlot) part.slot = swap_.take_slot(part.range.bytes);
    const auto write = is_kept_by_fork(part) ? &SwapFile::write_copy : &SwapFile::write;
    error = run_unlocked(lock, part, [&] { return (swap_.*write)(part.range, part.slot); });
  }
  leaving_bytes_ -= static_cast<int64_t>(part.range.bytes);
  if (error) return error;
  counters_.written_bytes += static_cast<int64_t>(part.range.bytes);
  part.clean = true;
  part.in_source = false;
  if (!part.pinned && !is_kept_by_fork(part)) return release_frame(part);
  if (part.block->exports) mark_dirty(part);
  return 0;
}

int Core::read_in(Lock& lock, VTensor& part) {
  const Range frame{std::exchange(part.incoming, nullptr), part.range.bytes};
  int error = pages::forbid_writes(part.range) ? 0 : errno;
  const bool from_swap = part.place == Place::Swap ||
                         (part.mapped_slot != kNoSlot && !gauge_.has_written_pages(part.range));
  const bool from_source = part.in_source = !error && can_reread(part);
  if (!error) {
    error = run_unlocked(lock, part, [&] {
      if (from_swap) return swap_.read(frame, part.slot);
      if (from_source && part.block->source->read(frame, source_offset(part))) return 0;
      if (part.place == Place::Sparse) return copy_sparse(part, frame), 0;
      memcpy(frame.begin, part.range.begin, frame.bytes);
      if (part.maps_swap) pages::reclaim(part.range);
      return 0;
    });
  }
  held_bytes_ -= static_cast<int64_t>(frame.bytes);
  const bool clean = (from_swap || from_source) && !part.block->exports && !part.block->exposed;
  const bool closed = clean || part.closed();
  if (!error &&
      ((closed && !pages::forbid_writes(frame)) || !pages::move(frame, part.range.begin))) {
    error = errno;
  }
  if (error) {
    pages::destroy(frame);
    return error;
  }
  if (from_swap) counters_.read_bytes += static_cast<int64_t>(frame.bytes);
  if (from_source) counters_.reread_bytes += static_cast<int64_t>(frame.bytes);
  part.clean = clean;
  part.in_source &= clean;
  part.unbacked = false;
  part.reusable = true;
  note_new_mapping(part);
  set_place(part, Place::Memory);
  return 0;
}

// While a part is Running no other thread changes it, frees its block or closes the swap file.
template <typename Transfer>
int Core::run_unlocked(Lock& lock, const VTensor& part, Transfer transfer) {
  int& running = part.place == Place::Memory ? running_writes_ : running_reads_;
  const int64_t jitter = settings_.jitter_microseconds;
  double finish_at = 0;
  const bool timed = part.place == Place::Memory || part.place == Place::Swap || part.in_source ||
                     part.mapped_slot != kNoSlot;
  if (settings_.drive_bytes_per_second && timed) {
    finish_at = drive_free_at_ = std::max(drive_free_at_, now_seconds()) +
                                 static_cast<double>(part.range.bytes) /
                                     static_cast<double>(settings_.drive_bytes_per_second);
  }
  account_drive_time();
  ++running;
  if (!timed) ++running_copies_;
  lock.unlock();
  sleep_at_random(jitter);
  const int error = transfer();
  sleep_at_random(jitter);
  sleep_seconds(finish_at - now_seconds());
  lock.lock();
  account_drive_time();
  --running;
  if (!timed) --running_copies_;
  return error;
}

// Shares the time since the last call among the transfers that used the drive in it.
void Core::account_drive_time() {
  const double now = now_seconds();
  // No frame takes a second. The process was stopped, and the drive is not to blame.
  const double elapsed = std::min(now - std::exchange(accounted_at_, now), 1.0);
  const int reads = running_reads_ - running_copies_, transfers = running_writes_ + reads;
  if (transfers == 0) return;
  counters_.write_seconds += elapsed * running_writes_ / transfers;
  counters_.read_seconds += elapsed * reads / transfers;
}

}  // namespace snugfit
