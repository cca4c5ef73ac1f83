// Resident memory that no tensor uses, kept so that the next one needs no page faults.
#pragma once

#include <deque>
#include <map>

#include "pages.h"

namespace snugfit {

// A spare range is whole frames followed by at most one shorter piece, each in one mapping.
// It stays whole for as long as possible, since reuse at the same size costs no system call.
// Not thread-safe: the core's lock guards it.
class FramePool {
 public:
  void give(Range range);

  // A spare range of exactly this size, or null.
  char* take_whole(size_t bytes);

  // A frame or a shorter piece, cut from a larger range if need be. Null if there is none.
  char* take_piece(size_t bytes);

  // The spare that is nearest to a size shorter than a frame, with any excess cut off and kept.
  // It may be too short. Empty if there is none.
  Range take_nearest(size_t bytes);

  // Returns about this much to the kernel, longest unused first.
  void shrink(size_t bytes);

  size_t bytes() const { return bytes_; }
  size_t ranges() const { return ranges_; }

 private:
  struct Spare {
    char* begin;
    uint64_t given_at;
  };
  using Shelves = std::map<size_t, std::deque<Spare>>;  // by size; oldest first, never empty

  template <typename Accept>
  Shelves::iterator oldest(Accept accept);
  Range remove(Shelves::iterator shelf, bool oldest);

  Shelves shelves_;
  uint64_t clock_ = 0;
  size_t bytes_ = 0;
  size_t ranges_ = 0;
};

}  // namespace snugfit
