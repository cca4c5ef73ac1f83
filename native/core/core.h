// The memory core: it backs torch's tensors with frames and keeps the process within its budget.
//
// One lock guards all state. It is never held during a transfer, and the core never touches a
// tensor's bytes or calls Python while holding it, so the fault handler may take it.
#pragma once

#include <pthread.h>

#include <array>
#include <atomic>
#include <cerrno>
#include <condition_variable>
#include <map>
#include <memory>
#include <mutex>
#include <set>
#include <string>
#include <unordered_map>
#include <utility>

#include "faults.h"
#include "frame_pool.h"
#include "swap_file.h"
#include "vtensor.h"

namespace snugfit {

// These records cross into Python. `snugfit/memory/cpu/core.py` mirrors them.

struct Settings {
  int64_t limit_bytes;             // no allocation takes resident memory past this
  int64_t page_bytes;              // a multiple of the kernel's
  int64_t smallest_bytes;          // smaller tensors stay on the heap, and never move
  int64_t max_mappings;            // past this many, tensors of up to half a frame share slabs
  int64_t drive_bytes_per_second;  // imitates a slower drive, if not 0
  int64_t jitter_microseconds;     // for tests: delays transfers at random, and poisons frames
  int64_t forgetful;               // for dry runs: what would be written is zeroed instead
};

struct Counters {
  int64_t written_bytes, read_bytes, evicted_bytes;
  int64_t live_bytes;              // of all blocks, wherever they are
  int64_t peak_live_bytes;         // since the step began
  int64_t fixed_bytes;             // resident memory outside blocks and the pool
  int64_t peak_fixed_bytes;        // between the operators of the step
  int64_t heap_bytes;              // the part of `fixed_bytes` that no file backs
  int64_t reread_bytes;            // from the files that weights are mapped from
  int64_t transfers;               // writes that are queued, and transfers that are running
  int64_t largest_operator_bytes;  // its operands and what it allocated
  double write_seconds, read_seconds, stall_seconds;
};

struct Operand {
  char* begin;
  int64_t bytes;
  int64_t written;
};

struct Outcome {
  int64_t workspace_bytes;  // the peak of what the operator allocated, less what outlived it
  int64_t hidden_bytes;     // the peak of what it took without the allocator
  int64_t created;          // how many blocks outlived it
  int64_t exported;         // whether code outside torch can write to an operand
};

struct Created {
  int64_t id;
  char* data;
};

struct BlockRecord {
  int64_t id, bytes;
  int64_t last_index;  // how many of the step's operators ended before it was freed, or -1
  int64_t older;       // whether it was there before the step
  int64_t in_file;     // whether a model's file has its bytes
  int64_t changing;    // whether it is new or rewritten every so many steps
};

struct Parking {
  int64_t written_bytes;
  int64_t shared_bytes;  // left in memory, since a fork has the same pages
};

// What the fault server is asked when cold memory is to leave.
constexpr int64_t kCoolingRequest = INT64_MIN;

// Thrown when there is no room. `error` is the drive's errno, or 0 if the budget is the cause.
struct OutOfMemory {
  int error;
  int64_t needed_bytes;
  bool repeated = false;  // the same drive error has been thrown before
};

class Core {
 public:
  // Never destroyed: tensors outlive every runtime, and may be freed during exit.
  static Core& instance();

  // core.cpp
  int start(const Settings& settings, const std::string& swap_directory);
  void stop();
  Counters counters();
  // Counts the parts that have been told to leave. Python reads it without the lock.
  const std::atomic<int64_t>* evictions() { return &evictions_; }
  int64_t swap_changed_at();  // in nanoseconds. A write through a mapping changes it too

  // blocks.cpp
  void* allocate(size_t bytes);  // null if the tensor belongs on the heap
  bool deallocate(void* data);   // false if the heap must free it
  int64_t adopt(char* data, size_t bytes, Origin origin);
  void disown(int64_t id);
  void disown_at(char* data, size_t bytes);
  int64_t export_block(char* data, size_t bytes);
  void end_export(int64_t id);
  void expose(char* data, size_t bytes);

  // wires.cpp
  int64_t wire(char* data, size_t bytes);
  void unwire(int64_t id);
  void wire_new_blocks(bool on);  // of any thread, until each such call has been undone

