// Making room. This is the reactive policy, which holds the budget with or without a plan.
//
//   limit                  no allocation passes it
//   limit - slack - ceded  where allocations and prefetches stop, while anything can be evicted
//
// Room is computed from the kernel's count of resident memory, so it covers what the core never
// saw.
#include <algorithm>
#include <cerrno>
#include <chrono>
#include <set>

#ifdef __GLIBC__
#include <malloc.h>
#endif

#include "core.h"
#include "faults.h"

namespace snugfit {
namespace {

// Evicting a little more than is needed keeps the drive busy while the next operator runs.
constexpr int64_t kWriteAheadBytes = 8 * MiB;

// The watchdog looks again before memory that grows this fast could reach the limit.
constexpr double kFastestGrowthBytesPerSecond = 16e9;
constexpr double kShortestNapSeconds = 0.001, kLongestNapSeconds = 0.02;

}  // namespace

void Core::set_slack(int64_t bytes, int64_t poolable_bytes) {
  Lock lock(mutex_);
  slack_bytes_ = bytes;
  poolable_bytes_ = poolable_bytes;
  work_.notify_one();
}

void Core::avoid_writes(bool on) {
  Lock lock(mutex_);
  avoids_writes_ = on;
}

void Core::set_limit(int64_t bytes) {
  Lock lock(mutex_);
  settings_.limit_bytes = bytes;
}

void Core::cede(int64_t bytes) {
  Lock lock(mutex_);
  ceded_bytes_ = bytes;
  work_.notify_one();
}

void Core::demote(Range range) {
  Lock lock(mutex_);
  Block* block = find(range.begin, range.bytes);
  if (block && block->listed) recency_.splice(recency_.begin(), recency_, block->in_recency);
}

void Core::set_alarm(Alarm alarm) {
  Lock lock(mutex_);
  alarm_ = alarm;
}

void Core::make_room(size_t bytes) {
  Lock lock(mutex_);
  if (running_) make_room(lock, bytes);
}

// Makes as much of this room as it can with no write. True if that is all of it.
bool Core::make_room_cleanly(int64_t bytes) {
  Lock lock(mutex_);
  const auto excess = [&] { return gauge_.read().resident_bytes + bytes - settings_.limit_bytes; };
  pool_.shrink(pool_.bytes());
  if (excess() > 0) evict_oldest(excess(), Victims::Clean);
  pool_.shrink(pool_.bytes());
  return excess() <= 0;
}

// Returns when resident memory may grow by this much.
void Core::make_room(Lock& lock, size_t bytes) {
  const int64_t growth = static_cast<int64_t>(bytes);
  for (int64_t excess; (excess = excess_bytes() + growth) > 0;) {
    if (pool_.bytes()) {
      pool_.shrink(static_cast<size_t>(excess));
    } else if (!free_some(lock, excess)) {
      return require_room_below_limit(bytes, 0);
    }
  }
}

// A resident frame, or a shorter piece. `still_to_come` lets the drive start on the whole request.
char* Core::salloc(Lock& lock, size_t bytes, size_t still_to_come) {
  for (;;) {
    if (char* frame = try_salloc(bytes)) return frame;
    const int64_t excess = excess_bytes() + static_cast<int64_t>(bytes + still_to_come);
    if (!free_some(lock, std::max<int64_t>(excess, 1))) break;
  }
  require_room_below_limit(bytes, still_to_come);
  char* frame = pages::create(bytes);
  if (!frame) throw OutOfMemory{ENOMEM, 0};
  return frame;
}

// The same, from the pool or from free room alone. Null if something would have to be evicted.
char* Core::try_salloc(size_t bytes) {
  int64_t excess = excess_bytes();
  if (excess > 0 && pool_.bytes()) {
    pool_.shrink(static_cast<size_t>(excess));
    excess = excess_bytes();
  }
  if (excess > 0) return nullptr;
  if (char* frame = pool_.take_piece(bytes)) return frame;

  // The pool has only other sizes. It may hold no more than the tensors ever needed.
  const int64_t pooled = static_cast<int64_t>(pool_.bytes()), growth = static_cast<int64_t>(bytes);
  const int64_t hoarded =
      counters_.live_bytes + pooled - largest_live_bytes_ * 9 / 8 - 32 * int64_t{MiB};
  if (excess + growth > pooled) return nullptr;
  // Where spares must make way for a short piece, one is resized. New pages are slow to come by.
  const bool resizes = bytes < kFrameBytes && excess + growth > 0;
  const Range kept = resizes ? pool_.take_nearest(bytes) : Range{nullptr, 0};
  if (kept.bytes == bytes) return kept.begin;
  const int64_t missing = growth - static_cast<int64_t>(kept.bytes);
  pool_.shrink(static_cast<size_t>(std::max<int64_t>({excess + missing, hoarded, 0})));
  return kept.begin ? pages::grow(kept, bytes) : pages::create(bytes);
}

// Takes one step toward freeing this much, which may be to wait. False if there is none left.
bool Core::free_some(Lock& lock, int64_t wanted_bytes) {
  if (!running_) return false;
  if (drop_mapped_pages() || request_cooling(lock)) return true;
  if (avoids_writes_) {
    if (free_without_writing(lock, wanted_bytes)) return true;
    if (wanted_bytes <= slack_bytes_ / 4) return false;
  } else if (drops_.thread && evict_oldest(wanted_bytes, Victims::Clean)) {
    return true;
  }
  if (await_drops(lock, wanted_bytes)) return true;
  if (avoids_writes_ && wanted_bytes <= slack_bytes_ * 3 / 4) return false;
  if (evict_oldest(wanted_bytes, Victims::Unexported)) return true;

  const auto in_flight = [this] { return leaving_bytes_ > 0 || running_reads_ > 0; };
  const bool last_resort = !in_flight();
  if (last_resort && (trim_heap() || evict_oldest(wanted_bytes, Victims::Exported))) {
    if (leaving_bytes_ == 0) return true;
  }
  const int64_t over_limit_bytes = wanted_bytes - slack_bytes_ - ceded_bytes_;
  if (!in_flight() && over_limit_bytes > 0 && evict_oldest(over_limit_bytes, Victims::Inherited)) {
    return true;
  }
  if (!in_flight()) return false;
  // Exported memory must be writable again before this thread goes on to use it.
  await_room(lock, last_resort);
  return true;
}

bool Core::free_without_writing(Lock& lock, int64_t wanted_bytes) {
  if (evict_oldest(wanted_bytes, Victims::Clean)) return true;
  if (leaving_bytes_ == 0 && running_reads_ == 0) return trim_heap();
  await_room(lock, false);  // what is being read may be able to leave again
  return true;
}

void Core::await_room(Lock& lock, bool all_writes) {
  ++waiting_for_room_;
  do wait_for_drive(lock);
  while (all_writes && leaving_bytes_ > 0);
  if (--waiting_for_room_ == 0) {
    work_.notify_one();
    progress_.notify_all();
  }
}

// Starts evicting the longest unused parts. True if that has freed a frame already.
bool Core::evict_oldest(int64_t wanted_bytes, Victims victims) {
  if (leaving_bytes_ >= wanted_bytes) return false;
  const int64_t evicted_before = counters_.evicted_bytes;
  const auto satisfied = [&] {
    const int64_t freed = counters_.evicted_bytes - evicted_before;
    const int64_t ahead = std::min(kWriteAheadBytes, slack_bytes_ / 2);
    return freed >= wanted_bytes || freed + leaving_bytes_ >= wanted_bytes + ahead;
  };
  for (auto next = recency_.begin(); next != recency_.end() && !satisfied();) {
    Block& block = **next++;
    if (block.wires || (block.exports > 0) != (victims == Victims::Exported)) continue;
    // The newest block may be filling from a file, by a system call that cannot wait.
    const bool newest = block.id == newest_id_ || block.id == open_slab_;
    if (victims == Victims::Settled && newest && block.origin == Origin::Pool) continue;
    bool resident = false;
    for (VTensor& part : block.parts) {
      const bool eligible = !part.pinned && (part.clean || victims != Victims::Clean);
      if (part.place == Place::Memory && eligible && !satisfied()) {
        if (victims == Victims::Inherited) part.inherited = false;
        if (!is_kept_by_fork(part)) evict(part);
      }
      resident |= part.place == Place::Memory;
    }
    if (!resident) {
      recency_.erase(block.in_recency);
      block.listed = false;
    }
  }
  return counters_.evicted_bytes > evicted_before;
}

// To evict such a part would free nothing for the job, and to read it back would double it.
bool Core::is_kept_by_fork(VTensor& part) {
  if (!part.inherited) return false;
  const auto [own_bytes, shared_bytes] = gauge_.anonymous_bytes(part.range);
  return part.inherited = shared_bytes > own_bytes;
}

// Returns the heap's free memory to the kernel. It is slow, so not more often than needed.
bool Core::trim_heap() {
#ifdef __GLIBC__
  const int64_t before = fixed_bytes(gauge_.read());
  if (before < fixed_after_trim_ + int64_t{MiB} && now_seconds() < heap_trimmed_at_ + 1)
    return false;
  malloc_trim(0);
  heap_trimmed_at_ = now_seconds();
  fixed_after_trim_ = fixed_bytes(gauge_.read());
  return fixed_after_trim_ < before;
#else
  return false;
#endif
}

void Core::wait_for_drive(Lock& lock) {
  const double started = now_seconds();
  progress_.wait(lock);
  counters_.stall_seconds += now_seconds() - started;
}

// Fails at once, before any eviction, if the request cannot fit beside what must stay.
void Core::require_fit(Lock& lock, size_t bytes) {
  const auto needed = [&] {
    int64_t total = fixed_bytes(gauge_.read()) + static_cast<int64_t>(bytes);
    for (int64_t id : std::set<int64_t>(operator_.pinned.begin(), operator_.pinned.end())) {
      const Block* block = find(id);
      if (!block) continue;
      for (const VTensor& part : block->parts) {
        if (part.pinned && part.place == Place::Memory)
          total += static_cast<int64_t>(part.range.bytes);
      }
    }
    return total;
  };
  if (needed() <= settings_.limit_bytes) return;
  if (request_cooling(lock) && !running_) return;
  minimize_fixed_bytes(lock);
  if (const int64_t total = needed(); total > settings_.limit_bytes) throw OutOfMemory{0, total};
}

// Frees what can go of the memory that is not tensors, and so learns how much of it cannot.
void Core::minimize_fixed_bytes(Lock&) {
  drop_swap_pages();
  drop_private_file_pages();
  pages::reclaim_data_files();
  mapped_floor_ = gauge_.read().mapped_bytes;
  trim_heap();
}

void Core::minimize_fixed_bytes() {
  Lock lock(mutex_);
  if (running_) minimize_fixed_bytes(lock);
}

// With nothing left to evict, the slack may be used. Past that there is no way.
void Core::require_room_below_limit(size_t bytes, size_t still_to_come) {
  pool_.shrink(pool_.bytes());
  const int64_t total = gauge_.read().resident_bytes + static_cast<int64_t>(bytes);
  if (!running_) return;
  if (drive_error_ && (!error_reported_ || total > settings_.limit_bytes)) report_drive_error();
  if (total > settings_.limit_bytes)
    throw OutOfMemory{0, total + static_cast<int64_t>(still_to_come)};
}

void Core::report_drive_error() {
  throw OutOfMemory{drive_error_, 0, std::exchange(error_reported_, true)};
}

// How far resident memory is past the point where allocations stop. Negative if there is room.
int64_t Core::excess_bytes() {
  const MemoryGauge::Reading reading = gauge_.read();
  int64_t headroom = operator_.headroom_bytes;
  if (headroom) {  // less what the operator has taken of it
    headroom -= std::clamp<int64_t>(fixed_bytes(reading) - operator_.fixed_at_start, 0, headroom);
  }
  return reading.resident_bytes + headroom - target_bytes();
}

int64_t Core::target_bytes() const {
  const int64_t pooled = std::min(static_cast<int64_t>(pool_.bytes()), poolable_bytes_);
  return settings_.limit_bytes - slack_bytes_ - ceded_bytes_ + pooled;
}

// Resident memory that the core cannot move.
int64_t Core::fixed_bytes(MemoryGauge::Reading reading) {
  mapped_floor_ = std::min(mapped_floor_, reading.mapped_bytes);
  return heap_bytes(reading) + mapped_floor_;
}

// The watchdog. It answers growth that never passes the allocator, and never waits for the drive.
void Core::watch() {
  Lock lock(mutex_);
  for (int64_t mapped_bytes = 0; running_;) {
    const MemoryGauge::Reading reading = gauge_.read();
    operator_.peak_fixed_bytes = std::max(operator_.peak_fixed_bytes, fixed_bytes(reading));
    const int64_t target = settings_.limit_bytes - slack_bytes_ - ceded_bytes_;
    const int64_t in_use = reading.resident_bytes - static_cast<int64_t>(pool_.bytes());
    const int64_t nearly = target - target / 16;
    if (alarm_ && in_use > nearly) alarm_();
    if (in_use - reading.mapped_bytes + mapped_floor_ > nearly) request_cooling(lock);
    if (counters_.evicted_bytes) claim_faults();

    // Mapped pages can arrive as fast as the drive reads, so they are watched more closely.
    const bool mapping = std::exchange(mapped_bytes, reading.mapped_bytes) != reading.mapped_bytes;
    const double shortest = mapping ? kShortestNapSeconds / 5 : kShortestNapSeconds;
    double nap = shortest;
    const int64_t pooled = target_bytes() - target;
    if (reading.resident_bytes > target + pooled + (slack_bytes_ - pooled) / 4) {
      drop_mapped_pages();
      pool_.shrink(
          static_cast<size_t>(std::max<int64_t>(gauge_.read().resident_bytes - target, 0)));
      const int64_t excess = gauge_.read().resident_bytes - target;
      const bool spare = (avoids_writes_ || drops_.thread) && excess <= slack_bytes_ * 7 / 8;
      if (excess > 0 && evict_oldest(excess, spare ? Victims::Clean : Victims::Settled)) {
        pool_.shrink(pool_.bytes());
      }
    } else {
      nap = std::clamp(static_cast<double>(target + pooled - reading.resident_bytes) /
                           kFastestGrowthBytesPerSecond,
                       shortest, kLongestNapSeconds);
    }
    if (!reads_.empty() && running_reads_ == 0) work_.notify_one();  // room may have appeared
    stopping_.wait_for(lock, std::chrono::duration<double>(nap));
  }
}

}  // namespace snugfit
