// The life of a block: allocated from the pool or adopted in place, exported, freed.
#include <algorithm>
#include <chrono>
#include <cstring>

#include "core.h"

namespace snugfit {
namespace {

// Resident memory is checked after this many bytes of small tensors.
constexpr size_t kHeapCheckBytes = MiB;

constexpr double kPatienceSeconds = 5;

// Whole frames, and a tail in one of eight sizes per power of two, so that tails can be reused.
size_t pooled_size(size_t bytes, size_t page) {
  const size_t tail = bytes % kFrameBytes;
  size_t step = page;
  while (step * 16 < tail) step *= 2;
  return bytes - tail + round_up(tail, step);
}

uintptr_t number(const void* address) { return reinterpret_cast<uintptr_t>(address); }

}  // namespace

void* Core::allocate(size_t bytes) {
  if (!running_) return nullptr;
  const bool small = bytes < smallest_bytes_;
  if (small && (unchecked_heap_bytes_ += bytes) < kHeapCheckBytes) return nullptr;

  Lock lock(mutex_);
  if (!running_) return nullptr;
  if (small) {
    unchecked_heap_bytes_ = 0;
    make_room(lock, bytes);
    return nullptr;
  }

  const size_t size = pooled_size(bytes, static_cast<size_t>(settings_.page_bytes));
  if (allocates_unbacked()) return add_unbacked_block(size);
  const bool crowded = parts_ + static_cast<int64_t>(pool_.ranges()) >= settings_.max_mappings;
  if (crowded && size <= kFrameBytes / 2 && !wiring_new_blocks_ && !allocates_zeroed()) {
    return allocate_in_slab(lock, size);
  }
  char* data = pool_.take_whole(size);
  if (!data) data = assemble_patiently(lock, size);
  Block& block = add_block(data, {data, size}, Origin::Pool);
  if (wiring_new_blocks_) {
    add_wire(block);
    wired_new_blocks_.push_back(block.id);
  }
  if (is_in_operator()) {
    for (VTensor& part : block.parts) part.pinned = true;
    operator_.pinned.push_back(block.id);
    operator_.allocated_bytes += static_cast<int64_t>(size);
    operator_.peak_allocated_bytes =
        std::max(operator_.peak_allocated_bytes, operator_.allocated_bytes);
  }
  lock.unlock();
  if (allocates_zeroed()) memset(data, 0, size);
  return data;
}

// Room that another thread has only for the moment is waited for. The wait is bounded, since that
// thread may in turn be waiting for this one, or for the GIL.
char* Core::assemble_patiently(Lock& lock, size_t bytes) {
  const double deadline = now_seconds() + kPatienceSeconds;
  const int outside = is_in_operator() ? 0 : 1;
  const auto finish = [&] {
    outside_allocations_ -= outside;
    progress_.notify_all();
  };
  outside_allocations_ += outside;
  for (;;) {
    try {
      char* data = assemble(lock, bytes);
      finish();
      return data;
    } catch (const OutOfMemory& failure) {
      const int64_t alone = fixed_bytes(gauge_.read()) + static_cast<int64_t>(bytes);
      const bool hopeless = failure.error || alone > settings_.limit_bytes;
      const bool contended = outside_allocations_ > outside || (outside && operator_.open);
      if (hopeless || !contended || now_seconds() > deadline) {
        finish();
        throw;
      }
    }
    progress_.wait_for(lock, std::chrono::milliseconds(10));
  }
}

bool Core::is_in_operator() const {
  return operator_.open && pthread_equal(operator_.thread, pthread_self());
}

// Makes one contiguous range out of frames from anywhere.
char* Core::assemble(Lock& lock, size_t bytes) {
  if (bytes > pool_.bytes()) require_fit(lock, bytes);
  if (bytes <= kFrameBytes) return salloc(lock, bytes, 0);

  const Range range{pages::reserve(bytes), bytes};
  if (!range.begin) throw OutOfMemory{ENOMEM, 0};
  size_t done = 0;
  try {
    while (done < bytes) {
      const size_t length = std::min(kFrameBytes, bytes - done);
      const Range frame{salloc(lock, length, bytes - done - length), length};
      if (!pages::move(frame, range.begin + done)) {
        pages::destroy(frame);
        throw OutOfMemory{ENOMEM, 0};
      }
      done += length;
      held_bytes_ += static_cast<int64_t>(length);
    }
  } catch (const OutOfMemory&) {
    held_bytes_ -= static_cast<int64_t>(done);
    pages::destroy(range);
    throw;
  }
  held_bytes_ -= static_cast<int64_t>(done);
  return range.begin;
}

bool Core::deallocate(void* data) {
  const bool may_be_pooled = number(data) % pages::page_bytes() == 0;
  if (!data || (!may_be_pooled && adoption_count(data) == 0)) return false;

  Lock lock(mutex_);
  const auto next = blocks_.upper_bound(static_cast<char*>(data));
  if (next == blocks_.end()) return false;
  Block& block = *next->second;
  const bool in_slab = block.tenants && block.range.begin <= data;
  if (!in_slab && block.data != data) return false;
  const bool pooled = block.origin == Origin::Pool;
  if (!in_slab || --block.tenants == 0) remove_block(lock, block, false);
  return pooled;
}

// Manages the whole pages inside memory that the core did not allocate. Returns 0 if it cannot.
int64_t Core::adopt(char* data, size_t bytes, Origin origin) {
  Lock lock(mutex_);
  if (!running_ || parts_ >= settings_.max_mappings) return 0;
  const size_t page = static_cast<size_t>(settings_.page_bytes);
  const uintptr_t first = round_up(number(data), page),
                  last = round_down(number(data) + bytes, page);
  if (last <= first) return 0;
  const Range interior{data + (first - number(data)), last - first};
  if (overlapping(interior.begin, interior.bytes)) return 0;

  ++adoption_count(data);
  Block& block = add_block(data, interior, origin);
  block.changed_in_step = 0;
  if (origin == Origin::Foreign) block.exports = 1;
  // Its pages may be in `mapped_floor_`, as if they could not go.
  if (origin == Origin::File) drop_unwritten_pages(block);
  return block.id;
}

void Core::disown(int64_t id) {
  Lock lock(mutex_);
  if (Block* block = find(id)) remove_block(lock, *block, block->origin != Origin::Heap);
}

// Hands an adopted storage back, whole, because its owner may be about to free it unseen.
void Core::disown_at(char* data, size_t bytes) {
  Lock lock(mutex_);
  request_access(lock, data, bytes);
  Block* block = find(data, bytes);
  if (!block) return;
  // This caller is without the GIL. The one that frees the memory may not be.
  block->origin == Origin::Pool ? await_release(lock, *block) : remove_block(lock, *block, true);
}

int64_t Core::export_block(char* data, size_t bytes) {
  Lock lock(mutex_);
  request_access(lock, data, bytes);
  expect_faults({data, bytes});
  Block* block = find(data, bytes);
  if (!block) return 0;
  ++block->exports;
  settle(lock, *block);
  for (VTensor& part : block->parts) mark_dirty(part);
  return block->id;
}

// Lighter than an export, which would never end: the block stays writable for as long as it is
// resident, and readable while it leaves.
void Core::expose(char* data, size_t bytes) {
  Lock lock(mutex_);
  request_access(lock, data, bytes);
  expect_faults({data, bytes});
  Block* block = find(data, bytes);
  if (!block) return;
  block->exposed = true;
  touch(*block);
  ++block->exports;
  settle(lock, *block);
  --block->exports;
  for (VTensor& part : block->parts) mark_dirty(part);
}

void Core::end_export(int64_t id) {
  Lock lock(mutex_);
  if (Block* block = find(id)) --block->exports;
}

Block& Core::add_block(void* data, Range range, Origin origin) {
  auto& owner = blocks_[range.end()];
  owner.reset(new Block{++newest_id_, origin, data, range, {}});
  Block& block = *owner;
  const Place place = origin == Origin::File ? Place::File : Place::Memory;
  block.parts.reserve(range.bytes / kFrameBytes + 2);
  for (char* begin = range.begin; begin < range.end();) {
    const size_t to_boundary =
        origin == Origin::Pool ? kFrameBytes : kFrameBytes - number(begin) % kFrameBytes;
    const size_t bytes = std::min(to_boundary, static_cast<size_t>(range.end() - begin));
    block.parts.push_back({&block, {begin, bytes}, place, origin == Origin::Pool});
    begin += bytes;
  }
  block.changed_in_step = steps_;
  by_id_[block.id] = &block;
  touch(block);
  parts_ += static_cast<int64_t>(block.parts.size());
  if (place == Place::Memory) held_bytes_ += static_cast<int64_t>(range.bytes);
  counters_.live_bytes += static_cast<int64_t>(range.bytes);
  counters_.peak_live_bytes = std::max(counters_.peak_live_bytes, counters_.live_bytes);
  largest_live_bytes_ = std::max(largest_live_bytes_, counters_.live_bytes);
  return block;
}

void Core::remove_block(Lock& lock, Block& block, bool keep_contents) {
  // From here on nobody else starts a move, or finds the block in order to remove it.
  ++block.exports;
  by_id_.erase(block.id);
  if (block.origin != Origin::Pool) --adoption_count(block.data);
  block.data = nullptr;
  await_release(lock, block);
  // An operator can reach it through another storage over the same memory.
  progress_.wait(lock, [&] {
    return !operator_.fetching ||
           !std::count(operator_.pinned.begin(), operator_.pinned.end(), block.id);
  });
  for (VTensor& part : block.parts) part.pinned = true;
  settle(lock, block);
  unprotect(block);

  if (keep_contents && block.origin != Origin::File && running_) {
    std::vector<VTensor*> parts;
    for (VTensor& part : block.parts) {
      if (part.place != Place::Sparse) parts.push_back(&part);
    }
    try {
      fetch_now(lock, parts);
    } catch (const OutOfMemory& failure) {  // what does not fit stays in the file
      if (failure.error) error_reported_ = failure.repeated;
    }
    settle(lock, block);
  }

  const auto fit_for_pool = [this](const VTensor& part) {
    return running_ && part.place == Place::Memory && part.reusable && !part.closed();
  };
  const bool whole = std::all_of(block.parts.begin(), block.parts.end(), fit_for_pool);
  const bool gone = std::all_of(block.parts.begin(), block.parts.end(),
                                [](const VTensor& part) { return part.place == Place::Nowhere; });
  if (gone) pages::destroy(block.range);
  for (VTensor& part : block.parts) {
    if (gone) break;
    if (part.clean && part.in_source) release_frame(part);
    mark_dirty(part);
    if (part.place == Place::Memory) held_bytes_ -= static_cast<int64_t>(part.range.bytes);
    if (block.origin == Origin::Pool) {
      if (!whole) fit_for_pool(part) ? pool_.give(part.range) : pages::destroy(part.range);
    } else if (!keep_contents) {
      // Its allocator may keep freed pages resident, as mimalloc does, and there they cannot move.
      const bool is_anonymous = part.place == Place::Memory && !part.maps_swap;
      is_anonymous ? pages::discard(part.range) : void(pages::map_zeros(part.range));
    } else if (part.place == Place::Swap || part.maps_swap) {
      if (!part.maps_swap) pages::map_file(part.range, swap_.fd(), part.slot, false, true);
      continue;  // the slot stays taken for as long as the file is in use
    }
    swap_.give_slot(part.slot);
    swap_.give_slot(part.mapped_slot);
  }
  if (block.origin == Origin::Pool && whole) pool_.give(block.range);

  const int64_t bytes = static_cast<int64_t>(block.range.bytes);
  if (trace_.open) trace_.freed.push_back(record_of(block, trace_.operators));
  if (operator_.open && block.id >= operator_.first_id &&
      std::count(operator_.pinned.begin(), operator_.pinned.end(), block.id)) {
    operator_.pinned.erase(std::find(operator_.pinned.begin(), operator_.pinned.end(), block.id));
    operator_.allocated_bytes -= bytes;
  }
  counters_.live_bytes -= bytes;
  parts_ -= static_cast<int64_t>(block.parts.size());
  if (block.listed) recency_.erase(block.in_recency);
  blocks_.erase(block.range.end());
  if (!reads_.empty()) work_.notify_one();
  if (waiting_for_room_) progress_.notify_all();
}

// The first block that overlaps these bytes.
Block* Core::overlapping(char* begin, size_t bytes) {
  const auto next = blocks_.upper_bound(begin);
  const bool found = next != blocks_.end() && bytes && next->second->range.begin < begin + bytes;
  return found ? next->second.get() : nullptr;
}

// The same, unless it is being removed.
Block* Core::find(char* begin, size_t bytes) {
  Block* block = overlapping(begin, bytes);
  return block && block->data ? block : nullptr;
}

Block* Core::find(int64_t id) {
  const auto found = by_id_.find(id);
  return found == by_id_.end() ? nullptr : found->second;
}

VTensor* Core::part_at(char* address) {
  Block* block = overlapping(address, 1);
  if (!block) return nullptr;
  return &*std::partition_point(block->parts.begin(), block->parts.end(),
                                [&](const VTensor& part) { return part.range.end() <= address; });
}

void Core::touch(Block& block) {
  if (block.listed) {
    recency_.splice(recency_.end(), recency_, block.in_recency);
  } else {
    block.in_recency = recency_.insert(recency_.end(), &block);
    block.listed = true;
  }
}

std::atomic<int>& Core::adoption_count(void* data) {
  return adoptions_[(number(data) * 0x9E3779B97F4A7C15ull >> 32) % adoptions_.size()];
}

}  // namespace snugfit