  // operators.cpp
  void begin_step();
  void end_step();
  void begin_trace();
  std::vector<BlockRecord> end_trace();  // every block that has existed since it began
  bool begin_operator(const Operand* operands, size_t count, int64_t headroom_bytes, int64_t* ids);
  Outcome end_operator(Created* created, size_t capacity, bool is_counted);
  bool is_calling_from_operator();
  void reserve(size_t bytes);

  // transfers.cpp. Both start moving the part of a block between two fractions of its length.
  void split(int64_t id, double from, double to);
  void merge(int64_t id, double from, double to);
  bool resolve_fault(char* address);
  void read_through(char* to, Range from);

  // room.cpp
  void set_slack(int64_t bytes, int64_t poolable_bytes);
  void avoid_writes(bool on);  // whether to use up the slack before writing
  void set_limit(int64_t bytes);
  void cede(int64_t bytes);
  void set_uncounted(int64_t bytes) { gauge_.set_uncounted(bytes); }
  void demote(Range range);  // its block is the first to go
  void make_room(size_t bytes);
  bool make_room_cleanly(int64_t bytes);
  void minimize_fixed_bytes();
  void hold_allocations(bool held) { allocations_held_ = held; }
  bool holds_allocations() const { return allocations_held_ && running_; }
  using Alarm = void (*)();
  void set_alarm(Alarm alarm);  // called, with the lock held, for as long as memory is short

  // mapped_pages.cpp
  void watch_file(Range range);
  void unwatch_file(char* begin);

  // cold.cpp
  void cool_above(int64_t heap_bytes);  // from which a shortage asks for cooling. 0 for never
  void cool_above_mapped(int64_t mapped_bytes);
  void drop_library_pages();
  void drop_parked_pages();
  Parking park_heap(const char* directory, int64_t max_bytes);
  bool is_parked_file(ino_t inode);

  // sources.cpp
  void set_source(int64_t id, int fd, int64_t offset);  // of the storage's first byte

  // sparse.cpp
  int64_t release_zero_pages(Range range);
  static void allocate_unbacked(bool unbacked);  // for the calling thread
  static void allocate_zeroed(bool zeroed);      // likewise

  // protection.cpp
  bool protect(int64_t id);
  void unprotect(int64_t id);  // every block, if it is 0
  bool drop(int64_t id);
  bool donate(int64_t id, int64_t heir_id);
  int64_t block_at(char* data, size_t bytes);
  void restore(int64_t id, char* from);
  bool is_protected(char* address);
  bool request_access(char* address);
  void request_drops(bool on);  // before an allocation of the calling thread causes a write
  int64_t next_pending_fault(int64_t answered);
  void stop_fault_server();
  bool is_faulting(pthread_t thread);  // any thread, if it is 0

  // holds.cpp. The caller chooses the tickets, which are not 0.
  Range hold(int64_t ticket, Range range);
  void release(int64_t ticket);
  bool copy_out(char* to, Range from, int64_t ticket);

 private:
  using Lock = std::unique_lock<std::mutex>;
  Core();

  // core.cpp
  void spawn(void (Core::*body)());
  void map_swap_privately();
  void close_swap_file();
  void before_fork();
  void after_fork_in_parent();
  void after_fork_in_child();

  // blocks.cpp
  Block& add_block(void* data, Range range, Origin origin);
  void remove_block(Lock& lock, Block& block, bool keep_contents);
  char* assemble_patiently(Lock& lock, size_t bytes);
  char* assemble(Lock& lock, size_t bytes);
  bool is_in_operator() const;
  Block* overlapping(char* begin, size_t bytes);
  Block* find(char* begin, size_t bytes);
  Block* find(int64_t id);
  VTensor* part_at(char* address);
  void touch(Block& block);
  std::atomic<int>& adoption_count(void* data);

  // slabs.cpp
  char* allocate_in_slab(Lock& lock, size_t bytes);

  // wires.cpp
  void add_wire(Block& block);
  void remove_wire(int64_t id);

  // operators.cpp
  void unpin_all();
  bool is_changing(const Block& block) const;
  BlockRecord record_of(const Block& block, int64_t last_index) const;

