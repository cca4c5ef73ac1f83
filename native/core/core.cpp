// Starting, stopping and forking.
#include "core.h"

#include <signal.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <cerrno>

#include "faults.h"

namespace snugfit {
namespace {

constexpr int kTransferThreads = 2;

// The core's threads run for microseconds and must not queue behind a matrix product. From Linux
// 6.12 a short time slice gets them that without privileges; older kernels ignore the request.
void ask_for_short_slices() {
  struct {
    uint32_t size, policy;
    uint64_t flags;
    int32_t nice;
    uint32_t priority;
    uint64_t slice_nanoseconds, deadline, period;
  } attributes{};
  if (syscall(SYS_sched_getattr, 0, &attributes, sizeof attributes, 0) != 0) return;
  attributes.slice_nanoseconds = 100'000;
  syscall(SYS_sched_setattr, 0, &attributes, 0);
}

}  // namespace

Core& Core::instance() {
  static Core* const core = new Core;
  return *core;
}

Core::Core() {
  pthread_atfork([] { instance().before_fork(); }, [] { instance().after_fork_in_parent(); },
                 [] { instance().after_fork_in_child(); });
}

int Core::start(const Settings& settings, const std::string& swap_directory) {
  Lock lock(mutex_);
  if (running_) return EBUSY;
  if (const int error = swap_.open(swap_directory)) return error;
  if (!gauge_.open()) {
    swap_.close();
    return ENOSYS;
  }
  settings_ = settings;
  const int64_t live_bytes = counters_.live_bytes;
  counters_ = {};
  counters_.live_bytes = counters_.peak_live_bytes = largest_live_bytes_ = live_bytes;
  drive_error_ = 0;
  error_reported_ = false;
  slack_bytes_ = poolable_bytes_ = ceded_bytes_ = cool_above_bytes_ = cool_above_mapped_bytes_ = 0;
  drops_ = {};
  allocations_held_ = avoids_writes_ = fault_server_stopped_ = false;
  first_step_ = steps_ + 1;
  drop_private_file_pages();  // of an earlier run's tensors
  mapped_floor_ = gauge_.read().mapped_bytes;
  smallest_bytes_ = static_cast<size_t>(settings.smallest_bytes);
  running_ = true;
  for (int i = 0; i < kTransferThreads; ++i) spawn(&Core::serve_transfers);
  spawn(&Core::watch);
  if (threads_.size() == kTransferThreads + 1) return 0;
  lock.unlock();
  stop();
  return EAGAIN;
}

void Core::stop() {
  Lock lock(mutex_);
  if (!running_) return;
  unpin_all();
  unprotect_all();
  fault_server_stopped_ = true;
  await_savers(lock, nullptr);
  // Let another thread's allocation get the room that it is waiting for.
  progress_.wait(lock, [this] { return waiting_for_room_ == 0; });
  running_ = false;
  alarm_ = nullptr;
  trace_ = {};
  for (auto* queue : {&writes_, &reads_}) {
    while (!queue->empty()) cancel(*queue->front());
  }
  progress_.wait(lock, [this] { return running_writes_ + running_reads_ == 0; });
  for (auto& [end, block] : blocks_) {  // these need take no room, now or later
    for (VTensor& part : block->parts) {
      if (part.clean && part.in_source) release_frame(part);
      if (part.place != Place::Swap) swap_.give_slot(part.slot);
    }
  }
  map_swap_privately();
  swap_.compact();
  close_swap_file();
  // Nobody will tell the core what becomes of adopted memory now.
  std::vector<int64_t> adopted;
  for (const auto& [id, block] : by_id_) {
    if (block->origin != Origin::Pool) adopted.push_back(id);
  }
  for (int64_t id : adopted) {
    if (Block* block = find(id)) remove_block(lock, *block, true);
  }
  pool_.shrink(pool_.bytes());
  gauge_.close();
  const std::vector<pthread_t> threads = std::move(threads_);
  threads_.clear();
  lock.unlock();
  for (auto* condition : {&work_, &progress_, &stopping_, &fault_pending_}) condition->notify_all();
  for (pthread_t thread : threads) pthread_join(thread, nullptr);
}

Counters Core::counters() {
  Lock lock(mutex_);
  if (running_) {
    const MemoryGauge::Reading reading = gauge_.read();
    counters_.fixed_bytes = fixed_bytes(reading);
    counters_.heap_bytes = heap_bytes(reading);
  }
  counters_.transfers = static_cast<int64_t>(writes_.size()) + running_writes_ + running_reads_;
  return counters_;
}

int64_t Core::swap_changed_at() {
  Lock lock(mutex_);
  struct stat status{};
  if (swap_.is_open()) fstat(swap_.fd(), &status);
  return status.st_mtim.tv_sec * int64_t{1'000'000'000} + status.st_mtim.tv_nsec;
}

void Core::spawn(void (Core::*body)()) {
  using Body = decltype(body);
  // Signals are for the program's own threads. Faults cannot be blocked usefully.
  sigset_t blocked, before;
  sigfillset(&blocked);
  for (int fault : {SIGSEGV, SIGBUS}) sigdelset(&blocked, fault);
  pthread_sigmask(SIG_SETMASK, &blocked, &before);
  const auto run = [](void* argument) -> void* {
    const std::unique_ptr<Body> body(static_cast<Body*>(argument));
    pthread_setname_np(pthread_self(), "snugfit");
    ask_for_short_slices();
    (instance().**body)();
    return nullptr;
  };
  pthread_t thread;
  auto argument = std::make_unique<Body>(body);
  if (pthread_create(&thread, nullptr, run, argument.get()) == 0) {
    argument.release();
    threads_.push_back(thread);
  }
  pthread_sigmask(SIG_SETMASK, &before, nullptr);
}

// From here on no write to a swapped part reaches the file. No transfer may be running.
void Core::map_swap_privately() {
  for (auto& [end, block] : blocks_) {
    for (VTensor& part : block->parts) {
      if (part.place != Place::Swap) continue;
      pages::map_file(part.range, swap_.fd(), part.slot, false, !part.closed());
      set_place(part, Place::File);
      note_private_mapping(part);
    }
  }
}

// Leaves every tensor as ordinary private memory that needs neither threads nor a fault handler.
// The kernel deletes the file when its last mapping, in any process, is gone.
void Core::close_swap_file() {
  for (auto& [end, block] : blocks_) {
    for (VTensor& part : block->parts) {
      mark_dirty(part);
      part.slot = part.mapped_slot = kNoSlot;
    }
  }
  swap_.close();
}

// Returns with the lock held, so the child copies a state that no thread is changing. It writes
// nothing: the child borrows the slots, and the parent takes a new one for a part that changes.
void Core::before_fork() {
  Lock lock(mutex_);
  progress_.wait(lock, [this] { return running_writes_ + running_reads_ == 0; });
  map_swap_privately();
  // Frames shared with the child would be copied, page by page, when they are reused.
  pool_.shrink(pool_.bytes());
  std::vector<int64_t> slots;
  for (auto& [end, block] : blocks_) {
    for (VTensor& part : block->parts) {
      part.reusable = false;
      part.inherited |= part.place == Place::Memory && !part.clean;
      if (part.mapped_slot != kNoSlot) slots.push_back(part.mapped_slot);
      if (part.clean && !part.in_source) slots.push_back(part.slot);
    }
  }
  swap_.lend_to_child(std::move(slots));
  lock.release();
}

void Core::after_fork_in_parent() {
  swap_.after_fork();
  mutex_.unlock();
}

// The child has none of the threads, so it gets a stopped core.
void Core::after_fork_in_child() {
  for (auto* condition : {&work_, &progress_, &stopping_, &fault_pending_}) {
    new (condition) std::condition_variable;
  }
  running_ = false;
  alarm_ = nullptr;
  waiting_for_room_ = outside_allocations_ = 0;
  operator_.fetching = false;
  threads_.clear();
  trace_ = {};
  unpin_all();
  forget_holds();
  pending_faults_.clear();
  faulting_threads_.clear();
  fault_server_stopped_ = true;
  unprotect_all();
  for (auto* queue : {&writes_, &reads_}) {
    while (!queue->empty()) cancel(*queue->front());
  }
  // A frame that the child keeps is not freed when the parent evicts it.
  for (auto& [end, block] : blocks_) {
    for (VTensor& part : block->parts) {
      part.inherited = false;
      if (part.clean) release_frame(part);
    }
  }
  close_swap_file();
  gauge_.close();
  mutex_.unlock();
}

}  // namespace snugfit
