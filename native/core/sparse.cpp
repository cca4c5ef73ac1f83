// Ranges that need no frames: those that are nearly all zeros, and those not yet filled.
//
// Untouched anonymous memory reads as zeros from one page that the kernel shares and does not
// count. So these ranges need neither the drive nor a fault handler.
#include <algorithm>
#include <cstring>

#include "core.h"

namespace snugfit {
namespace {

// A part's zero pages are released if at most one page in so many holds anything.
constexpr size_t kMinGain = 4;

thread_local bool unbacked_allocations = false, zeroed_allocations = false;

bool is_zero(Range range) {
  return range.begin[0] == 0 && memcmp(range.begin, range.begin + 1, range.bytes - 1) == 0;
}

}  // namespace

// Frees the frames of the parts inside this range that are mostly zeros. Returns the bytes freed.
int64_t Core::release_zero_pages(Range range) {
  int64_t freed_bytes = 0;
  for (char* cursor = range.begin; cursor < range.end();) {
    Lock lock(mutex_);  // taken for each part, so that the watchdog gets its turn
    VTensor* part = part_at(cursor);
    if (!running_ || !part || part->block->origin != Origin::Pool) break;
    cursor = part->range.end();
    const int64_t before = part->block->zero_bytes;
    if (release_zero_pages(*part)) freed_bytes += part->block->zero_bytes - before;
  }
  return freed_bytes;
}

bool Core::release_zero_pages(VTensor& part) {
  const bool at_rest = part.place == Place::Memory && part.move == Move::None && !part.pinned;
  if (!at_rest || part.closed() || part.holds || part.block->exports) return false;
  claim_faults();
  if (!pages::forbid_writes(part.range)) return false;

  const size_t page = static_cast<size_t>(settings_.page_bytes);
  std::vector<size_t> used;
  const auto worthwhile = [&] { return used.size() * page * kMinGain <= part.range.bytes; };
  for (size_t offset = 0; offset < part.range.bytes && worthwhile(); offset += page) {
    if (!is_zero({part.range.begin + offset, page})) used.push_back(offset);
  }
  const Range sparse{worthwhile() ? pages::create_sparse(part.range.bytes) : nullptr,
                     part.range.bytes};
  if (!sparse.begin) {
    reopen(part);
    return false;
  }
  for (size_t offset : used) memcpy(sparse.begin + offset, part.range.begin + offset, page);
  if (replace_frame(part, Place::Sparse, [&] { return pages::move(sparse, part.range.begin); })) {
    pages::destroy(sparse);
    return false;
  }
  part.block->zero_bytes += static_cast<int64_t>(part.range.bytes - used.size() * page);
  return true;
}

// In a dry run only sizes and times matter, so a part leaves by becoming zeros.
int Core::forget(VTensor& part) {
  const int error = replace_frame(part, Place::Sparse, [&] {
    return pages::map_zeros(part.range) && (!part.closed() || pages::forbid_writes(part.range));
  });
  if (!error) counters_.evicted_bytes += static_cast<int64_t>(part.range.bytes);
  return error;
}

// Fills the frame that a Sparse part is about to get. The part is closed to writers.
void Core::copy_sparse(const VTensor& part, Range frame) const {
  if (gauge_.has_written_pages(part.range)) {
    memcpy(frame.begin, part.range.begin, frame.bytes);
  } else if (!part.unbacked) {
    memset(frame.begin, 0, frame.bytes);
  }
}

// The result of a tiled operator starts unbacked, and gets its frames as the tiles are written.
void Core::allocate_unbacked(bool unbacked) { unbacked_allocations = unbacked; }
bool Core::allocates_unbacked() { return unbacked_allocations; }

// What an operator leaves untouched can then be released. A reused frame holds anything.
void Core::allocate_zeroed(bool zeroed) { zeroed_allocations = zeroed; }
bool Core::allocates_zeroed() { return zeroed_allocations; }

char* Core::add_unbacked_block(size_t bytes) {
  char* data = pages::create_sparse(bytes);
  if (!data) throw OutOfMemory{ENOMEM, 0};
  for (VTensor& part : add_block(data, {data, bytes}, Origin::Pool).parts) {
    set_place(part, Place::Sparse);
    part.unbacked = true;
  }
  return data;
}

}  // namespace snugfit
