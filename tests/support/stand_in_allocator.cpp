// Makes torch's CPU tensors behave as a GPU's do under its caching allocator: segments that
// fragment, a cap, out-of-memory errors, and accounts. Freed memory is poisoned at once.
#include <c10/core/CPUAllocator.h>
#include <sys/mman.h>

#include <cstring>
#include <map>
#include <mutex>
#include <set>
#include <vector>

namespace {

constexpr size_t kMiB = 1 << 20, kFrame = 2 * kMiB;

struct Block {
  size_t bytes;
  char* segment;
  bool small;
  int64_t born;  // 0 while it is free
};

struct Accounts {  // as `Usage` has them
  int64_t allocated, reserved, peak_reserved, handed_out, failures;
} accounts;

std::recursive_mutex mutex;
auto& blocks = *new std::map<char*, Block>;  // tensors may die after static destructors
auto* free_blocks = new std::set<std::pair<size_t, char*>>[2];
auto& card = *new std::vector<char*>;  // frames that stay resident, so that their use is unseen
bool is_counted;
int64_t cap, allocations;

size_t round_up(size_t bytes, size_t unit) { return (bytes + unit - 1) / unit * unit; }

char* map_segment(size_t bytes) {
  char* wide = static_cast<char*>(
      mmap(nullptr, bytes + kFrame, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
  char* segment = reinterpret_cast<char*>(round_up(reinterpret_cast<size_t>(wide), kFrame));
  munmap(wide, segment - wide);
  munmap(segment + bytes, wide + kFrame - segment);
  madvise(segment, bytes, MADV_HUGEPAGE);
  return segment;
}

void release_cache() {
  std::lock_guard lock(mutex);
  for (auto at = blocks.begin(); at != blocks.end();) {
    const auto [begin, block] = *at++;
    const bool is_last = at == blocks.end() || at->second.segment != block.segment;
    if (block.born || begin != block.segment || !is_last) continue;
    free_blocks[block.small].erase({block.bytes, begin});
    blocks.erase(begin);
    accounts.reserved -= block.bytes;
    if (is_counted) munmap(begin, block.bytes);
    for (size_t i = 0; !is_counted && i < block.bytes; i += kFrame) card.push_back(begin + i);
  }
}

void reserve_segment(size_t wanted, bool small) {
  const int64_t bytes = small ? kFrame : wanted < 10 * kMiB ? 20 * kMiB : round_up(wanted, kFrame);
  if (accounts.reserved + bytes > cap) release_cache();
  if (accounts.reserved + bytes > cap) {
    ++accounts.failures;
    C10_THROW_ERROR(OutOfMemoryError,
                    c10::str("CUDA out of memory. Tried to allocate ", bytes, " bytes."));
  }
  char* segment = map_segment(bytes);
  for (int64_t i = 0; i < bytes; i += kFrame) {
    if (card.empty()) {
      memset(segment + i, 0xff, kFrame);
      continue;
    }
    mremap(card.back(), kFrame, kFrame, MREMAP_MAYMOVE | MREMAP_FIXED, segment + i);
    card.pop_back();
  }
  accounts.peak_reserved = std::max(accounts.peak_reserved, accounts.reserved += bytes);
  blocks[segment] = {size_t(bytes), segment, small, 0};
  free_blocks[small].insert({bytes, segment});
}

void* take(size_t bytes) {
  std::lock_guard lock(mutex);
  bytes = round_up(bytes, 512);
  const bool small = bytes <= kMiB;
  auto& pool = free_blocks[small];
  if (pool.lower_bound({bytes, nullptr}) == pool.end()) reserve_segment(bytes, small);
  char* begin = pool.extract(pool.lower_bound({bytes, nullptr})).value().second;
  Block& block = blocks[begin];
  if (const size_t rest = block.bytes - bytes; rest > (small ? 0 : kMiB)) {
    blocks[begin + bytes] = {rest, block.segment, small, 0};
    pool.insert({rest, begin + bytes});
    block.bytes = bytes;
  }
  block.born = ++allocations;
  accounts.allocated += block.bytes;
  accounts.handed_out += block.bytes;
  return begin;
}

void give(void* data) {
  std::lock_guard lock(mutex);
  auto at = blocks.find(static_cast<char*>(data));
  if (at == blocks.end()) return;
  memset(data, 0xff, at->second.bytes);
  accounts.allocated -= at->second.bytes;
  at->second.born = 0;
  auto& pool = free_blocks[at->second.small];
  const auto is_joinable = [&](auto other) {
    if (other == blocks.end() || other->second.born) return false;
    return other->second.segment == at->second.segment &&
           pool.erase({other->second.bytes, other->first}) > 0;
  };
  const auto take_in_next = [&] {
    at->second.bytes += std::next(at)->second.bytes;
    blocks.erase(std::next(at));
  };
  if (is_joinable(std::next(at))) take_in_next();
  if (at != blocks.begin() && is_joinable(std::prev(at))) {
    --at;
    take_in_next();
  }
  pool.insert({at->second.bytes, at->first});
}

struct Allocator : c10::Allocator {
  c10::DataPtr allocate(size_t bytes) override {
    void* data = bytes ? take(bytes) : nullptr;
    return {data, data, give, c10::Device(c10::kCPU)};
  }
  c10::DeleterFnPtr raw_deleter() const override { return give; }
  void copy_data(void* to, const void* from, size_t bytes) const override {
    memcpy(to, from, bytes);
  }
};

}  // namespace

extern "C" {

void install(int64_t total_bytes, int64_t counted) {
  cap = total_bytes;
  is_counted = counted;
  c10::SetCPUAllocator(new Allocator, 255);
}

// So that reserving this much later adds nothing to the process's resident memory.
void make_resident(int64_t bytes) {
  for (int64_t i = 0; !is_counted && i < bytes; i += kFrame) {
    card.push_back(static_cast<char*>(memset(map_segment(kFrame), 0xff, kFrame)));
  }
}

void set_cap(int64_t bytes) { cap = bytes; }
void empty_cache() { release_cache(); }
const Accounts* usage() { return &accounts; }
int64_t allocations_so_far() { return allocations; }

// For each block of the large pool: its segment, its address, its size and whether it is used.
int64_t list_blocks(int64_t* out) {
  std::lock_guard lock(mutex);
  const int64_t* first = out;
  for (const auto& [begin, block] : blocks) {
    if (block.small) continue;
    for (char* address : {block.segment, begin}) *out++ = reinterpret_cast<int64_t>(address);
    *out++ = block.bytes;
    *out++ = block.born != 0;
  }
  return (out - first) / 4;
}

// Which allocation this address is part of, or 0.
int64_t born(char* address) {
  std::lock_guard lock(mutex);
  auto at = blocks.upper_bound(address);
  if (at == blocks.begin()) return 0;
  --at;
  return address < at->first + at->second.bytes ? at->second.born : 0;
}
}
