#include "torch_allocator.h"

#include <sys/syscall.h>
#include <unistd.h>

#include <cerrno>
#include <exception>
#include <string>
#include <utility>

#include "library.h"
#include "python.h"

namespace torch {

// The same name and layout as torch's class, which its bindings catch and raise as the Python type
// that it names. Were torch to drop it, this would arrive as a RuntimeError, which Python
// checks for at the start.
struct [[gnu::visibility("default")]] PyTorchError : std::exception {
  virtual void* python_type() = 0;
  const char* what() const noexcept override { return message.c_str(); }
  std::string message;
};

}  // namespace torch

namespace snugfit {
namespace {

constexpr const char* kAllocSymbol = "_ZN3c109alloc_cpuEm";
constexpr const char* kFreeSymbol = "_ZN3c108free_cpuEPv";

void* (*heap_alloc)(size_t) = nullptr;
void (*heap_free)(void*) = nullptr;
void *no_room_type = nullptr, *no_drive_type = nullptr;
std::atomic<int64_t> allocations{0}, frees{0};
thread_local bool fails_next = false;

struct AllocatorError : torch::PyTorchError {
  void* python_type() override { return type; }
  void* type = nullptr;
};

// The main thread is held in Python instead, where it takes signals.
void await_write_credit() {
  const auto is_held = [] { return Core::instance().holds_allocations(); };
  if (!is_held() || syscall(SYS_gettid) == getpid()) return;
  python::without_gil([&] {
    while (is_held()) usleep(20'000);
  });
}

void* alloc_cpu(size_t bytes) {
  await_write_credit();
  allocations.fetch_add(1, std::memory_order_relaxed);
  try {
    if (std::exchange(fails_next, false)) throw OutOfMemory{0, 0};
    // torch has its own error for a size that overflowed.
    void* data = static_cast<ptrdiff_t>(bytes) > 0 ? Core::instance().allocate(bytes) : nullptr;
    return data ? data : heap_alloc(bytes);
  } catch (const OutOfMemory& failure) {
    AllocatorError error;
    error.type = failure.error && failure.error != ENOMEM ? no_drive_type : no_room_type;
    error.message = "snugfit has no room for a tensor: error " + std::to_string(failure.error) +
                    ", needs " + std::to_string(failure.needed_bytes) + " bytes";
    throw error;
  }
}

void free_cpu(void* data) {
  frees.fetch_add(1, std::memory_order_relaxed);
  if (!Core::instance().deallocate(data)) heap_free(data);
}

}  // namespace

bool hook_torch_allocator(void* no_room, void* no_drive) {
  no_room_type = no_room;
  no_drive_type = no_drive;
  if (heap_alloc) return true;

  const Library c10("libc10.so");
  const auto alloc_entries = c10.entries(kAllocSymbol), free_entries = c10.entries(kFreeSymbol);
  void *alloc = c10.find(kAllocSymbol), *free = c10.find(kFreeSymbol);
  if (!alloc || !free || alloc_entries.empty()) return false;
  heap_free = reinterpret_cast<decltype(heap_free)>(free);
  if (!c10.redirect(free_entries, reinterpret_cast<void*>(free_cpu))) return false;
  heap_alloc = reinterpret_cast<decltype(heap_alloc)>(alloc);
  return c10.redirect(alloc_entries, reinterpret_cast<void*>(alloc_cpu));
}

int64_t hooked_allocations() { return allocations; }
int64_t hooked_frees() { return frees; }
void fail_next_allocation(bool fails) { fails_next = fails; }

}  // namespace snugfit
