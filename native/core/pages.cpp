#include "pages.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <set>
#include <string>
#include <vector>

namespace snugfit {
namespace {

// Named here because the headers of older distributions lack them.
constexpr int kRemapKeepSource = 4;  // MREMAP_DONTUNMAP, Linux 5.7
constexpr int kCold = 20;            // MADV_COLD, Linux 5.4
constexpr int kPageOut = 21;         // MADV_PAGEOUT, Linux 5.4
constexpr int kPopulateWrite = 23;   // MADV_POPULATE_WRITE, Linux 5.14

constexpr int kReadWrite = PROT_READ | PROT_WRITE;
constexpr int kAnonymous = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;

bool remap(Range from, char* to, int flags) {
  flags |= MREMAP_MAYMOVE | MREMAP_FIXED;
  return syscall(SYS_mremap, from.begin, from.bytes, from.bytes, flags, to) != -1;
}

void populate(Range range) {
  if (madvise(range.begin, range.bytes, kPopulateWrite) == 0) return;
  for (volatile char* page = range.begin; page < range.end(); page += pages::page_bytes())
    *page = 0;
}

// The bits of an entry of /proc/self/pagemap.
constexpr uint64_t kPresent = 1ull << 63, kSwapped = 1ull << 62, kOfFile = 1ull << 61;
constexpr uint64_t kExclusive = 1ull << 56;
bool unwritten(uint64_t entry) { return (entry & kPresent) && (entry & kOfFile); }
bool written(uint64_t entry) { return (entry & (kPresent | kSwapped)) && !(entry & kOfFile); }

}  // namespace

double now_seconds() {
  timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return static_cast<double>(time.tv_sec) + static_cast<double>(time.tv_nsec) * 1e-9;
}

namespace pages {

size_t page_bytes() {
  static const size_t bytes = static_cast<size_t>(sysconf(_SC_PAGESIZE));
  return bytes;
}

Range inside(Range range) {
  const size_t first = round_up(reinterpret_cast<uintptr_t>(range.begin), page_bytes());
  const size_t last = round_down(reinterpret_cast<uintptr_t>(range.end()), page_bytes());
  return {reinterpret_cast<char*>(first), std::max(first, last) - first};
}

char* reserve(size_t bytes) {
  const size_t spare = bytes >= kFrameBytes ? kFrameBytes : 0;
  void* mapped = mmap(nullptr, bytes + spare, PROT_NONE, kAnonymous, -1, 0);
  if (mapped == MAP_FAILED) return nullptr;
  char* first = static_cast<char*>(mapped);
  if (spare == 0) return first;
  const uintptr_t address = reinterpret_cast<uintptr_t>(first);
  const size_t lead = round_up(address, kFrameBytes) - address;
  destroy({first, lead});
  destroy({first + lead + bytes, spare - lead});
  return first + lead;
}

char* create(size_t bytes) {
  const Range range{reserve(bytes), bytes};
  if (!range.begin) return nullptr;
  if (!allow_writes(range)) {
    destroy(range);
    return nullptr;
  }
  if (bytes >= kFrameBytes) madvise(range.begin, bytes, MADV_HUGEPAGE);
  populate(range);
  return range.begin;
}

char* grow(Range range, size_t bytes) {
  void* moved = mremap(range.begin, range.bytes, bytes, MREMAP_MAYMOVE);
  if (moved == MAP_FAILED) {
    destroy(range);
    return create(bytes);
  }
  populate({static_cast<char*>(moved) + range.bytes, bytes - range.bytes});
  return static_cast<char*>(moved);
}

void destroy(Range range) {
  if (range.bytes) munmap(range.begin, range.bytes);
}

// Advice on a part of a huge page makes the kernel split it.
void split_huge_page(char* frame) { madvise(frame, page_bytes(), kCold); }

bool move(Range from, char* to) { return remap(from, to, 0); }

char* detach(Range range) {
  const Range parked{reserve(range.bytes), range.bytes};
  if (!parked.begin) return nullptr;
  // The source would read as zeros once its pages are gone, so close it first.
  if (mprotect(range.begin, range.bytes, PROT_NONE) != 0 ||
      !remap(range, parked.begin, kRemapKeepSource)) {
    destroy(parked);
    return nullptr;
  }
  allow_writes(parked);
  return parked.begin;
}

char* detach_frames(Range range) {
  const Range parked{reserve(range.bytes), range.bytes};
  if (!parked.begin) return nullptr;
  size_t done = 0;
  const auto frame_at = [&](Range whole, size_t offset) {
    return Range{whole.begin + offset, std::min(kFrameBytes, whole.bytes - offset)};
  };
  if (mprotect(range.begin, range.bytes, PROT_NONE) == 0) {
    while (done < range.bytes &&
           remap(frame_at(range, done), parked.begin + done, kRemapKeepSource)) {
      done += kFrameBytes;
    }
  }
  if (done >= range.bytes && allow_writes(parked)) return parked.begin;
  destroy(parked);
  return nullptr;
}

bool hand_over(Range from, char* to) {
  if (remap(from, to, kRemapKeepSource)) return true;
  const Range copy{create(from.bytes), from.bytes};
  if (!copy.begin) return false;
  memcpy(copy.begin, from.begin, from.bytes);
  return forbid_writes(copy) && move(copy, to);
}

bool allow_writes(Range range) { return mprotect(range.begin, range.bytes, kReadWrite) == 0; }

bool forbid_writes(Range range) { return mprotect(range.begin, range.bytes, PROT_READ) == 0; }

bool map_file(Range range, int fd, int64_t offset, bool shared, bool writable) {
  const int flags = MAP_FIXED | MAP_NORESERVE | (shared ? MAP_SHARED : MAP_PRIVATE);
  return mmap(range.begin, range.bytes, writable ? kReadWrite : PROT_READ, flags, fd, offset) !=
         MAP_FAILED;
}

bool map_zeros(Range range) {
  return mmap(range.begin, range.bytes, kReadWrite, kAnonymous | MAP_FIXED, -1, 0) != MAP_FAILED;
}

bool map_nothing(Range range) {
  return mmap(range.begin, range.bytes, PROT_NONE, kAnonymous | MAP_FIXED, -1, 0) != MAP_FAILED;
}

bool map_file_on_demand(Range range, int fd, int64_t offset) {
  void* mapped = mmap(nullptr, range.bytes, kReadWrite, MAP_PRIVATE | MAP_NORESERVE, fd, offset);
  if (mapped == MAP_FAILED) return false;
  const Range spare{static_cast<char*>(mapped), range.bytes};
  if (madvise(spare.begin, spare.bytes, MADV_RANDOM) == 0 && move(spare, range.begin)) return true;
  destroy(spare);
  return false;
}

char* create_sparse(size_t bytes) {
  const Range range{reserve(bytes), bytes};
  if (!range.begin) return nullptr;
  madvise(range.begin, bytes, MADV_NOHUGEPAGE);
  if (allow_writes(range)) return range.begin;
  destroy(range);
  return nullptr;
}

void read_ahead(Range range) {
  const size_t lead = reinterpret_cast<uintptr_t>(range.begin) % page_bytes();
  madvise(range.begin - lead, range.bytes + lead, MADV_WILLNEED);
}

void unmap_shared_pages(Range range) { madvise(range.begin, range.bytes, MADV_DONTNEED); }

void discard(Range range) { madvise(range.begin, range.bytes, MADV_DONTNEED); }

void reclaim(Range range) { madvise(range.begin, range.bytes, kPageOut); }

void reclaim_data_files() {
  FILE* maps = fopen("/proc/self/maps", "re");
  if (!maps) return;
  std::vector<std::pair<unsigned long, Range>> candidates;
  std::set<unsigned long> programs;
  char* line = nullptr;
  size_t capacity = 0;
  while (getline(&line, &capacity, maps) > 0) {
    unsigned long begin, end, inode;
    char mode[5];
    int path = 0;
    if (sscanf(line, "%lx-%lx %4s %*x %*s %lu %n", &begin, &end, mode, &inode, &path) < 4) continue;
    const bool on_a_drive = inode != 0 && strncmp(line + path, "/dev/", 5) != 0;
    if (!on_a_drive || strstr(line + path, "(deleted)")) continue;
    if (mode[2] == 'x') programs.insert(inode);
    candidates.push_back({inode, {reinterpret_cast<char*>(begin), end - begin}});
  }
  free(line);
  fclose(maps);
  for (const auto& [inode, range] : candidates) {
    if (!programs.count(inode)) reclaim(range);
  }
}

}  // namespace pages

bool MemoryGauge::open() {
  statm_ = ::open("/proc/self/statm", O_RDONLY | O_CLOEXEC);
  pagemap_ = ::open("/proc/self/pagemap", O_RDONLY | O_CLOEXEC);
  return statm_ >= 0;
}

void MemoryGauge::close() {
  uncounted_bytes_ = 0;
  for (int* fd : {&statm_, &pagemap_}) {
    if (*fd >= 0) ::close(*fd);
    *fd = -1;
  }
}

MemoryGauge::Reading MemoryGauge::read() const {
  char text[128] = {};
  if (pread(statm_, text, sizeof text - 1, 0) <= 0) return {0, 0};
  char* cursor = text;
  strtoll(cursor, &cursor, 10);  // the size of the address space
  const int64_t page = static_cast<int64_t>(pages::page_bytes());
  const int64_t resident = strtoll(cursor, &cursor, 10);
  const int64_t mapped = strtoll(cursor, &cursor, 10);
  return {resident * page + uncounted_bytes_, mapped * page};
}

bool MemoryGauge::load_entries(Range range, uint64_t* entries) const {
  const size_t page = pages::page_bytes(), bytes = range.bytes / page * sizeof(uint64_t);
  const size_t offset = reinterpret_cast<uintptr_t>(range.begin) / page * sizeof(uint64_t);
  return pread(pagemap_, entries, bytes, static_cast<off_t>(offset)) == static_cast<ssize_t>(bytes);
}

bool MemoryGauge::load_entries(Range range, std::vector<uint64_t>& entries) const {
  entries.resize(range.bytes / pages::page_bytes());
  return load_entries(range, entries.data());
}

std::pair<size_t, size_t> MemoryGauge::anonymous_bytes(Range range) const {
  uint64_t entries[kFrameBytes / 4096];
  size_t own = 0, shared = 0;
  if (range.bytes > kFrameBytes || !load_entries(range, entries)) return {};
  for (size_t i = 0; i < range.bytes / pages::page_bytes(); ++i) {
    if (!(entries[i] & kPresent) || (entries[i] & kOfFile)) continue;
    (entries[i] & kExclusive ? own : shared) += pages::page_bytes();
  }
  return {own, shared};
}

bool MemoryGauge::is_resident(char* address) const {
  uint64_t entry;
  return load_entries({address, pages::page_bytes()}, &entry) && (entry & kPresent);
}

bool MemoryGauge::has_written_pages(Range range) const {
  std::vector<uint64_t> entries;
  return !load_entries(range, entries) || std::any_of(entries.begin(), entries.end(), written);
}

void MemoryGauge::drop_file_pages(Range range) const {
  const size_t page = pages::page_bytes();
  uint64_t entries[kFrameBytes / 4096];
  for (char* begin = range.begin; begin < range.end(); begin += kFrameBytes) {
    const size_t bytes = std::min<size_t>(kFrameBytes, range.end() - begin);
    if (!load_entries({begin, bytes}, entries)) return;
    for (uint64_t *run = entries, *end = entries + bytes / page; run != end;) {
      uint64_t* const stop = std::find_if(run, end, written);
      if (std::any_of(run, stop, unwritten)) {
        madvise(begin + (run - entries) * page, (stop - run) * page, MADV_DONTNEED);
      }
      run = std::find_if_not(stop, end, written);
    }
  }
}

bool MemoryGauge::drop_unwritten_pages(Range range, bool writable) const {
  std::vector<uint64_t> entries;
  if (!load_entries(range, entries)) return true;  // nothing is known, so nothing may be dropped
  if (std::none_of(entries.begin(), entries.end(), unwritten) || !pages::forbid_writes(range)) {
    return std::any_of(entries.begin(), entries.end(), written);
  }
  drop_file_pages(range);  // it looks again: a page may have been written before the range closed
  const bool has_written = has_written_pages(range);
  if (writable) pages::allow_writes(range);
  return has_written;
}

}  // namespace snugfit
