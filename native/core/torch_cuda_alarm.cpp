#include "torch_cuda_alarm.h"

#include <atomic>

#include "library.h"
#include "python.h"

namespace snugfit {
namespace {

// The allocator asks for these callbacks after each miss, and before it turns to the driver.
constexpr char kCallbacks[] = "_ZN3c1031FreeCudaMemoryCallbacksRegistryB5cxx11Ev";
constexpr char kSetKeys[] =
    "_ZN3c104impl33_force_tls_local_dispatch_key_setENS0_19LocalDispatchKeySetE";
constexpr char kIncludeKey[] = "_ZN3c104impl29tls_set_dispatch_key_includedENS_11DispatchKeyEb";

struct KeySets {
  uint64_t included, excluded;
};

void* (*torch_callbacks)();
void (*torch_set_keys)(KeySets);
void (*torch_include_key)(uint16_t, bool);

uint16_t alarm_key;
std::atomic<CudaAlarm> alarm_state{CudaAlarm::Off};

int follow_alarm(void*) {
  if (alarm_state == CudaAlarm::Rung) torch_include_key(alarm_key, true);
  return 0;
}

void* on_cache_miss() {
  CudaAlarm armed = CudaAlarm::Armed;
  if (alarm_state.compare_exchange_strong(armed, CudaAlarm::Rung)) {
    python::add_pending_call(follow_alarm, nullptr);
  }
  return torch_callbacks();
}

void set_keys(KeySets sets) {
  torch_set_keys(sets);
  follow_alarm(nullptr);
}

template <typename Function>
bool look_up(Function*& function, const Library& library, const char* symbol) {
  return (function = reinterpret_cast<Function*>(library.find(symbol)));
}

template <typename Function>
bool send_to(Function* function, const Library& caller, const char* symbol) {
  return caller.redirect(caller.entries(symbol), reinterpret_cast<void*>(function));
}

}  // namespace

bool hook_cuda_alarm(int64_t key) {
  const Library c10("libc10.so"), allocator("libc10_cuda.so");
  alarm_key = static_cast<uint16_t>(key);
  return allocator.is_loaded() && look_up(torch_callbacks, allocator, kCallbacks) &&
         look_up(torch_set_keys, c10, kSetKeys) && look_up(torch_include_key, c10, kIncludeKey) &&
         send_to(set_keys, Library("libtorch_cpu.so"), kSetKeys) &&
         send_to(set_keys, Library("libtorch_python.so"), kSetKeys) &&
         send_to(on_cache_miss, allocator, kCallbacks);
}

void set_cuda_alarm(CudaAlarm state) { alarm_state = state; }
CudaAlarm cuda_alarm() { return alarm_state; }

}  // namespace snugfit
