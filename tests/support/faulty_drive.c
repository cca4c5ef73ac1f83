// Preloaded into a test's process, this makes the drive and the kernel misbehave.
// The test sets `fault` through ctypes.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <stdarg.h>
#include <sys/syscall.h>
#include <unistd.h>

enum { NONE, SHORT_TRANSFERS, FULL, FAILING_READS, NO_DIRECT_IO, NO_UNNAMED_FILES, OLD_KERNEL };
int fault = NONE;
int faults_injected = 0;

#define REAL(name) ((__typeof__(&name))dlsym(RTLD_NEXT, #name))
#define LAST_ARGUMENT(after)         \
  ({                                 \
    va_list list;                    \
    va_start(list, after);           \
    long value = va_arg(list, long); \
    va_end(list);                    \
    value;                           \
  })

static int fail(int error) {
  ++faults_injected;
  errno = error;
  return -1;
}

static int is_swap(int fd) { return fault && (REAL(fcntl)(fd, F_GETFL) & O_DIRECT); }

ssize_t pwrite(int fd, const void *data, size_t bytes, off_t offset) {
  if (is_swap(fd) && fault == FULL) return fail(ENOSPC);
  if (is_swap(fd) && fault == SHORT_TRANSFERS && bytes > 1 << 16) {
    if (++faults_injected % 5 == 0) return fail(EINTR);
    bytes = 1 << 16;
  }
  return REAL(pwrite)(fd, data, bytes, offset);
}

ssize_t pread(int fd, void *data, size_t bytes, off_t offset) {
  if (is_swap(fd) && fault == FAILING_READS) return fail(EIO);
  if (is_swap(fd) && fault == SHORT_TRANSFERS && bytes > 1 << 16) bytes = 1 << 16;
  return REAL(pread)(fd, data, bytes, offset);
}

int fcntl(int fd, int command, ...) {
  const long argument = LAST_ARGUMENT(command);
  if (fault == NO_DIRECT_IO && command == F_SETFL && (argument & O_DIRECT)) return fail(EINVAL);
  return REAL(fcntl)(fd, command, argument);
}

int open(const char *path, int flags, ...) {
  if (fault == NO_UNNAMED_FILES && (flags & O_TMPFILE) == O_TMPFILE) return fail(EOPNOTSUPP);
  return REAL(open)(path, flags, LAST_ARGUMENT(flags));
}

// Linux 5.10 has no MADV_POPULATE_WRITE.
int madvise(void *address, size_t bytes, int advice) {
  if (fault == OLD_KERNEL && advice == 23) return fail(EINVAL);
  return (int)syscall(SYS_madvise, address, bytes, advice);
}
