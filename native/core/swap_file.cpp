#include "swap_file.h"

#include <fcntl.h>
#include <unistd.h>

#include <cerrno>
#include <cstdlib>

namespace snugfit {
namespace {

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
  Slots& slots = free_slots_[size_class(bytes)];
  if (slots.empty()) {
    slots.push(end_);
    end_ += static_cast<int64_t>(kFrameBytes);
  }
  const int64_t slot = slots.top();
  slots.pop();
  return slot;
}

void SwapFile::give_slot(int64_t slot, size_t bytes) { free_slots_[size_class(bytes)].push(slot); }

int SwapFile::write(Range from, int64_t slot) const {
  if (const int error = transfer_all(pwrite, fd_, from, slot)) return error;
  if (direct_) return 0;
  if (fdatasync(fd_) != 0) return errno;
  posix_fadvise(fd_, slot, kFrameBytes, POSIX_FADV_DONTNEED);
  return 0;
}

int SwapFile::read(Range to, int64_t slot) const {
  // A direct read first flushes whatever was written to the slot through its mapping.
  const int error = transfer_all(pread, fd_, to, slot);
  if (!direct_) uncache(fd_);  // with what the kernel read ahead
  return error;
}

void SwapFile::uncache(int fd) { posix_fadvise(fd, 0, 0, POSIX_FADV_DONTNEED); }

void SwapFile::compact() const {
  if (end_ == 0) return;
  for (auto [size, slots] : free_slots_) {
    for (; !slots.empty(); slots.pop()) {
      fallocate(fd_, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, slots.top(), kFrameBytes);
    }
  }
  fdatasync(fd_);
  uncache(fd_);
}

}  // namespace snugfit
