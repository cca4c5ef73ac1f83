// The unnamed file that swapped-out vTensors live in.
#pragma once

#include <functional>
#include <list>
#include <map>
#include <queue>
#include <string>
#include <vector>

#include "fork_token.h"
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

  // A slot is free once each of its users has given it back. One that is shared is never written.
  int64_t take_slot(size_t bytes);
  int64_t share_slot(int64_t slot);
  void give_slot(int64_t& slot);  // if there is one. It becomes kNoSlot
  bool is_shared(int64_t slot) const { return slots_[index_of(slot)].users > 1; }

  // Around a fork, in the parent. The child is a user of these slots for as long as it lives.
  void lend_to_child(std::vector<int64_t> slots);
  void after_fork();

  int write(Range from, int64_t slot) const;
  // For pages that a fork shares. Direct I/O would first give this process its own copy of each.
  int write_copy(Range from, int64_t slot) const;
  int read(Range to, int64_t slot) const;

  // Drops the file's clean pages from the page cache, and starts writing the dirty ones.
  static void uncache(int fd);

  // Writes the dirty pages and frees the disk space of unused slots, before a last `close`.
  void compact();

 private:
  using Slots = std::priority_queue<int64_t, std::vector<int64_t>, std::greater<>>;
  struct Slot {
    size_t size_class;
    int users;
  };
  struct Loan {
    ForkToken child;
    std::vector<int64_t> slots;
  };

  static size_t index_of(int64_t slot) { return static_cast<size_t>(slot) / kFrameBytes; }
  void end_loans();

  int fd_ = -1;
  bool direct_ = false;
  std::vector<Slot> slots_;
  std::list<Loan> loans_;
  std::map<size_t, Slots> free_slots_;  // by power of two, so that short slots stay short on disk
};

}  // namespace snugfit
