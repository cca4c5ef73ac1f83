// Pages of mapped files count as resident, and arrive by page faults that nothing can gate.
#include <algorithm>

#include "core.h"
#include "faults.h"

namespace snugfit {
namespace {

// Less growth than this is not worth a search.
constexpr int64_t kGrowthBytes = 2 * MiB;

}  // namespace

// Names a private, writable file mapping that stays mapped until `unwatch_file`.
void Core::watch_file(Range range) {
  Lock lock(mutex_);
  watched_files_[range.begin] = round_down(range.bytes, pages::page_bytes());
}

void Core::unwatch_file(char* begin) {
  Lock lock(mutex_);
  watched_files_.erase(begin);
}

// Drops the mapped pages that accesses have brought in. True if there were any.
bool Core::drop_mapped_pages() {
  const int64_t before = gauge_.read().mapped_bytes;
  if (before <= mapped_floor_ + kGrowthBytes) return false;

  // Cheapest first, for as long as nothing has helped: a reader may be adding pages meanwhile.
  const auto helped = [&] { return gauge_.read().mapped_bytes + kGrowthBytes / 2 < before; };
  drop_swap_pages();
  if (helped()) return true;
  drop_private_file_pages();
  if (helped()) return true;
  pages::reclaim_data_files();
  if (helped()) return true;
  // What is left cannot go, unless a reader has just added it. So believe only half of it.
  mapped_floor_ = (before + mapped_floor_) / 2;
  return false;
}

void Core::drop_swap_pages() {
  for (auto& [end, block] : blocks_) {
    Range run{block->range.begin, 0};
    for (const VTensor& part : block->parts) {
      if (part.place == Place::Swap) run.bytes += part.range.bytes;
      if (part.place == Place::Swap && &part != &block->parts.back()) continue;
      if (run.bytes) pages::unmap_shared_pages(run);
      run = {part.range.end(), 0};
    }
  }
  // Emptying the page cache can take milliseconds, which the watchdog does not have.
  swap_is_cached_ = true;
  work_.notify_one();
}

void Core::drop_unwritten_pages(Block& block) {
  for (VTensor& part : block.parts) {
    if (part.place != Place::File || part.move == Move::Running) continue;
    if (part.maps_swap || block.exports) pages::reclaim(part.range);
    if (block.exports || !drop_unwritten_pages(part.range, !part.closed())) continue;
    // Only memory holds what was written, so from now on it leaves through the swap file.
    cancel(part);
    part.reusable = part.in_source = false;
    set_place(part, Place::Memory);
  }
}

bool Core::drop_unwritten_pages(Range range, bool writable) {
  claim_faults();
  ++protection_changes_;
  return gauge_.drop_unwritten_pages(range, writable);
}

// After this range has been read through its mappings, by someone who will not read it again.
void Core::drop_pages_read(Range range) {
  for (char* end : {range.begin, range.end() - 1}) {
    const VTensor* part = part_at(end);
    if (!part || part->place != Place::Swap) continue;
    pages::unmap_shared_pages(part->range);
    swap_is_cached_ = true;
    work_.notify_one();
  }
  if (excess_bytes() > 0) drop_mapped_pages();
}

// Before a borrower reads this range, perhaps by page faults. On a busy machine the watchdog may
// come too late to drop what earlier borrowers have brought in.
void Core::expect_faults(Range range) {
  const auto is_away = [](const VTensor& part) { return part.place != Place::Memory; };
  const auto has_range = [&](const auto& file) {
    return file.first <= range.begin && range.begin < file.first + file.second;
  };
  const Block* block = find(range.begin, range.bytes);
  const bool may_fault = block
                             ? std::any_of(block->parts.begin(), block->parts.end(), is_away)
                             : std::any_of(watched_files_.begin(), watched_files_.end(), has_range);
  if (running_ && may_fault && excess_bytes() + static_cast<int64_t>(range.bytes) > 0) {
    drop_mapped_pages();
  }
}

void Core::drop_private_file_pages() {
  for (auto& [end, block] : blocks_) drop_unwritten_pages(*block);
  for (const auto& [begin, bytes] : watched_files_) {
    for (char *cursor = begin, *end = begin + bytes; cursor < end;) {
      const auto next = blocks_.upper_bound(cursor);
      const Range skipped = next == blocks_.end() ? Range{end, 0} : next->second->range;
      char* stop = std::min({end, skipped.begin, cursor + 32 * kFrameBytes});
      if (stop > cursor) drop_unwritten_pages({cursor, static_cast<size_t>(stop - cursor)}, true);
      cursor = stop > cursor ? stop : skipped.end();
    }
  }
}

}  // namespace snugfit
