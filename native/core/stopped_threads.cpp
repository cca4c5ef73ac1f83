#include "stopped_threads.h"

#include <dirent.h>
#include <fcntl.h>
#include <linux/futex.h>
#include <signal.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cerrno>
#include <climits>
#include <cstdlib>

namespace snugfit {
namespace {

// glibc sends it with `tgkill`, and its handler ignores one that is queued, as these are.
constexpr int kStopSignal = 33;
constexpr double kStopSeconds = 2;
constexpr size_t kMaxThreads = 4096, kStackBytes = 64 * 1024;

// As the kernel takes it. glibc's `sigaction` refuses this signal.
struct KernelAction {
  void (*handler)(int, siginfo_t*, void*);
  uint64_t rest[3];
} glibcs_action;

// The upper half numbers the stops, and is odd during one. The lower counts the stopped threads.
std::atomic<uint32_t> stop_state{0};
constexpr uint32_t kStopUnit = 1 << 16;

std::array<std::atomic<char*>, kMaxThreads> stacks;
std::atomic<size_t> stack_count{0};

uint64_t block_signals(uint64_t signals) {
  uint64_t before = 0;
  syscall(SYS_rt_sigprocmask, SIG_SETMASK, &signals, &before, sizeof signals);
  return before;
}

long set_stop_action(const KernelAction* action, KernelAction* before) {
  return syscall(SYS_rt_sigaction, kStopSignal, action, before, sizeof(uint64_t));
}

void note_stack() {
  stacks[stack_count++ % kMaxThreads] = static_cast<char*>(__builtin_frame_address(0));
}

void stand_still(int number, siginfo_t* info, void* context) {
  if (info->si_code != SI_QUEUE) return glibcs_action.handler(number, info, context);
  const int error = errno;
  block_signals(UINT64_MAX);  // until this handler returns
  note_stack();
  uint32_t state = stop_state;
  while ((state & kStopUnit) && !stop_state.compare_exchange_weak(state, state + 1)) {
  }
  for (uint32_t now; (state & kStopUnit) && (now = stop_state) / kStopUnit == state / kStopUnit;) {
    syscall(SYS_futex, &stop_state, FUTEX_WAIT_PRIVATE, now, nullptr);
  }
  errno = error;
}

void ask_to_stop(int thread) {
  siginfo_t info{};
  info.si_signo = kStopSignal;
  info.si_code = SI_QUEUE;
  syscall(SYS_rt_tgsigqueueinfo, getpid(), thread, kStopSignal, &info);
}

template <typename Visit>
void each_thread(int folder, Visit visit) {
  alignas(dirent64) char entries[4096];
  lseek(folder, 0, SEEK_SET);
  for (long bytes; (bytes = syscall(SYS_getdents64, folder, entries, sizeof entries)) > 0;) {
    for (long at = 0; at < bytes;) {
      const auto* entry = reinterpret_cast<const dirent64*>(entries + at);
      if (const int thread = atoi(entry->d_name)) visit(thread);
      at += entry->d_reclen;
    }
  }
}

}  // namespace

StoppedThreads::StoppedThreads() {
#ifdef __GLIBC__
  if (set_stop_action(nullptr, &glibcs_action) != 0) return;
  if (reinterpret_cast<uintptr_t>(glibcs_action.handler) <= 1) return;  // SIG_DFL or SIG_IGN
  KernelAction action = glibcs_action;
  action.handler = stand_still;
  is_installed_ = set_stop_action(&action, nullptr) == 0;
#endif
  if (!is_installed_) return;
  blocked_before_ = block_signals(UINT64_MAX);
  stack_count = 0;
  note_stack();
  stop_state += kStopUnit;
  are_all_stopped_ = await_all();
}

StoppedThreads::~StoppedThreads() {
  if (!is_installed_) return;
  stop_state = (stop_state / kStopUnit + 1) * kStopUnit;
  syscall(SYS_futex, &stop_state, FUTEX_WAKE_PRIVATE, INT_MAX);
  set_stop_action(&glibcs_action, nullptr);
  block_signals(blocked_before_);
}

// Threads may start and end until the last has stopped.
bool StoppedThreads::await_all() {
  const int folder = open("/proc/self/task", O_RDONLY | O_DIRECTORY | O_CLOEXEC);
  if (folder < 0) return false;
  std::array<int, kMaxThreads> asked{static_cast<int>(syscall(SYS_gettid))};
  auto end = asked.begin() + 1;
  bool is_done = false;
  for (const double deadline = now_seconds() + kStopSeconds; !is_done && now_seconds() < deadline;
       usleep(200)) {
    each_thread(folder, [&](int thread) {
      if (end != asked.end() && std::find(asked.begin(), end, thread) == end) {
        ask_to_stop(*end++ = thread);
      }
    });
    const size_t stopped = stop_state % kStopUnit;
    struct stat status{};  // the folder has a link for each thread, and two more
    is_done = fstat(folder, &status) == 0 && status.st_nlink == stopped + 1 + 2;
  }
  close(folder);
  return is_done && stack_count <= kMaxThreads;
}

bool StoppedThreads::have_stack_in(Range range) const {
  return std::any_of(stacks.begin(), stacks.begin() + stack_count, [&](const char* stack) {
    return range.begin < stack + kStackBytes && stack - kStackBytes < range.end();
  });
}

}  // namespace snugfit
