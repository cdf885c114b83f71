#include "lib/base/shared_library.h"

#include <absl/strings/escaping.h>
#include <dlfcn.h>
#include <link.h>

#include <cstdlib>
#include <filesystem>

#include "lib/base/errors.h"

namespace grpojit {
namespace {

std::string build_id_in(const dl_phdr_info& object) {
  for (int i = 0; i < object.dlpi_phnum; ++i) {
    const ElfW(Phdr)& segment = object.dlpi_phdr[i];
    if (segment.p_type != PT_NOTE) continue;
    // NOLINTNEXTLINE(performance-no-int-to-ptr): the loader gives addresses as integers.
    const auto* notes = reinterpret_cast<const char*>(object.dlpi_addr + segment.p_vaddr);
    const auto aligned = [&](size_t size) {
      return segment.p_align == 8 ? (size + 7) & ~7UL : (size + 3) & ~3UL;
    };
    for (size_t at = 0; at + sizeof(ElfW(Nhdr)) <= segment.p_memsz;) {
      const auto* note = reinterpret_cast<const ElfW(Nhdr)*>(notes + at);
      const size_t description = aligned(at + sizeof(*note) + note->n_namesz);
      if (note->n_type == NT_GNU_BUILD_ID) {
        return absl::BytesToHexString({notes + description, note->n_descsz});
      }
      at = aligned(description + note->n_descsz);
    }
  }
  return "";
}

}  // namespace

SharedLibrary::SharedLibrary(void* handle) : handle_(handle) {
  link_map* map = nullptr;
  if (dlinfo(handle, RTLD_DI_LINKMAP, static_cast<void*>(&map)) == 0) path_ = map->l_name;
}

absl::StatusOr<SharedLibrary> SharedLibrary::open(const std::vector<std::string>& candidates) {
  std::string reason;
  for (const std::string& candidate : candidates) {
    if (void* handle = dlopen(candidate.c_str(), RTLD_NOW | RTLD_LOCAL))
      return SharedLibrary(handle);
    // A file that is there but does not load says more than one that is missing.
    std::error_code ignored;
    if (reason.empty() || std::filesystem::exists(candidate, ignored)) reason = dlerror();
  }
  return absl::UnavailableError(reason);
}

void* SharedLibrary::find(const char* name) {
  void* symbol = dlsym(handle_, name);
  if (symbol == nullptr) status_.Update(absl::UnavailableError(concat(path_, " lacks ", name)));
  return symbol;
}

std::string SharedLibrary::build_id() const {
  struct Search {
    const std::string& path;
    std::string id;
  } search{path_, ""};
  dl_iterate_phdr(
      [](dl_phdr_info* object, size_t /*size*/, void* context) {
        auto& wanted = *static_cast<Search*>(context);
        if (wanted.path == object->dlpi_name) wanted.id = build_id_in(*object);
        return 0;
      },
      &search);
  if (!search.id.empty()) return search.id;
  std::error_code ignored;
  return concat(std::filesystem::path(path_).filename().string(), ":",
                std::filesystem::file_size(path_, ignored));
}

std::string own_directory() {
  Dl_info info{};
  link_map* map = nullptr;
  dladdr1(reinterpret_cast<void*>(&own_directory), &info, reinterpret_cast<void**>(&map),
          RTLD_DL_LINKMAP);
  // The loader leaves the executable's name empty.
  const char* path = map != nullptr && map->l_name[0] != '\0' ? map->l_name : "/proc/self/exe";
  std::error_code ignored;
  return std::filesystem::canonical(path, ignored).parent_path();
}

std::string environment_variable(const char* name) {
  const char* value = std::getenv(name);
  return value == nullptr ? "" : value;
}

}  // namespace grpojit
