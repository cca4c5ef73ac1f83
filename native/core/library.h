// A loaded shared library, whose calls to other libraries can be redirected.
#pragma once

#include <link.h>

#include <string>
#include <vector>

#include "pages.h"

namespace snugfit {

class Library {
 public:
  explicit Library(const char* file_name);

  bool is_loaded() const { return dynamic_ != nullptr; }

  // The function's own address. Null if the library does not define it.
  void* find(const char* symbol) const;

  // The entries of the global offset table through which the library calls this function.
  std::vector<void**> entries(const char* symbol) const;

  // Points those entries at `function`, for good. False if there are none, or they are read-only.
  bool redirect(const std::vector<void**>& entries, void* function) const;

 private:
  std::string path_;
  ElfW(Addr) base_ = 0;
  const ElfW(Dyn) * dynamic_ = nullptr;
  Range read_only_;  // the part that the loader protected after relocating it
};

}  // namespace snugfit
