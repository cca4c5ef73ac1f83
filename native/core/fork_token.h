// Tells when a forked child, and every fork of that, has ended or has started another program.
#pragma once

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include "pages.h"

namespace snugfit {

// The child inherits a writable mapping of an empty memory file, and the kernel refuses to seal a
// file that anyone has mapped so. A descriptor would not do: daemons close theirs.
class ForkToken {
 public:
  // Just before the fork. If this fails, the child is taken to live for ever.
  ForkToken() : fd_(memfd_create("snugfit-fork", MFD_CLOEXEC | MFD_ALLOW_SEALING)) {
    mapping_ = mmap(nullptr, pages::page_bytes(), PROT_READ | PROT_WRITE, MAP_SHARED, fd_, 0);
    is_valid_ = mapping_ != MAP_FAILED;
  }
  ForkToken(const ForkToken&) = delete;
  ~ForkToken() {
    if (fd_ >= 0) close(fd_);
  }

  void leave_to_child() {
    if (mapping_ != MAP_FAILED) munmap(mapping_, pages::page_bytes());
    mapping_ = MAP_FAILED;
  }

  bool has_ended() const { return is_valid_ && fcntl(fd_, F_ADD_SEALS, F_SEAL_WRITE) == 0; }

 private:
  int fd_;
  void* mapping_;
  bool is_valid_;
};

}  // namespace snugfit