  // transfers.cpp
  void evict(VTensor& part);
  void fetch_now(Lock& lock, const std::vector<VTensor*>& parts);
  void enqueue(VTensor& part, bool urgent);
  void cancel(VTensor& part);
  void settle(Lock& lock, Block& block);
  void mark_dirty(VTensor& part);
  void reopen(VTensor& part);
  void set_place(VTensor& part, Place place);
  int release_frame(VTensor& part);
  void note_private_mapping(VTensor& part);
  void note_new_mapping(VTensor& part);
  template <typename Map>
  int replace_frame(VTensor& part, Place place, Map map);
  void recycle(Range frames);
  void serve_transfers();
  void uncache_swap(Lock& lock);
  VTensor* next_transfer();
  int write_out(Lock& lock, VTensor& part);
  int read_in(Lock& lock, VTensor& part);
  template <typename Transfer>
  int run_unlocked(Lock& lock, const VTensor& part, Transfer transfer);
  void account_drive_time();

  // room.cpp
  char* salloc(Lock& lock, size_t bytes, size_t still_to_come);
  char* try_salloc(size_t bytes);
  void make_room(Lock& lock, size_t bytes);
  bool free_some(Lock& lock, int64_t wanted_bytes);
  enum class Victims { Clean, Unexported, Settled, Exported, Inherited };
  bool is_kept_by_fork(VTensor& part);
  bool evict_oldest(int64_t wanted_bytes, Victims victims);
  bool free_without_writing(Lock& lock, int64_t wanted_bytes);
  void await_room(Lock& lock, bool all_writes);
  bool trim_heap();
  void wait_for_drive(Lock& lock);
  void require_fit(Lock& lock, size_t bytes);
  void minimize_fixed_bytes(Lock& lock);
  void require_room_below_limit(size_t bytes, size_t still_to_come);
  [[noreturn]] void report_drive_error();
  int64_t excess_bytes();
  int64_t target_bytes() const;
  int64_t fixed_bytes(MemoryGauge::Reading reading);
  void watch();

  // mapped_pages.cpp
  bool drop_mapped_pages();
  void drop_swap_pages();
  void drop_private_file_pages();
  void drop_unwritten_pages(Block& block);
  bool drop_unwritten_pages(Range range, bool writable);
  void drop_pages_read(Range range);
  void expect_faults(Range range);

  // cold.cpp
  int64_t heap_bytes(MemoryGauge::Reading reading) const;
  bool request_cooling(Lock& lock);
  void forget_fixed_peak();

  // sources.cpp
  bool can_reread(const VTensor& part);
  static int64_t source_offset(const VTensor& part);
  static bool map_source(const VTensor& part);

  // sparse.cpp
  static bool allocates_unbacked();
  static bool allocates_zeroed();
  char* add_unbacked_block(size_t bytes);
  bool release_zero_pages(VTensor& part);
  int forget(VTensor& part);
  void copy_sparse(const VTensor& part, Range frame) const;

  // protection.cpp
  void await_fault_server(Lock& lock, int64_t id);
  bool await_drops(Lock& lock, int64_t wanted_bytes);
  void unprotect(Block& block);
  void unprotect_all();
  void inherit(Block& heir, char* frames);
  void request_access(Lock& lock, char* data, size_t bytes);

  // holds.cpp
  void release(Lock& lock, int64_t ticket);
  void await_guard(Lock& lock, VTensor& part);
  void await_savers(Lock& lock, const Block* block);
  void await_release(Lock& lock, Block& block);
  void leave_copy(Lock& lock, VTensor& part);
  void drop_copy(Lock& lock, VTensor& part);
  void forget_holds();

  std::mutex mutex_;
  std::condition_variable work_;           // wakes the I/O threads
  std::condition_variable progress_;       // a transfer has ended
  std::condition_variable stopping_;       // wakes the watchdog
  std::condition_variable fault_pending_;  // wakes the fault server
  std::vector<pthread_t> threads_;

  // Read without the lock, on the path of small tensors.
  std::atomic<bool> running_{false};
  std::atomic<bool> allocations_held_{false};  // until the drive has write credit again
  std::atomic<int64_t> evictions_{0};
  std::atomic<size_t> smallest_bytes_{0};
  std::atomic<size_t> unchecked_heap_bytes_{0};
  std::array<std::atomic<int>, 4096> adoptions_{};  // by a hash of `Block::data`

  Settings settings_{};
  Counters counters_{};
  MemoryGauge gauge_;
  FramePool pool_;
  SwapFile swap_;

