// Holds every other thread of the process still, for as long as it exists.
//
// It borrows the signal with which glibc stops threads for `setuid`, which a program cannot block.
// A stopped thread may hold any lock, so nothing may call malloc or Python meanwhile.
#pragma once

#include <cstdint>

#include "pages.h"

namespace snugfit {

class StoppedThreads {
 public:
  StoppedThreads();
  ~StoppedThreads();
  StoppedThreads(const StoppedThreads&) = delete;

  // False if a thread has not stopped in time, or the C library is not glibc.
  bool are_all_stopped() const { return are_all_stopped_; }

  // A thread still writes to its stack as it stops, and a signal stack can be on the heap.
  bool have_stack_in(Range range) const;

 private:
  bool await_all();

  bool is_installed_ = false, are_all_stopped_ = false;
  uint64_t blocked_before_ = 0;
};

}  // namespace snugfit
