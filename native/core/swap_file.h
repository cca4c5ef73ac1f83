// The unnamed file that swapped-out vTensors live in.
#pragma once

#include <functional>
#include <map>
#include <queue>
#include <string>
#include <vector>

#include "pages.h"

namespace snugfit {

constexpr int64_t kNoSlot = -1;

// Each slot starts on a frame boundary, and the file is sparse. No page-cache folio can then span
// two slots, so writing one back never overwrites a neighbour that direct I/O has just changed.
//
// `read` and `write` may run on any thread. The core's lock guards the rest, and the file is never
// closed during a transfer. Calls that can fail return 0 or an errno.
class SwapFile {
 public:
  int open(const std::string& directory);
  void close();
  bool is_open() const { return fd_ >= 0; }
  int fd() const { return fd_; }

  int64_t take_slot(size_t bytes);
  void give_slot(int64_t slot, size_t bytes);

  int write(Range from, int64_t slot) const;
  int read(Range to, int64_t slot) const;

  // Drops the file's clean pages from the page cache, and starts writing the dirty ones.
  static void uncache(int fd);

  // Writes the dirty pages and frees the disk space of unused slots, before a last `close`.
  void compact() const;

 private:
  using Slots = std::priority_queue<int64_t, std::vector<int64_t>, std::greater<>>;

  int fd_ = -1;
  bool direct_ = false;
  int64_t end_ = 0;
  std::map<size_t, Slots> free_slots_;  // by power of two, so that short slots stay short on disk
};

}  // namespace snugfit
