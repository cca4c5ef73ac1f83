// Cold memory: the libraries' pages and the heap, most of which no step touches.
//
// Both become pages of files that are not mapped in. Those in use come back by page faults, and the
// kernel counts them again. The fault server does the work, since Python has a part in it.
#include <link.h>
#include <sys/stat.h>

#include <algorithm>

#include "core.h"
#include "heap.h"
#include "python.h"
#include "stopped_threads.h"

namespace snugfit {
namespace {

// The heap leaves in pieces of this size, if at least half of one is in memory.
constexpr size_t kPieceBytes = 256 * 1024;
constexpr int64_t kMinParkedBytes = 8 * MiB;

bool park(Range range, const SwapFile& file, int64_t offset) {
  return file.write(range, offset) == 0 && pages::map_file_on_demand(range, file.fd(), offset);
}

}  // namespace

void Core::cool_above(int64_t heap_bytes) {
  Lock lock(mutex_);
  cool_above_bytes_ = heap_bytes;
}

// The same request, for when so many pages of files have come back. 0 means never.
void Core::cool_above_mapped(int64_t mapped_bytes) {
  Lock lock(mutex_);
  cool_above_mapped_bytes_ = mapped_bytes;
}

// Resident memory that is neither a file's nor a tensor's.
int64_t Core::heap_bytes(MemoryGauge::Reading reading) const {
  return reading.resident_bytes - reading.mapped_bytes - held_bytes_ -
         static_cast<int64_t>(pool_.bytes());
}

// When memory is short. An operator waits for the answer, and then this returns true.
bool Core::request_cooling(Lock& lock) {
  if (!cool_above_bytes_ || fault_server_stopped_) return false;
  const bool is_under_way = pending_faults_.count(kCoolingRequest);
  const bool has_returned = cool_above_mapped_bytes_ && mapped_floor_ > cool_above_mapped_bytes_;
  if (!is_under_way && !has_returned && heap_bytes(gauge_.read()) < cool_above_bytes_) return false;
  // The server may be this very thread, or be waiting for it.
  const bool is_server_free = pending_faults_.size() == size_t{is_under_way};
  if (is_in_operator() && is_server_free && !python::holds_gil()) {
    await_fault_server(lock, kCoolingRequest);
    return true;
  }
  pending_faults_.insert(kCoolingRequest);
  fault_pending_.notify_all();
  return false;
}

// The loader's lock keeps each library mapped meanwhile. Constants and code are never written.
void Core::drop_library_pages() {
  const auto drop = [](dl_phdr_info* info, size_t, void* gauge) {
    for (const auto* header = info->dlpi_phdr; header < info->dlpi_phdr + info->dlpi_phnum;
         ++header) {
      if (header->p_type != PT_LOAD || (header->p_flags & PF_W)) continue;
      char* begin = reinterpret_cast<char*>(info->dlpi_addr + header->p_vaddr);
      static_cast<MemoryGauge*>(gauge)->drop_file_pages(pages::inside({begin, header->p_memsz}));
    }
    return 0;
  };
  dl_iterate_phdr(drop, &gauge_);
  Lock lock(mutex_);
  forget_fixed_peak();
}

// Writes the heap to a new file, and maps that privately in its place. The file is never written
// again, so forks may share it. It goes with its last mapping.
Parking Core::park_heap(const char* directory, int64_t max_bytes) {
  Heap heap;  // it takes the loader's lock, which comes before the core's
  Lock lock(mutex_);
  Parking parking{};
  SwapFile file;
  if (!running_ || file.open(directory) != 0) return parking;
  trim_heap();
  {
    const StoppedThreads threads;
    if (threads.are_all_stopped() && !heap.may_be_pinned()) heap.find(gauge_, parked_files_);

    // Calls `take` with each run of pieces that can leave, until that returns false.
    const auto each_run = [&](auto take) {
      parking.shared_bytes = 0;
      for (const Range& range : heap) {
        Range run{range.begin, 0};
        while (run.end() < range.end()) {
          const Range piece{run.end(), std::min<size_t>(kPieceBytes, range.end() - run.end())};
          const auto [own_bytes, shared_bytes] = gauge_.anonymous_bytes(piece);
          parking.shared_bytes += static_cast<int64_t>(shared_bytes);
          const bool leaves = 2 * own_bytes >= piece.bytes && !threads.have_stack_in(piece) &&
                              !overlapping(piece.begin, piece.bytes);
          if (leaves) run.bytes += piece.bytes;
          if (leaves && run.bytes < kFrameBytes && piece.end() < range.end()) continue;
          if (run.bytes && !take(run)) return;
          run = {piece.end(), 0};
        }
      }
    };
    int64_t wanted_bytes = 0;
    each_run([&](Range run) { return (wanted_bytes += run.bytes) < kMinParkedBytes; });
    if (wanted_bytes >= kMinParkedBytes) {
      each_run([&](Range run) {
        const int64_t offset = parking.written_bytes, bytes = static_cast<int64_t>(run.bytes);
        if (offset + bytes > max_bytes || !park(run, file, offset)) return false;
        parking.written_bytes += bytes;
        return true;
      });
    }
  }
  struct stat status{};
  if (parking.written_bytes && fstat(file.fd(), &status) == 0) {
    parked_files_.push_back(status.st_ino);
  }
  file.close();
  forget_fixed_peak();
  return parking;
}

// Of the pages that have come back, those that are unchanged leave again. Nothing is written.
void Core::drop_parked_pages() {
  Heap heap;
  Lock lock(mutex_);
  if (!running_) return;
  {
    const StoppedThreads threads;
    if (threads.are_all_stopped()) heap.find(gauge_, parked_files_);
    for (const Range& range : heap) {
      for (char* begin = range.begin; begin < range.end(); begin += kPieceBytes) {
        const Range piece{begin, std::min<size_t>(kPieceBytes, range.end() - begin)};
        if (!threads.have_stack_in(piece)) gauge_.drop_file_pages(piece);
      }
    }
  }
  forget_fixed_peak();
}

bool Core::is_parked_file(ino_t inode) {
  Lock lock(mutex_);
  return std::count(parked_files_.begin(), parked_files_.end(), inode);
}

// What has left, and what it took to move it, is no part of this step or of its operator.
void Core::forget_fixed_peak() {
  if (!running_) return;
  counters_.peak_fixed_bytes = fixed_after_trim_ = fixed_bytes(gauge_.read());
  operator_.peak_fixed_bytes = operator_.fixed_at_start = counters_.peak_fixed_bytes;
  work_.notify_one();
}

}  // namespace snugfit
