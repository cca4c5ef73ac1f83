// Weights that are still as their file has them leave memory for free, and are read from it again.
#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include "core.h"

namespace snugfit {

std::shared_ptr<SourceFile> SourceFile::share(int fd) {
  static auto& files = *new std::map<std::pair<dev_t, ino_t>, std::weak_ptr<SourceFile>>;
  struct stat status;
  if (fstat(fd, &status) != 0) return nullptr;
  std::weak_ptr<SourceFile>& known = files[{status.st_dev, status.st_ino}];
  if (auto file = known.lock()) return file;
  const int own = fcntl(fd, F_DUPFD_CLOEXEC, 0);
  const auto file = own < 0 ? nullptr : std::make_shared<SourceFile>(own);
  known = file;
  return file;
}

SourceFile::SourceFile(int fd) : fd_(fd), direct_(fcntl(fd, F_SETFL, O_DIRECT) == 0) {}

SourceFile::~SourceFile() { close(fd_); }

bool SourceFile::read(Range to, int64_t offset) const {
  const bool whole = pread(fd_, to.begin, to.bytes, offset) == static_cast<ssize_t>(to.bytes);
  if (!direct_) posix_fadvise(fd_, offset, static_cast<off_t>(to.bytes), POSIX_FADV_DONTNEED);
  return whole;
}

void Core::set_source(int64_t id, int fd, int64_t offset) {
  Lock lock(mutex_);
  Block* block = find(id);
  if (!block || !(block->source = SourceFile::share(fd))) return;
  block->source_offset = offset + (block->range.begin - static_cast<char*>(block->data));
  for (VTensor& part : block->parts) part.in_source = part.place == Place::File && !part.maps_swap;
}

// Writes through the mapping show only in the page tables, so the part must be closed to them.
bool Core::can_reread(const VTensor& part) {
  return part.in_source && !gauge_.has_written_pages(part.range);
}

int64_t Core::source_offset(const VTensor& part) {
  return part.block->source_offset + (part.range.begin - part.block->range.begin);
}

bool Core::map_source(const VTensor& part) {
  const int fd = part.block->source->fd();
  return pages::map_file(part.range, fd, source_offset(part), false, !part.closed());
}

}  // namespace snugfit
