#include "library.h"

#include <dlfcn.h>

#include <algorithm>
#include <cstring>
#include <map>
#include <utility>

namespace snugfit {

Library::Library(const char* file_name) : path_(std::string("/") + file_name) {
  const auto inspect = [](dl_phdr_info* info, size_t, void* self) {
    Library& library = *static_cast<Library*>(self);
    if (!strstr(info->dlpi_name, library.path_.c_str())) return 0;
    library.path_ = info->dlpi_name;
    library.base_ = info->dlpi_addr;
    for (const auto* header = info->dlpi_phdr; header < info->dlpi_phdr + info->dlpi_phnum;
         ++header) {
      const ElfW(Addr) start = info->dlpi_addr + header->p_vaddr;
      if (header->p_type == PT_DYNAMIC) {
        library.dynamic_ = reinterpret_cast<const ElfW(Dyn)*>(start);
      } else if (header->p_type == PT_GNU_RELRO) {
        const size_t first = round_down(start, pages::page_bytes());
        library.read_only_ = {reinterpret_cast<char*>(first),
                              round_down(start + header->p_memsz, pages::page_bytes()) - first};
      }
    }
    return 1;
  };
  dl_iterate_phdr(inspect, this);
}

void* Library::find(const char* symbol) const {
  void* handle = is_loaded() ? dlopen(path_.c_str(), RTLD_NOW | RTLD_NOLOAD) : nullptr;
  return handle ? dlsym(handle, symbol) : nullptr;
}

std::vector<void**> Library::entries(const char* symbol) const {
  if (!is_loaded()) return {};
  std::map<ElfW(Sxword), ElfW(Addr)> tags;
  for (const auto* tag = dynamic_; tag->d_tag != DT_NULL; ++tag) tags[tag->d_tag] = tag->d_un.d_ptr;
  // glibc has added the load address to these, and musl has not.
  const auto address = [&](ElfW(Sxword) tag) {
    return tags[tag] < base_ ? tags[tag] + base_ : tags[tag];
  };
  const auto* symbols = reinterpret_cast<const ElfW(Sym)*>(address(DT_SYMTAB));
  const auto* names = reinterpret_cast<const char*>(address(DT_STRTAB));
  std::vector<void**> found;
  size_t last_symbol = 0;
  for (const auto& [table, size] : {std::pair{DT_JMPREL, DT_PLTRELSZ}, {DT_RELA, DT_RELASZ}}) {
    const auto* relocations = reinterpret_cast<const ElfW(Rela)*>(address(table));
    // Those that name no symbol come first. There are megabytes of them, which need not be read in.
    const size_t first = table == DT_RELA ? tags[DT_RELACOUNT] : 0;
    for (size_t i = first, count = tags[size] / sizeof(ElfW(Rela)); i < count; ++i) {
      const size_t index = ELF64_R_SYM(relocations[i].r_info);
      last_symbol = std::max(last_symbol, index);
      const char* name = names + symbols[index].st_name;
      void** entry = reinterpret_cast<void**>(base_ + relocations[i].r_offset);
      if (strcmp(name, symbol) == 0) found.push_back(entry);
    }
  }
  // The tables are never written, and take megabytes of the budget while they stay mapped in.
  const auto unmap = [&](ElfW(Sxword) table, size_t bytes) {
    pages::discard(pages::inside({reinterpret_cast<char*>(address(table)), bytes}));
  };
  unmap(DT_SYMTAB, last_symbol * sizeof(ElfW(Sym)));
  unmap(DT_STRTAB, tags[DT_STRSZ]);
  unmap(DT_JMPREL, tags[DT_PLTRELSZ]);
  unmap(DT_RELA, tags[DT_RELASZ]);
  return found;
}

bool Library::redirect(const std::vector<void**>& entries, void* function) const {
  if (entries.empty() || !pages::allow_writes(read_only_)) return false;
  for (void** entry : entries) *entry = function;
  pages::forbid_writes(read_only_);
  return true;
}

}  // namespace snugfit
