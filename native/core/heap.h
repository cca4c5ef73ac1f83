// Finds the memory of glibc's main heap, of Python's pools of small objects, and of the libraries'
// large static data.
//
// Only those are known to work on a file's private mapping. Other allocators expect zeros after
// MADV_DONTNEED, or grow a mapping with `mremap`, and stacks and drivers' memory must stay.
#pragma once

#include <sys/types.h>

#include <vector>

#include "pages.h"

namespace snugfit {

class Heap {
 public:
  Heap();
  ~Heap();
  Heap(const Heap&) = delete;

  // Whether a driver or the kernel may use this process's pages other than by their addresses.
  bool may_be_pinned();

  // With the other threads stopped. `files` are the inodes that parts of it have been moved to.
  // Neither of these two calls malloc.
  void find(const MemoryGauge& gauge, const std::vector<ino_t>& files);

  const Range* begin() const { return ranges_.data(); }
  const Range* end() const { return ranges_.data() + count_; }

 private:
  const char* load(const char* path);
  void add(char* begin, char* end);
  void add_pools(const MemoryGauge& gauge, Range mapping);

  char* first_break_ = nullptr;  // null if malloc is not glibc's
  Range text_;
  std::vector<Range> statics_, ranges_;
  size_t count_ = 0;
};

}  // namespace snugfit
