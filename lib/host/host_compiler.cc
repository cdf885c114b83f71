#include "lib/host/host_compiler.h"

#include <mutex>

#include "lib/base/errors.h"
#include "lib/base/fork_guard.h"
#include "lib/base/shared_library.h"
#include "lib/jit/elf.h"

namespace grpojit::host {
namespace {

absl::StatusOr<const Plugin*> open_plugin() {
  const std::string name = "libgrpojit_host.so";
  std::vector<std::string> candidates{own_directory() + "/" + name,
                                      own_directory() + "/../lib/" + name, name};
  if (std::string path = environment_variable("GRPOJIT_HOST_PLUGIN"); !path.empty())
    candidates = {path};
  absl::StatusOr<SharedLibrary> library = SharedLibrary::open(candidates);
  if (!library.ok()) {
    return absl::UnavailableError(
        concat("the CPU target needs ", name,
               ", with LLVM 19's libclang-cpp and OpenBLAS: ", library.status().message()));
  }
  // OpenBLAS stops its threads at a fork, and hangs if a product is using them.
  ForkGuard::wait_at_fork();
  decltype(grpojit_host_plugin)* entry = nullptr;
  library->bind("grpojit_host_plugin", entry);
  GRPOJIT_RETURN_IF_ERROR(library->status());
  if (entry()->version != kPluginVersion) {
    return absl::UnavailableError(concat(library->path(), " is from another release of grpojit"));
  }
  return entry();
}

class HostCompiler final : public jit::Compiler {
 public:
  std::vector<std::string> flags(const Target& target) const override {
    // Without contraction, a formula gives the same bits in every kernel that inlines it.
    return {"-triple",
            "x86_64-unknown-linux-gnu",
            "-target-cpu",
            target.compiler_arch,
            "-std=c++20",
            "-O2",
            "-vectorize-loops",
            "-vectorize-slp",
            "-ffp-contract=off",
            "-relaxed-aliasing",
            "-mrelocation-model",
            "pic",
            "-pic-level",
            "2",
            "-nostdsysteminc",
            "-nobuiltininc",
            "-fno-rtti"};
  }

  absl::StatusOr<std::string> identity() const override {
    GRPOJIT_ASSIGN_OR_RETURN(const Plugin* clang, plugin());
    return clang->identity;
  }

  absl::StatusOr<jit::Compiled> compile(const std::string& source, const Target& target,
                                        bool listing) const override {
    const ForkGuard guard;
    if (!guard.admitted()) return absl::UnavailableError("the process is exiting");
    GRPOJIT_ASSIGN_OR_RETURN(const Plugin* clang, plugin());
    jit::Compiled compiled;
    const auto run = [&](bool assembly, std::string& output) {
      return clang->compile(source, jit::template_files(), flags(target), assembly, output,
                            compiled.log);
    };
    const bool ok = run(false, compiled.binary) && (!listing || run(true, compiled.assembly));
    static std::once_flag first;
    std::call_once(first, ForkGuard::wait_at_exit);
    if (!ok) return absl::InvalidArgumentError(compiled.log);
    return compiled;
  }

  bool is_loadable(std::string_view binary) const override { return jit::is_whole_elf(binary); }
};

}  // namespace

absl::StatusOr<const Plugin*> plugin() {
  return made_once([] { return open_plugin(); });
}

const jit::Compiler& host_compiler() {
  return made_once([] { return HostCompiler(); });
}

}  // namespace grpojit::host
