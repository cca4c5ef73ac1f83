#include "heap.h"

#include <dlfcn.h>
#include <fcntl.h>
#include <link.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <string_view>

namespace snugfit {
namespace {

constexpr size_t kTextBytes = 64 * MiB, kMaxRanges = 8192, kMinRangeBytes = 128 * 1024;
constexpr size_t kMaxSearchedBytes = 4096 * MiB;  // a larger mapping is a reservation

// Smaller static data, as of libc, the loader and the core, may be written during the parking.
constexpr size_t kMinStaticBytes = 2 * MiB;

// pymalloc's `pool_header`, as in CPython 3.10 and later on 64 bits.
constexpr size_t kPoolBytes = 16 * 1024, kSizeStep = 16, kSizeClasses = 32;
struct PoolHeader {
  void* count;
  char* free_block;
  void *next, *previous;
  uint32_t arena, size_class, next_offset, max_next_offset;
};

bool is_pool(const char* pool) {
  PoolHeader header;
  memcpy(&header, pool, sizeof header);
  const size_t size = (header.size_class + size_t{1}) * kSizeStep;
  return header.size_class < kSizeClasses && header.max_next_offset == kPoolBytes - size &&
         header.next_offset <= kPoolBytes && header.next_offset % size == sizeof header % size &&
         (!header.free_block || static_cast<size_t>(header.free_block - pool) < kPoolBytes);
}

const void* library_of(const char* symbol) {
  Dl_info info{};
  return dladdr(dlsym(RTLD_DEFAULT, symbol), &info) ? info.dli_fbase : nullptr;
}

const char* skip_fields(const char* text, int count) {
  for (; count; --count) {
    text += strcspn(text, " \n");
    text += strspn(text, " ");
  }
  return text;
}

struct Mapping {
  char *begin, *end;
  bool is_private_data;
  ino_t inode;
  std::string_view name;
};

template <typename Visit>
void each_mapping(const char* line, Visit visit) {
  for (const char* next; (next = strchr(line, '\n')); line = next + 1) {
    char* cursor;
    char* const begin = reinterpret_cast<char*>(strtoull(line, &cursor, 16));
    char* const end = reinterpret_cast<char*>(strtoull(cursor + 1, nullptr, 16));
    const char* name = skip_fields(line, 5);
    visit(Mapping{begin,
                  end,
                  strncmp(skip_fields(line, 1), "rw-p", 4) == 0,
                  strtoull(skip_fields(line, 4), nullptr, 10),
                  {name, static_cast<size_t>(next - name)}});
  }
}

bool starts_with(std::string_view text, std::string_view start) { return !text.rfind(start, 0); }

// A driver, or a ring of asynchronous I/O, can hold pages that no counter shows.
bool may_pin_pages(std::string_view name) {
  if (starts_with(name, "/dev/shm/") || starts_with(name, "/dev/zero")) return false;
  return starts_with(name, "/dev/") || starts_with(name, "anon_inode:") ||
         starts_with(name, "/[aio]") || starts_with(name, "/dmabuf");
}

}  // namespace

Heap::Heap() : text_{pages::create_sparse(kTextBytes), kTextBytes}, ranges_(kMaxRanges) {
  const void* glibc = library_of("gnu_get_libc_version");
  const char* after_name = strrchr(load("/proc/self/stat"), ')');
  if (after_name && glibc && library_of("malloc") == glibc) {  // `start_brk` is field 47
    first_break_ = reinterpret_cast<char*>(strtoull(skip_fields(after_name, 45), nullptr, 10));
  }
  const auto note = [](dl_phdr_info* info, size_t, void* statics) {
    for (const auto* header = info->dlpi_phdr; header < info->dlpi_phdr + info->dlpi_phnum;
         ++header) {
      if (header->p_type == PT_LOAD && (header->p_flags & PF_W) &&
          header->p_memsz >= kMinStaticBytes) {
        char* const begin = reinterpret_cast<char*>(info->dlpi_addr + header->p_vaddr);
        static_cast<std::vector<Range>*>(statics)->push_back({begin, header->p_memsz});
      }
    }
    return 0;
  };
  dl_iterate_phdr(note, &statics_);
}

Heap::~Heap() {
  if (text_.begin) pages::destroy(text_);
}

bool Heap::may_be_pinned() {
  const char* status = load("/proc/self/status");
  for (const char* name : {"\nVmLck:", "\nVmPin:"}) {
    const char* line = strstr(status, name);
    if (!line || strtoull(line + strlen(name), nullptr, 10)) return true;
  }
  bool is_found = false;
  each_mapping(load("/proc/self/maps"),
               [&](const Mapping& mapping) { is_found |= may_pin_pages(mapping.name); });
  return is_found;
}

void Heap::find(const MemoryGauge& gauge, const std::vector<ino_t>& files) {
  char* const last_break = reinterpret_cast<char*>(syscall(SYS_brk, 0));
  each_mapping(load("/proc/self/maps"), [&](const Mapping& mapping) {
    const auto& [begin, end, is_private_data, inode, name] = mapping;
    if (!is_private_data) return;
    const auto holder = std::find_if(statics_.begin(), statics_.end(), [&](const Range& data) {
      return data.begin < mapping.end && mapping.begin < data.end();
    });
    if (holder != statics_.end() && !starts_with(name, "[heap]")) {
      add(std::max(begin, holder->begin), std::min(end, holder->end()));
    } else if (inode) {
      const bool is_ours = std::count(files.begin(), files.end(), inode);
      if (is_ours && name.find("(deleted)") != name.npos) add(begin, end);
    } else if (first_break_ && begin < last_break && first_break_ < end) {
      add(std::max(begin, first_break_), std::min(end, last_break));
    } else if (name.empty() || starts_with(name, "[anon:")) {
      add_pools(gauge, {begin, static_cast<size_t>(end - begin)});
    }
  });
}

// Empty if the file cannot be read whole.
const char* Heap::load(const char* path) {
  const int fd = text_.begin ? open(path, O_RDONLY | O_CLOEXEC) : -1;
  if (fd < 0) return "";
  size_t size = 0;
  ssize_t bytes;
  while ((bytes = read(fd, text_.begin + size, text_.bytes - 1 - size)) > 0) size += bytes;
  close(fd);
  text_.begin[size] = 0;
  return bytes == 0 && size < text_.bytes - 1 ? text_.begin : "";
}

void Heap::add(char* begin, char* end) {
  const Range range = pages::inside({begin, static_cast<size_t>(end - begin)});
  if (range.bytes >= kMinRangeBytes && count_ < ranges_.size()) ranges_[count_++] = range;
}

// Arenas are mappings with no name, which the kernel joins to their neighbours.
void Heap::add_pools(const MemoryGauge& gauge, Range mapping) {
  if (mapping.bytes < kMinRangeBytes || mapping.bytes > kMaxSearchedBytes) return;
  char* run =
      reinterpret_cast<char*>(round_up(reinterpret_cast<size_t>(mapping.begin), kPoolBytes));
  char* pool = run;
  for (; pool + kPoolBytes <= mapping.end(); pool += kPoolBytes) {
    if (gauge.is_resident(pool) && is_pool(pool)) continue;
    add(run, pool);
    run = pool + kPoolBytes;
  }
  add(run, pool);
}

}  // namespace snugfit
