// The kernel's virtual-memory calls, in the few forms that the core needs.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <utility>
#include <vector>

namespace snugfit {

constexpr size_t MiB = size_t{1} << 20;

// The unit in which memory moves, whatever the page size.
constexpr size_t kFrameBytes = 2 * MiB;

constexpr size_t round_down(size_t n, size_t unit) { return n / unit * unit; }
constexpr size_t round_up(size_t n, size_t unit) { return round_down(n + unit - 1, unit); }

struct Range {
  char* begin = nullptr;
  size_t bytes = 0;
  char* end() const { return begin + bytes; }
};

double now_seconds();

namespace pages {

size_t page_bytes();

// The whole pages in a range.
Range inside(Range range);

// Inaccessible address space, on a frame boundary if it can hold a frame. Null on failure.
char* reserve(size_t bytes);

// New private memory, faulted in so that resident memory counts it at once. Null on failure.
char* create(size_t bytes);

void destroy(Range range);

// The same, reusing the pages of a shorter range, which is gone afterwards.
char* grow(Range range, size_t bytes);

// Or else unmapping a part of the frame would free none of it until memory is short.
void split_huge_page(char* frame);

// Moves the pages of `from`, which lies in one mapping, over `to` in one atomic step.
bool move(Range from, char* to);

// Takes the pages from under `range` and returns their new address, or null where the kernel
// cannot. The range stays reserved, and inaccessible, so no other mapping can land in it.
char* detach(Range range);

// The same for several frames, each in one mapping. On failure their contents may be lost.
char* detach_frames(Range range);

// Moves the pages of `from` over `to`, and leaves `from` reserved. Where the kernel cannot do
// that, it copies them. `from` must be read-only, and `to` will be.
bool hand_over(Range from, char* to);

bool allow_writes(Range range);
bool forbid_writes(Range range);
bool map_file(Range range, int fd, int64_t offset, bool shared, bool writable);
bool map_zeros(Range range);
bool map_nothing(Range range);  // every access faults

// Maps a file privately, so that an access reads one page of it and no more.
bool map_file_on_demand(Range range, int fd, int64_t offset);

// Untouched memory that never gets huge pages, so that only what is written takes room.
char* create_sparse(size_t bytes);

// Has the kernel read whatever file is mapped there in one request, not a fault at a time.
void read_ahead(Range range);

// Unmaps the pages of a shared file mapping. Their contents stay in the file.
void unmap_shared_pages(Range range);

// Gives back the pages of private memory whose contents nobody needs.
void discard(Range range);

// Asks the kernel to reclaim what it can. Never loses data, whatever is mapped there.
void reclaim(Range range);

// Reclaims the pages of every mapped data file. Programs and libraries are left alone.
void reclaim_data_files();

}  // namespace pages

// What the kernel reports of this process's memory. Safe to share between threads.
class MemoryGauge {
 public:
  struct Reading {
    int64_t resident_bytes;
    int64_t mapped_bytes;  // the part of it that files and shared memory back
  };

  bool open();
  void close();
  Reading read() const;

  // Memory that the process holds through a driver, and that the kernel leaves out of its count.
  void set_uncounted(int64_t bytes) { uncounted_bytes_ = bytes; }

  // Unmaps the never-written pages of a private file mapping, and says whether written ones
  // remain. Writers fault for a moment, so the caller must hold the fault handler's lock.
  bool drop_unwritten_pages(Range range, bool writable) const;

  // The same for a mapping that nobody can write.
  void drop_file_pages(Range range) const;  // it calls no malloc

  // Of a short range: the resident bytes that no file backs, and are this process's alone or not.
  // These two call no malloc.
  std::pair<size_t, size_t> anonymous_bytes(Range range) const;
  bool is_resident(char* address) const;

  // Whether a private mapping has pages of its own. True if that cannot be told.
  bool has_written_pages(Range range) const;

 private:
  bool load_entries(Range range, uint64_t* entries) const;
  bool load_entries(Range range, std::vector<uint64_t>& entries) const;

  int statm_ = -1;
  int pagemap_ = -1;
  std::atomic<int64_t> uncounted_bytes_{0};
};

}  // namespace snugfit
