#include "confinement.h"

#include <dirent.h>
#include <fcntl.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <signal.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <cerrno>
#include <cstddef>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <vector>

namespace snugfit {
namespace {

// clang-format off
constexpr uint32_t kHarmlessCalls[] = {
    SYS_read, SYS_pread64, SYS_lseek, SYS_write, SYS_writev, SYS_close,
    SYS_fstat, SYS_newfstatat, SYS_statx, SYS_getdents64, SYS_getcwd, SYS_readlinkat,
    SYS_brk, SYS_mmap, SYS_mremap, SYS_munmap, SYS_mprotect, SYS_madvise,
    SYS_futex, SYS_rt_sigaction, SYS_rt_sigprocmask, SYS_rt_sigreturn, SYS_sched_getaffinity,
    SYS_clock_gettime, SYS_getrandom, SYS_getrusage, SYS_getpid, SYS_gettid, SYS_getuid, SYS_uname,
    SYS_exit, SYS_exit_group,
#ifdef SYS_stat
    SYS_stat, SYS_lstat, SYS_readlink,
#endif
};
// clang-format on

// Even reading would move an offset that the parent shares, or take a worker's batch.
bool disconnect_files(int kept_fd) {
  const int null = open("/dev/null", O_RDWR);
  DIR* const folder = opendir("/proc/self/fd");
  bool is_done = null >= 0 && folder;
  for (const dirent* entry; is_done && (entry = readdir(folder));) {
    const int fd = atoi(entry->d_name);
    if (fd != kept_fd && fd != dirfd(folder)) is_done = dup2(null, fd) == fd;
  }
  if (folder) closedir(folder);
  return is_done;
}

bool close_shared_memory() {
  FILE* const maps = fopen("/proc/self/maps", "re");
  bool is_done = maps;
  unsigned long begin, end;
  for (char mode[5]; is_done && fscanf(maps, "%lx-%lx %4s%*[^\n]", &begin, &end, mode) == 3;) {
    if (mode[1] == 'w' && mode[3] == 's') {
      is_done = mprotect(reinterpret_cast<void*>(begin), end - begin, PROT_READ) == 0;
    }
  }
  if (maps) fclose(maps);
  return is_done;
}

bool refuse_other_calls() {
  const sock_filter allow = BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW);
  std::vector<sock_filter> code{BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(seccomp_data, nr))};
  for (uint32_t call : kHarmlessCalls) {
    code.insert(code.end(), {BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, call, 0, 1), allow});
  }
  code.insert(code.end(),
              {BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_openat, 0, 3),
               BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(seccomp_data, args[2])),
               BPF_JUMP(BPF_JMP | BPF_JSET | BPF_K, O_ACCMODE | O_CREAT | O_TRUNC, 1, 0), allow,
               BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | EPERM)});
  const sock_fprog program{static_cast<unsigned short>(code.size()), code.data()};
  return prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) == 0 &&
         prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &program) == 0;
}

}  // namespace

// A crash must leave no core file either.
bool confine(int kept_fd) {
  const rlimit none{0, 0};
  return prctl(PR_SET_PDEATHSIG, SIGKILL) == 0 && setrlimit(RLIMIT_CORE, &none) == 0 &&
         disconnect_files(kept_fd) && close_shared_memory() && refuse_other_calls();
}

}  // namespace snugfit
