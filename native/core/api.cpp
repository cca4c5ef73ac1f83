// The C interface that `snugfit/memory/cpu/core.py` loads.
#include <unistd.h>

#include "core.h"
#include "python.h"
#include "torch_allocator.h"
#include "torch_mutexes.h"
#include "torch_nodes.h"

#define EXPORT extern "C" [[gnu::visibility("default")]]

using namespace snugfit;

namespace {

Core& core() { return Core::instance(); }

// 0 on success, the bytes needed if the budget is too small, or minus the drive's errno.
template <typename Call>
int64_t status_of(Call call) {
  try {
    call();
    return 0;
  } catch (const OutOfMemory& failure) {
    return failure.error ? -failure.error : failure.needed_bytes;
  }
}

// The status of an operator that a protection is in the way of. No failure needs so few bytes.
constexpr int64_t kProtected = 1;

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

std::vector<BlockRecord> last_step;  // only the thread that runs steps uses it

}  // namespace

EXPORT int64_t sf_hook_allocator(void* no_room, void* no_drive) {
  return hook_torch_allocator(no_room, no_drive);
}
EXPORT int64_t sf_hooked_allocations() { return hooked_allocations(); }
EXPORT int64_t sf_hooked_frees() { return hooked_frees(); }
EXPORT void sf_fail_next_allocation(int64_t refuses) { fail_next_allocation(refuses); }

EXPORT int64_t sf_hook_mutexes() { return hook_torch_mutexes(); }
EXPORT void sf_reserve_generator(int64_t slot, char* generator, double patience_seconds) {
  reserve_generator(slot, generator, patience_seconds);
}
EXPORT int64_t sf_release_generator(int64_t slot) { return release_generator(slot); }
EXPORT int64_t sf_free_nodes_iteratively(void* type) { return free_nodes_iteratively(type); }

EXPORT int64_t sf_start(const Settings* settings, const char* swap_directory) {
  return core().start(*settings, swap_directory);
}
EXPORT void sf_stop() { core().stop(); }
EXPORT void sf_counters(Counters* counters) { *counters = core().counters(); }
EXPORT void sf_set_slack(int64_t bytes) { core().set_slack(bytes); }
EXPORT void sf_avoid_writes(int64_t avoids_writes) { core().avoid_writes(avoids_writes); }
EXPORT void sf_set_limit(int64_t bytes) { core().set_limit(bytes); }
EXPORT void sf_set_uncounted(int64_t bytes) { core().set_uncounted(bytes); }
EXPORT void sf_hold_allocations(int64_t held) { core().hold_allocations(held); }
EXPORT int64_t sf_swap_changed_at() { return core().swap_changed_at(); }
EXPORT void sf_demote(char* begin, size_t bytes) { core().demote({begin, bytes}); }
EXPORT int64_t sf_is_in_operator() { return core().is_calling_from_operator(); }
EXPORT int64_t sf_reserve(size_t bytes) {
  return status_of([&] { core().reserve(bytes); });
}
EXPORT int64_t sf_make_room(size_t bytes) {
  return status_of([&] { core().make_room(bytes); });
}

EXPORT void sf_set_alarm(void* callback, int64_t armed) {
  alarm_callback = callback;
  core().set_alarm(armed ? ring_alarm : nullptr);
}

EXPORT int64_t sf_adopt(char* data, size_t bytes, int64_t origin) {
  return core().adopt(data, bytes, static_cast<Origin>(origin));
}
EXPORT void sf_set_source(int64_t id, int64_t fd, int64_t offset) {
  core().set_source(id, static_cast<int>(fd), offset);
}
EXPORT void sf_disown_at(char* data, size_t bytes) { core().disown_at(data, bytes); }
EXPORT int64_t sf_export_block(char* data, size_t bytes) { return core().export_block(data, bytes); }
EXPORT int64_t sf_wire(char* data, size_t bytes, int64_t* id) {
  return status_of([&] { *id = core().wire(data, bytes); });
}
EXPORT void sf_unwire(int64_t id) { core().unwire(id); }
EXPORT void sf_wire_new_blocks(int64_t on) { core().wire_new_blocks(on); }
EXPORT void sf_expose(char* data, size_t bytes) { core().expose(data, bytes); }
EXPORT void sf_watch_file(char* begin, size_t bytes) { core().watch_file({begin, bytes}); }

// These are the callbacks of weak references, which pass themselves last.
EXPORT void sf_disown(int64_t id, void*) { core().disown(id); }
EXPORT void sf_end_export(int64_t id, void*) { core().end_export(id); }
EXPORT void sf_unwatch_file(char* begin, void*) { core().unwatch_file(begin); }

EXPORT void sf_hold(int64_t ticket, char* begin, size_t bytes, Range* held) {
  *held = core().hold(ticket, {begin, bytes});
}
EXPORT void sf_release(int64_t ticket) { core().release(ticket); }
EXPORT int64_t sf_copy_out(char* to, char* from, size_t bytes, int64_t ticket) {
  return core().copy_out(to, {from, bytes}, ticket);
}

EXPORT int64_t sf_release_zero_pages(char* begin, size_t bytes) { return core().release_zero_pages({begin, bytes}); }
EXPORT void sf_allocate_unbacked(int64_t unbacked) { Core::allocate_unbacked(unbacked); }
EXPORT void sf_allocate_zeroed(int64_t zeroed) { Core::allocate_zeroed(zeroed); }

EXPORT int64_t sf_protect(int64_t id) { return core().protect(id); }
EXPORT void sf_unprotect(int64_t id) { core().unprotect(id); }
EXPORT int64_t sf_drop(int64_t id) { return core().drop(id); }
EXPORT int64_t sf_restore(int64_t id, char* from) {
  return status_of([&] { core().restore(id, from); });
}
EXPORT int64_t sf_next_pending_fault(int64_t answered) { return core().next_pending_fault(answered); }
EXPORT int64_t sf_is_faulting(pthread_t thread) { return core().is_faulting(thread); }
EXPORT int64_t sf_pause_main_thread(int64_t paused) { return pause_main_thread(paused); }
EXPORT void sf_stop_fault_server() { core().stop_fault_server(); }

EXPORT int64_t sf_read_through(char* to, char* from, size_t bytes) {
  return status_of([&] { core().read_through(to, {from, bytes}); });
}
EXPORT void sf_split(int64_t id, double from, double to) { core().split(id, from, to); }
EXPORT void sf_merge(int64_t id, double from, double to) { core().merge(id, from, to); }

EXPORT int64_t sf_begin_step() { return core().begin_step(); }
EXPORT int64_t sf_end_step(const BlockRecord** records) {
  last_step = core().end_step();
  *records = last_step.data();
  return static_cast<int64_t>(last_step.size());
}

EXPORT int64_t sf_begin_operator(const Operand* operands, size_t count, int64_t headroom_bytes,
                                 int64_t* ids) {
  bool begun = true;
  const int64_t status =
      status_of([&] { begun = core().begin_operator(operands, count, headroom_bytes, ids); });
  return begun ? status : kProtected;
}
EXPORT void sf_end_operator(Outcome* outcome, Created* created, size_t capacity, int64_t is_counted) {
  *outcome = core().end_operator(created, capacity, is_counted);
}
