#include "torch_allocator.h"

#include <dlfcn.h>
#include <link.h>

#include <cerrno>
#include <cstring>
#include <exception>
#include <string>
#include <utility>

namespace torch {

// The same name and layout as torch's class, which its bindings catch and raise as the Python type
// that it names. Were torch to drop it, this would arrive as a RuntimeError, which Python
// checks for at the start.
struct [[gnu::visibility("default")]] PyTorchError : std::exception {
  virtual void* python_type() = 0;
  const char* what() const noexcept override { return message.c_str(); }
  std::string message;
};

}  // namespace torch

namespace snugfit {
namespace {

constexpr const char* kAllocSymbol = "_ZN3c109alloc_cpuEm";
constexpr const char* kFreeSymbol = "_ZN3c108free_cpuEPv";

void* (*heap_alloc)(size_t) = nullptr;
void (*heap_free)(void*) = nullptr;
void *no_room_type = nullptr, *no_drive_type = nullptr;
std::atomic<int64_t> allocations{0}, frees{0};
thread_local bool refuses_next = false;

struct AllocationRefused : torch::PyTorchError {
  void* python_type() override { return type; }
  void* type = nullptr;
};

void* alloc_cpu(size_t bytes) {
  allocations.fetch_add(1, std::memory_order_relaxed);
  try {
    if (std::exchange(refuses_next, false)) throw Refusal{0, 0};
    // torch has its own error for a size that overflowed.
    void* data = static_cast<ptrdiff_t>(bytes) > 0 ? Core::instance().allocate(bytes) : nullptr;
    return data ? data : heap_alloc(bytes);
  } catch (const Refusal& refusal) {
    AllocationRefused error;
    error.type = refusal.error && refusal.error != ENOMEM ? no_drive_type : no_room_type;
    error.message = "snugfit has no room for a tensor: error " + std::to_string(refusal.error) +
                    ", needs " + std::to_string(refusal.needed_bytes) + " bytes";
    throw error;
  }
}

void free_cpu(void* data) {
  frees.fetch_add(1, std::memory_order_relaxed);
  if (!Core::instance().deallocate(data)) heap_free(data);
}

struct Library {
  std::string path;
  std::vector<void**> alloc_entries, free_entries;
  Range read_only;  // the part that the loader protected after relocating it
};

void find_entries(const dl_phdr_info& info, const ElfW(Dyn) * dynamic, Library& library) {
  std::map<ElfW(Sxword), ElfW(Addr)> tags;
  for (; dynamic->d_tag != DT_NULL; ++dynamic) tags[dynamic->d_tag] = dynamic->d_un.d_ptr;
  // glibc has added the load address to these, and musl has not.
  const auto address = [&](ElfW(Sxword) tag) {
    return tags[tag] < info.dlpi_addr ? tags[tag] + info.dlpi_addr : tags[tag];
  };
  const auto* symbols = reinterpret_cast<const ElfW(Sym)*>(address(DT_SYMTAB));
  const auto* names = reinterpret_cast<const char*>(address(DT_STRTAB));
  for (const auto& [table, size] : {std::pair{DT_JMPREL, DT_PLTRELSZ}, {DT_RELA, DT_RELASZ}}) {
    const auto* relocations = reinterpret_cast<const ElfW(Rela)*>(address(table));
    for (size_t i = 0; i < tags[size] / sizeof(ElfW(Rela)); ++i) {
      const char* name = names + symbols[ELF64_R_SYM(relocations[i].r_info)].st_name;
      void** entry = reinterpret_cast<void**>(info.dlpi_addr + relocations[i].r_offset);
      if (strcmp(name, kAllocSymbol) == 0) library.alloc_entries.push_back(entry);
      if (strcmp(name, kFreeSymbol) == 0) library.free_entries.push_back(entry);
    }
  }
}

int inspect(dl_phdr_info* info, size_t, void* result) {
  if (!strstr(info->dlpi_name, "/libc10.so")) return 0;
  Library& library = *static_cast<Library*>(result);
  library.path = info->dlpi_name;
  for (const ElfW(Phdr)* header = info->dlpi_phdr; header < info->dlpi_phdr + info->dlpi_phnum;
       ++header) {
    const ElfW(Addr) start = info->dlpi_addr + header->p_vaddr;
    if (header->p_type == PT_DYNAMIC) {
      find_entries(*info, reinterpret_cast<const ElfW(Dyn)*>(start), library);
    } else if (header->p_type == PT_GNU_RELRO) {
      const size_t first = round_down(start, pages::page_bytes());
      library.read_only = {reinterpret_cast<char*>(first),
                           round_down(start + header->p_memsz, pages::page_bytes()) - first};
    }
  }
  return 1;
}

}  // namespace

bool hook_torch_allocator(void* no_room, void* no_drive) {
  no_room_type = no_room;
  no_drive_type = no_drive;
  if (heap_alloc) return true;

  Library library;
  dl_iterate_phdr(inspect, &library);
  if (library.alloc_entries.empty() || library.free_entries.empty()) return false;
  void* handle = dlopen(library.path.c_str(), RTLD_NOW | RTLD_NOLOAD);
  void* alloc = handle ? dlsym(handle, kAllocSymbol) : nullptr;
  void* free = handle ? dlsym(handle, kFreeSymbol) : nullptr;
  if (!alloc || !free || !pages::allow_writes(library.read_only)) return false;

  heap_alloc = reinterpret_cast<decltype(heap_alloc)>(alloc);
  heap_free = reinterpret_cast<decltype(heap_free)>(free);
  for (void** entry : library.free_entries) *entry = reinterpret_cast<void*>(free_cpu);
  for (void** entry : library.alloc_entries) *entry = reinterpret_cast<void*>(alloc_cpu);
  pages::forbid_writes(library.read_only);
  return true;
}

int64_t hooked_allocations() { return allocations; }
int64_t hooked_frees() { return frees; }
void refuse_next_allocation() { refuses_next = true; }

}  // namespace snugfit
