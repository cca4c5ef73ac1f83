#include "swap_file.h"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstdlib>
#include <cstring>

namespace snugfit {
namespace {

constexpr size_t kCopyBytes = kFrameBytes / 4;

size_t size_class(size_t bytes) {
  size_t size = kFrameBytes;
  while (size / 2 >= bytes) size /= 2;
  return size;
}

template <typename Call>
int transfer_all(Call call, int fd, Range range, int64_t offset) {
  for (size_t done = 0; done < range.bytes;) {
    const ssize_t moved =
        call(fd, range.begin + done, range.bytes - done, offset + static_cast<off_t>(done));
    if (moved < 0 && errno == EINTR) continue;
    if (moved < 0) return errno;
    if (moved == 0) return EIO;
    done += static_cast<size_t>(moved);
  }
  return 0;
}

}  // namespace

int SwapFile::open(const std::string& directory) {
  fd_ = ::open(directory.c_str(), O_TMPFILE | O_RDWR | O_EXCL | O_CLOEXEC, 0600);
  if (fd_ < 0) {  // not every file system has unnamed files
    std::string path = directory + "/.snugfit-XXXXXX";
    fd_ = mkostemp(path.data(), O_CLOEXEC);
    if (fd_ < 0) return errno;
    unlink(path.c_str());
  }
  direct_ = fcntl(fd_, F_SETFL, fcntl(fd_, F_GETFL) | O_DIRECT) == 0;
  return 0;
}

void SwapFile::close() {
  if (fd_ >= 0) ::close(fd_);
  *this = SwapFile();
}

int64_t SwapFile::take_slot(size_t bytes) {
  Slots& free = free_slots_[size_class(bytes)];
  if (free.empty()) end_loans();
  if (free.empty()) {
    free.push(static_cast<int64_t>(slots_.size() * kFrameBytes));
    slots_.push_back({size_class(bytes), 0});
  }
  const int64_t slot = free.top();
  free.pop();
  return share_slot(slot);
}

int64_t SwapFile::share_slot(int64_t slot) {
  ++slots_[index_of(slot)].users;
  return slot;
}

void SwapFile::give_slot(int64_t& slot) {
  if (slot == kNoSlot) return;
  Slot& given = slots_[index_of(slot)];
  if (--given.users == 0) free_slots_[given.size_class].push(slot);
  slot = kNoSlot;
}

void SwapFile::lend_to_child(std::vector<int64_t> slots) {
  end_loans();
  if (slots.empty()) return;
  for (int64_t slot : slots) share_slot(slot);
  loans_.emplace_back().slots = std::move(slots);
}

void SwapFile::after_fork() {
  if (!loans_.empty()) loans_.back().child.leave_to_child();
}

void SwapFile::end_loans() {
  loans_.remove_if([this](Loan& loan) {
    if (!loan.child.has_ended()) return false;
    for (int64_t& slot : loan.slots) give_slot(slot);
    return true;
  });
}

int SwapFile::write(Range from, int64_t slot) const {
  if (const int error = transfer_all(pwrite, fd_, from, slot)) return error;
  if (direct_) return 0;
  if (fdatasync(fd_) != 0) return errno;
  posix_fadvise(fd_, slot, kFrameBytes, POSIX_FADV_DONTNEED);
  return 0;
}

int SwapFile::write_copy(Range from, int64_t slot) const {
  const Range buffer{pages::create(kCopyBytes), kCopyBytes};
  if (!buffer.begin) return write(from, slot);
  int error = 0;
  for (size_t done = 0; done < from.bytes && !error; done += kCopyBytes) {
    const size_t bytes = std::min(kCopyBytes, from.bytes - done);
    memcpy(buffer.begin, from.begin + done, bytes);
    error = write({buffer.begin, bytes}, slot + static_cast<int64_t>(done));
  }
  pages::destroy(buffer);
  return error;
}

int SwapFile::read(Range to, int64_t slot) const {
  // A direct read first flushes whatever was written to the slot through its mapping.
  const int error = transfer_all(pread, fd_, to, slot);
  if (!direct_) uncache(fd_);  // with what the kernel read ahead
  return error;
}

void SwapFile::uncache(int fd) { posix_fadvise(fd, 0, 0, POSIX_FADV_DONTNEED); }

void SwapFile::compact() {
  if (slots_.empty()) return;
  end_loans();
  for (auto [size, slots] : free_slots_) {
    for (; !slots.empty(); slots.pop()) {
      fallocate(fd_, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, slots.top(), kFrameBytes);
    }
  }
  fdatasync(fd_);
  uncache(fd_);
}

}  // namespace snugfit
