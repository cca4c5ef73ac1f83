#include "frame_pool.h"

#include <algorithm>

namespace snugfit {

void FramePool::give(Range range) {
  shelves_[range.bytes].push_back({range.begin, ++clock_});
  bytes_ += range.bytes;
  ++ranges_;
}

char* FramePool::take_whole(size_t bytes) {
  const auto shelf = shelves_.find(bytes);
  return shelf == shelves_.end() ? nullptr : remove(shelf, false).begin;
}

char* FramePool::take_piece(size_t bytes) {
  if (char* piece = take_whole(bytes)) return piece;
  const auto shelf = oldest([bytes](size_t size) {
    return size > kFrameBytes && (bytes == kFrameBytes || size % kFrameBytes == bytes);
  });
  if (shelf == shelves_.end()) return nullptr;
  const Range range = remove(shelf, true);
  for (size_t offset = 0; offset < range.bytes; offset += kFrameBytes) {
    give({range.begin + offset, std::min(kFrameBytes, range.bytes - offset)});
  }
  return take_whole(bytes);
}

Range FramePool::take_nearest(size_t bytes) {
  const auto longer = shelves_.upper_bound(bytes);
  if (longer != shelves_.begin()) {
    const auto shorter = std::prev(longer);
    const size_t missing = bytes - shorter->first;
    if (longer == shelves_.end() || missing < std::min(longer->first - bytes, bytes / 2)) {
      return remove(shorter, true);
    }
  }
  if (longer == shelves_.end()) return {nullptr, 0};
  const Range range = longer->first > kFrameBytes ? Range{take_piece(kFrameBytes), kFrameBytes}
                                                  : remove(longer, true);
  if (range.bytes == kFrameBytes) pages::split_huge_page(range.begin);
  give({range.begin + bytes, range.bytes - bytes});
  return {range.begin, bytes};
}

void FramePool::shrink(size_t bytes) {
  for (size_t released = 0; released < bytes && !shelves_.empty();) {
    const Range range = remove(oldest([](size_t) { return true; }), true);
    const size_t kept =
        round_down(range.bytes - std::min(range.bytes, bytes - released), kFrameBytes);
    pages::destroy({range.begin + kept, range.bytes - kept});
    released += range.bytes - kept;
    if (kept) give({range.begin, kept});
  }
}

template <typename Accept>
FramePool::Shelves::iterator FramePool::oldest(Accept accept) {
  auto best = shelves_.end();
  for (auto shelf = shelves_.begin(); shelf != shelves_.end(); ++shelf) {
    if (!accept(shelf->first)) continue;
    if (best == shelves_.end() || shelf->second.front().given_at < best->second.front().given_at) {
      best = shelf;
    }
  }
  return best;
}

Range FramePool::remove(Shelves::iterator shelf, bool oldest) {
  auto& spares = shelf->second;
  const Range range{oldest ? spares.front().begin : spares.back().begin, shelf->first};
  oldest ? spares.pop_front() : spares.pop_back();
  if (spares.empty()) shelves_.erase(shelf);
  bytes_ -= range.bytes;
  --ranges_;
  return range;
}

}  // namespace snugfit