  std::map<char*, std::unique_ptr<Block>> blocks_;  // by the end of their range
  std::unordered_map<int64_t, Block*> by_id_;
  std::list<Block*> recency_;  // the blocks that may have resident parts, longest unused first
  int64_t newest_id_ = 0;
  int64_t open_slab_ = 0;  // the one that is being filled
  int64_t parts_ = 0;
  int64_t held_bytes_ = 0;  // parts in Memory, and frames on their way to one
  int64_t largest_live_bytes_ = 0;
  int outside_allocations_ = 0;  // under way, and not the running operator's

  std::list<VTensor*> writes_, reads_;
  int64_t leaving_bytes_ = 0;  // queued or being written
  int running_writes_ = 0, running_reads_ = 0, waiting_for_room_ = 0;
  int running_copies_ = 0;  // the reads that come from a File, and say nothing of the drive
  double accounted_at_ = 0, drive_free_at_ = 0;
  int drive_error_ = 0;  // of the latest failure; no write starts until it is cleared
  bool error_reported_ = false;

  int64_t slack_bytes_ = 0;     // kept free below the limit, for what cannot be gated
  int64_t poolable_bytes_ = 0;  // of the slack. Spare frames may take it, since they go at once
  int64_t ceded_bytes_ = 0;     // kept free below the slack, for other processes
  bool avoids_writes_ = false;
  int64_t mapped_floor_ = 0;     // mapped pages that could not be dropped: libraries, mostly
  bool swap_is_cached_ = false;  // an I/O thread is to drop it from the page cache
  int64_t fixed_after_trim_ = 0;
  double heap_trimmed_at_ = 0;
  std::map<char*, size_t> watched_files_;
  int64_t cool_above_bytes_ = 0, cool_above_mapped_bytes_ = 0;
  std::vector<ino_t> parked_files_;
  Alarm alarm_ = nullptr;
  uint64_t protection_changes_ = 0;  // counts changes, to tell a passing fault from a real one

  std::unordered_map<int64_t, std::vector<VTensor*>> holds_;  // by ticket
  double copied_out_at_ = 0;                                  // a saver's last sign of life

  int wiring_new_blocks_ = 0;
  std::vector<int64_t> wired_new_blocks_;

  std::set<int64_t> pending_faults_;  // protected blocks that a thread is waiting for
  std::multiset<pthread_t> faulting_threads_;
  bool fault_server_stopped_ = false;
  struct {
    pthread_t thread{};   // whose allocations ask for drops, or 0
    bool futile = false;  // the last request freed nothing, and nothing has changed since
    int64_t count = 0;    // of the blocks dropped
  } drops_;

  int64_t steps_ = 0;       // begun, in this process
  int64_t first_step_ = 1;  // of this run
  struct {
    bool open = false;
    int64_t operators = 0;
    int64_t first_id = 0;
    std::vector<BlockRecord> freed;
  } trace_;

  struct {
    bool open = false;
    bool exported = false;
    bool measured = false;  // whether the kernel's count was read at its start
    bool fetching = false;  // `begin_operator` holds pointers into the pinned blocks
    pthread_t thread{};
    std::vector<int64_t> pinned;  // operands first, then what it allocated
    size_t operands = 0;
    int64_t first_id = 0;
    int64_t operand_bytes = 0, allocated_bytes = 0, peak_allocated_bytes = 0;
    int64_t headroom_bytes = 0, reserved_bytes = 0, fixed_at_start = 0, peak_fixed_bytes = 0;
    int64_t rebacked_bytes = 0;  // of the operands that it writes
  } operator_;
};

// Puts another mapping in the place of a part's frame, which goes to the pool if it can.
template <typename Map>
int Core::replace_frame(VTensor& part, Place place, Map map) {
  claim_faults();
  ++protection_changes_;
  // Saving the frame closes the range for a moment, which a system call would fail on. A saver
  // would be taken for a writer, and wait for itself.
  const bool save_frame =
      part.reusable && !part.block->exports && !part.block->exposed && !part.holds;
  const Range frame{save_frame ? pages::detach(part.range) : nullptr, part.range.bytes};
  if (!map()) {
    const int error = errno;
    if (frame.begin) pages::forbid_writes(frame) && pages::move(frame, part.range.begin);
    part.clean = part.in_source = false;
    reopen(part);
    return error;
  }
  if (frame.begin) recycle(frame);
  part.clean = false;
  note_new_mapping(part);
  set_place(part, place);
  return 0;
}

}  // namespace snugfit
