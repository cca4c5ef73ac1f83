// The functions that `snugfit/memory/cpu/core.py` loads. `core.h` describes them.
#include <unistd.h>

#include <algorithm>

#include "binding.h"
#include "confinement.h"
#include "core.h"
#include "heap.h"
#include "python.h"
#include "torch_allocator.h"
#include "torch_cuda_alarm.h"
#include "torch_mutexes.h"
#include "torch_nodes.h"

using namespace snugfit;

namespace {

Core& core() { return Core::instance(); }

template <typename Call>
Status status_of(Call call) {
  try {
    call();
    return Status{0};
  } catch (const OutOfMemory& failure) {
    return Status{failure.error ? -failure.error : failure.needed_bytes};
  }
}

template <auto Method, typename Result, typename... Arguments>
Binding bind_method(const char* name, Result (Core::*)(Arguments...)) {
  return bind(name, [](Arguments... arguments) { return (core().*Method)(arguments...); });
}

#define METHOD(name) bind_method<&Core::name>(#name, &Core::name)

// `begin_operator` has found a protected operand. No failure needs so few bytes.
constexpr Status kProtected{1};

void* alarm_callback = nullptr;
std::atomic<bool> alarm_pending{false};

// The alarm cannot run Python itself, so it leaves a call for the main thread, one at a time.
void ring_alarm() {
  const auto call = [](void*) {
    void* result = python::call_object(alarm_callback, nullptr);
    python::release_object(result);
    alarm_pending = false;
    return result ? 0 : -1;  // an exception, such as Ctrl-C, goes on to the interrupted code
  };
  if (alarm_pending.exchange(true)) return;
  if (python::add_pending_call(call, nullptr) != 0) alarm_pending = false;
}

// The process whose main thread is to stand still, so that a forked child's does not.
std::atomic<pid_t> paused_process{0};
std::atomic<bool> pause_pending{false};

// It stops between two bytecodes, as soon as it runs any. False if Python's queue is full.
bool pause_main_thread(bool paused) {
  const auto call = [](void*) {
    while (paused_process == getpid()) python::without_gil([] { usleep(200); });
    pause_pending = false;
    return 0;
  };
  paused_process = paused ? getpid() : 0;
  if (!paused || pause_pending.exchange(true)) return true;
  return pause_pending = python::add_pending_call(call, nullptr) == 0;
}

// The fault server runs Python only while the garbage collector is off. A finalizer on its thread
// could fault, and nobody would serve that.
int64_t next_pending_fault(int64_t answered) {
  thread_local bool was_collecting = false;
  if (was_collecting) python::enable_collector();
  int64_t request;
  python::without_gil([&] { request = core().next_pending_fault(answered); });
  was_collecting = request && python::disable_collector();
  return request;
}

// `gc.freeze` for the objects with these ids alone. No Python code runs meanwhile, so nothing can
// notice the list's references, or interrupt.
void freeze_only(uintptr_t* ids, size_t count, PythonObject* get_objects, PythonObject* freeze) {
  std::sort(ids, ids + count);
  void* objects = python::call_object(get_objects, nullptr);
  if (!objects) return;
  python::release_object(python::call_object(freeze, nullptr));
  for (ssize_t i = 0, size = python::list_size(objects); i < size; ++i) {
    void* object = python::list_item(objects, i);
    if (std::binary_search(ids, ids + count, reinterpret_cast<uintptr_t>(object))) continue;
    python::untrack(object);
    python::track(object);  // in the youngest generation
  }
  python::release_object(objects);
}

std::vector<BlockRecord> last_trace;  // only the thread that runs steps uses it

const Binding bindings[] = {
    bind("hook_allocator",
         [](PythonObject* no_room, PythonObject* no_drive) {
           return hook_torch_allocator(no_room, no_drive);
         }),
    bind("hooked_allocations", hooked_allocations),
    bind("hooked_frees", hooked_frees),
    bind("fail_next_allocation", fail_next_allocation),
    bind("hook_cuda_alarm", hook_cuda_alarm),
    bind("set_cuda_alarm", [](int64_t state) { set_cuda_alarm(static_cast<CudaAlarm>(state)); }),
    bind("cuda_alarm", [] { return static_cast<int64_t>(cuda_alarm()); }),
    bind("hook_mutexes", hook_torch_mutexes),
    bind("reserve_generator", reserve_generator),
    bind("release_generator", release_generator),
    bind(
        "free_nodes_iteratively", [](PythonObject* type) { return free_nodes_iteratively(type); },
        Gil::Held),

    bind("start",
         [](const Settings* settings, const char* directory) {
           return Status{-core().start(*settings, directory)};
         }),
    METHOD(stop),
    bind("counters", [](Counters* counters) { *counters = core().counters(); }),
    METHOD(evictions),
    METHOD(swap_changed_at),

    METHOD(set_slack),
    METHOD(avoid_writes),
    METHOD(set_limit),
    METHOD(cede),
    bind("minimize_fixed_bytes", [] { core().minimize_fixed_bytes(); }),
    METHOD(make_room_cleanly),
    METHOD(set_uncounted),
    METHOD(hold_allocations),
    bind("demote", [](char* begin, size_t bytes) { core().demote({begin, bytes}); }),
    bind("make_room", [](size_t bytes) { return status_of([&] { core().make_room(bytes); }); }),
    bind("reserve", [](size_t bytes) { return status_of([&] { core().reserve(bytes); }); }),
    bind("set_alarm",
         [](PythonObject* callback, bool armed) {
           alarm_callback = callback;
           core().set_alarm(armed ? ring_alarm : nullptr);
         }),

    METHOD(cool_above),
    bind("confine", [](int64_t kept_fd) -> int64_t { return confine(static_cast<int>(kept_fd)); }),
    METHOD(cool_above_mapped),
    METHOD(drop_library_pages),
    METHOD(drop_parked_pages),
    bind("park_heap", [](const char* directory, int64_t max_bytes,
                         Parking* parking) { *parking = core().park_heap(directory, max_bytes); }),
    METHOD(is_parked_file),
    bind("may_have_pinned_pages", [] { return Heap().may_be_pinned(); }),
    bind("freeze_only", freeze_only, Gil::Held),

    bind("adopt",
         [](char* data, size_t bytes, int64_t origin) {
           return core().adopt(data, bytes, static_cast<Origin>(origin));
         }),
    bind("set_source", [](int64_t id, int64_t fd,
                          int64_t offset) { core().set_source(id, static_cast<int>(fd), offset); }),
    METHOD(disown_at),
    METHOD(export_block),
    METHOD(expose),
    bind("wire", [](char* data, size_t bytes,
                    int64_t* id) { return status_of([&] { *id = core().wire(data, bytes); }); }),
    METHOD(unwire),
    METHOD(wire_new_blocks),
    bind("watch_file", [](char* begin, size_t bytes) { core().watch_file({begin, bytes}); }),

    // These are the callbacks of weak references, which pass themselves last.
    bind("disown", [](int64_t id, PythonObject*) { core().disown(id); }),
    bind("end_export", [](int64_t id, PythonObject*) { core().end_export(id); }),
    bind("unwatch_file", [](char* begin, PythonObject*) { core().unwatch_file(begin); }),

    bind("hold", [](int64_t ticket, char* begin, size_t bytes,
                    Range* held) { *held = core().hold(ticket, {begin, bytes}); }),
    bind("release", [](int64_t ticket) { core().release(ticket); }),
    bind("copy_out", [](char* to, char* from, size_t bytes,
                        int64_t ticket) { return core().copy_out(to, {from, bytes}, ticket); }),

    bind("release_zero_pages",
         [](char* begin, size_t bytes) { return core().release_zero_pages({begin, bytes}); }),
    bind("allocate_unbacked", Core::allocate_unbacked),
    bind("allocate_zeroed", Core::allocate_zeroed),

    METHOD(protect),
    bind("unprotect", [](int64_t id) { core().unprotect(id); }),
    METHOD(drop),
    bind("donate",
         [](int64_t id, int64_t heir_id, bool* is_done) {
           return status_of([&] { *is_done = core().donate(id, heir_id); });
         }),
    METHOD(block_at),
    bind("restore",
         [](int64_t id, char* from) { return status_of([&] { core().restore(id, from); }); }),
    METHOD(request_drops),
    bind("next_pending_fault", next_pending_fault, Gil::Held),
    METHOD(stop_fault_server),
    // With the GIL held, their answers are still true at the caller's next line.
    bind(
        "is_faulting", [](pthread_t thread) { return core().is_faulting(thread); }, Gil::Held),
    bind("pause_main_thread", pause_main_thread, Gil::Held),

    bind("read_through",
         [](char* to, char* from, size_t bytes) {
           return status_of([&] { core().read_through(to, {from, bytes}); });
         }),
    METHOD(split),
    METHOD(merge),

    METHOD(begin_step),
    METHOD(end_step),
    METHOD(begin_trace),
    bind("end_trace",
         [](const BlockRecord** records) {
           last_trace = core().end_trace();
           *records = last_trace.data();
           return last_trace.size();
         }),
    bind("begin_operator",
         [](const Operand* operands, size_t count, int64_t headroom_bytes, int64_t* ids) {
           bool begun = true;
           const Status status = status_of(
               [&] { begun = core().begin_operator(operands, count, headroom_bytes, ids); });
           return static_cast<int64_t>(begun ? status : kProtected);
         }),
    bind("end_operator",
         [](Outcome* outcome, Created* created, size_t capacity, bool is_counted) {
           *outcome = core().end_operator(created, capacity, is_counted);
         }),
    bind("unpin", [] { core().end_operator(nullptr, 0, false); }),
    bind("is_in_operator", [] { return core().is_calling_from_operator(); }),
    {},
};

}  // namespace

extern "C" [[gnu::visibility("default")]] const Binding* snugfit_bindings() { return bindings; }
