#include "faults.h"

#include <signal.h>

#include <algorithm>
#include <cerrno>

#include "core.h"
#include "python.h"

namespace snugfit {
namespace {

// The handlers that ours has displaced, oldest first.
constexpr int kMaxHandlers = 16;
struct sigaction displaced[kMaxHandlers];
std::atomic<int> displaced_count{0};

// A displaced handler may pass the signal back to ours. Each round goes one further back.
[[gnu::tls_model("initial-exec")]] thread_local int rounds = 0;

// A crash is on its way out, and must not be caught a second time.
std::atomic<int> passing_on{0};

void pass_on(int signal, siginfo_t* info, void* context) {
  ++passing_on;
  const int index = displaced_count - 1 - rounds;
  const struct sigaction* next = index >= 0 ? &displaced[index] : nullptr;
  if (!next || next->sa_handler == SIG_DFL || next->sa_handler == SIG_IGN) {
    ::signal(signal, SIG_DFL);
    if (info->si_code <= 0) raise(signal);  // it was sent; a fault recurs by itself
    return;
  }
  ++rounds;
  next->sa_flags& SA_SIGINFO ? next->sa_sigaction(signal, info, context) : next->sa_handler(signal);
  --rounds;
  --passing_on;
}

// Whether the access is worth another try.
bool resolve(char* address) {
  Core& core = Core::instance();
  if (!core.is_protected(address)) return core.resolve_fault(address);
  bool lifted = false;
  python::without_gil(
      [&] { lifted = core.request_access(address); });  // the fault server needs the GIL
  return lifted;
}

void on_fault(int signal, siginfo_t* info, void* context) {
  const int saved_errno = errno;
  // The core only ever changes the protection of mapped pages, so other faults are not its doing.
  const bool passing = info->si_code == SEGV_ACCERR && resolve(static_cast<char*>(info->si_addr));
  errno = saved_errno;
  if (!passing) pass_on(signal, info, context);
}

}  // namespace

void claim_faults() {
  struct sigaction current;
  sigaction(SIGSEGV, nullptr, &current);
  if (current.sa_sigaction == on_fault || passing_on) return;

  const auto same = [&](const struct sigaction& other) {
    return other.sa_handler == current.sa_handler;
  };
  int count =
      static_cast<int>(std::remove_if(displaced, displaced + displaced_count, same) - displaced);
  count = std::min(count, kMaxHandlers - 1);
  displaced[count] = current;
  displaced_count = count + 1;

  struct sigaction ours{};
  ours.sa_sigaction = on_fault;
  ours.sa_flags = SA_SIGINFO | SA_NODEFER | SA_ONSTACK | SA_RESTART;
  sigaction(SIGSEGV, &ours, nullptr);
}

}  // namespace snugfit
