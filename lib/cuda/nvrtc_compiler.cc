#include "lib/cuda/nvrtc_compiler.h"

#include <absl/cleanup/cleanup.h>
#include <absl/strings/str_split.h>
#include <nvrtc.h>

#include <algorithm>
#include <array>
#include <csignal>
#include <filesystem>
#include <mutex>

#include "lib/base/errors.h"
#include "lib/base/fork_guard.h"
#include "lib/cuda/toolkit.h"
#include "lib/jit/elf.h"
#include "lib/jit/templates.h"

// clang-format off
#define GRPOJIT_NVRTC_FUNCTIONS(X) \
  X(nvrtcVersion) \
  X(nvrtcGetNumSupportedArchs) \
  X(nvrtcGetSupportedArchs) \
  X(nvrtcGetErrorString) \
  X(nvrtcCreateProgram) \
  X(nvrtcDestroyProgram) \
  X(nvrtcCompileProgram) \
  X(nvrtcGetProgramLogSize) \
  X(nvrtcGetProgramLog) \
  X(nvrtcGetCUBINSize) \
  X(nvrtcGetCUBIN) \
  X(nvrtcGetPTXSize) \
  X(nvrtcGetPTX)
// clang-format on

namespace grpojit::cuda {
namespace {

struct Nvrtc {
#define GRPOJIT_DECLARE(name) \
  decltype(::name)* name = nullptr;  // NOLINT(bugprone-macro-parentheses)
  GRPOJIT_NVRTC_FUNCTIONS(GRPOJIT_DECLARE)
#undef GRPOJIT_DECLARE
  std::string identity;
  std::string path;
  int major = 0;
  std::vector<int> capabilities;  // Those that it compiles for, as in 90.
  bool has_family_targets = false;
  // These change nothing in a binary, only what NVRTC does to the process.
  std::vector<std::string> manners;
};

absl::StatusOr<Nvrtc> open_nvrtc() {
  GRPOJIT_ASSIGN_OR_RETURN(SharedLibrary library, open_toolkit_library(kNvrtcPart));
  Nvrtc api;
#define GRPOJIT_BIND(name) library.bind(#name, api.name);
  GRPOJIT_NVRTC_FUNCTIONS(GRPOJIT_BIND)
#undef GRPOJIT_BIND
  GRPOJIT_RETURN_IF_ERROR(library.status());
  int major = 0;
  int minor = 0;
  api.nvrtcVersion(&major, &minor);
  // The version has no patch level.
  api.identity = concat("NVRTC ", major, ".", minor, " ", jit::build_id_of(library.path()));
  api.path = library.path();
  api.major = major;
  int count = 0;
  api.nvrtcGetNumSupportedArchs(&count);
  api.capabilities.resize(count);
  api.nvrtcGetSupportedArchs(api.capabilities.data());
  api.has_family_targets = major * 100 + minor >= 1209;
  // From a pip wheel, NVRTC finds this only if it is already loaded.
  const std::filesystem::path directory = std::filesystem::path(library.path()).parent_path();
  SharedLibrary::open({directory / concat("libnvrtc-builtins.so.", major, ".", minor)})
      .IgnoreError();

  api.manners = {"--modify-stack-limit=false", "--no-source-include"};
  // This leaves out declarations that no template uses, and with them much of a short compile.
  if (major * 100 + minor >= 1204) api.manners.emplace_back("--minimal");
  // NVRTC's own cache calls cuInit, which breaks workers that are forked later.
  if (major * 100 + minor >= 1209) api.manners.emplace_back("--no-cache");
  // CUDA 12 warns of a variable that only a discarded `if constexpr` branch reads.
  if (major < 13) api.manners.emplace_back("--diag-suppress=177");
  return api;
}

const absl::StatusOr<Nvrtc>& nvrtc() {
  return made_once([] { return open_nvrtc(); });
}

absl::StatusOr<jit::Compiled> run_nvrtc(const Nvrtc& api, const std::string& source,
                                        const std::vector<std::string>& flags, bool listing) {
  std::vector<const char*> paths;
  std::vector<const char*> texts;
  for (const jit::TemplateFile& file : jit::template_files()) {
    paths.push_back(file.path);
    texts.push_back(file.text);
  }
  nvrtcProgram program = nullptr;
  nvrtcResult result =
      api.nvrtcCreateProgram(&program, source.c_str(), "kernel.cu", static_cast<int>(paths.size()),
                             texts.data(), paths.data());
  if (result != NVRTC_SUCCESS) return absl::InternalError(api.nvrtcGetErrorString(result));
  const absl::Cleanup destroy = [&] { api.nvrtcDestroyProgram(&program); };

  std::vector<const char*> options;
  for (const auto* list : {&flags, &api.manners}) {
    for (const std::string& option : *list) options.push_back(option.c_str());
  }
  if (listing) options.push_back("--ptxas-options=-v");
  result = api.nvrtcCompileProgram(program, static_cast<int>(options.size()), options.data());

  const auto fetch = [&](auto get_size, auto get, bool is_text) {
    size_t size = 0;
    if (get_size(program, &size) != NVRTC_SUCCESS || size == 0) return std::string();
    std::string bytes(size, '\0');
    if (get(program, bytes.data()) != NVRTC_SUCCESS) return std::string();
    if (is_text) bytes.pop_back();
    return bytes;
  };
  jit::Compiled compiled;
  compiled.log = fetch(api.nvrtcGetProgramLogSize, api.nvrtcGetProgramLog, true);
  if (result == NVRTC_ERROR_COMPILATION) return absl::InvalidArgumentError(compiled.log);
  if (result == NVRTC_SUCCESS)
    compiled.binary = fetch(api.nvrtcGetCUBINSize, api.nvrtcGetCUBIN, false);
  if (compiled.binary.empty()) {
    return absl::UnavailableError(concat(api.identity, " made no cubin (",
                                         api.nvrtcGetErrorString(result), "): ", compiled.log));
  }
  if (listing) compiled.assembly = fetch(api.nvrtcGetPTXSize, api.nvrtcGetPTX, true);
  return compiled;
}

// NVRTC's first compile replaces the handlers of these signals, so make it a short one and put
// them back.
void first_compile(const Nvrtc& api, const std::vector<std::string>& flags) {
  constexpr std::array kSignals{SIGINT, SIGTERM};
  std::array<struct sigaction, kSignals.size()> handlers{};
  for (size_t i = 0; i < kSignals.size(); ++i) sigaction(kSignals[i], nullptr, &handlers[i]);
  run_nvrtc(api, "", flags, false).IgnoreError();
  for (size_t i = 0; i < kSignals.size(); ++i) sigaction(kSignals[i], &handlers[i], nullptr);
  ForkGuard::wait_at_exit();
}

// What this NVRTC takes in place of an architecture that is newer than it is. A cache key keeps the
// wanted name, so that it does not depend on which NVRTC is there.
absl::StatusOr<std::string> nearest_arch(const Nvrtc& api, std::string arch) {
  if (!api.has_family_targets && arch.ends_with('f')) arch.back() = 'a';
  const int capability = std::stoi(arch.substr(arch.find('_') + 1));
  if (std::ranges::count(api.capabilities, capability) > 0) return arch;
  // A cubin also runs on later minor versions, as one for sm_100 does on sm_103.
  const int first_of_major = capability / 10 * 10;
  if (std::ranges::count(api.capabilities, first_of_major) > 0)
    return concat("sm_", first_of_major);
  return absl::UnavailableError(concat(api.identity, " at ", api.path, " cannot compile for ", arch,
                                       "; install a newer one"));
}

class NvrtcCompiler final : public jit::Compiler {
 public:
  std::vector<std::string> flags(const Target& target) const override {
    // Without contraction, a formula gives the same bits in every kernel that inlines it.
    std::vector<std::string> flags{"--gpu-architecture=" + target.compiler_arch, "--std=c++20",
                                   "--device-as-default-execution-space", "--fmad=false"};
    for (const absl::string_view flag :
         absl::StrSplit(environment_variable("GRPOJIT_NVRTC_FLAGS"), ' ', absl::SkipEmpty()))
      flags.emplace_back(flag);
    return flags;
  }

  absl::StatusOr<std::string> identity() const override {
    if (!nvrtc().ok()) return nvrtc().status();
    return nvrtc()->identity;
  }

  absl::StatusOr<jit::Compiled> compile(const std::string& source, const Target& target,
                                        bool listing) const override {
    const ForkGuard guard;
    if (!guard.admitted()) return absl::UnavailableError("the process is exiting");
    if (!nvrtc().ok()) return nvrtc().status();
    static std::once_flag first;
    std::call_once(first, [&] { first_compile(*nvrtc(), flags(gpu_targets().front())); });
    Target known = target;
    GRPOJIT_ASSIGN_OR_RETURN(known.compiler_arch, nearest_arch(*nvrtc(), target.compiler_arch));
    return run_nvrtc(*nvrtc(), source, flags(known), listing);
  }

  bool is_loadable(std::string_view binary) const override { return jit::is_whole_elf(binary); }
};

}  // namespace

const jit::Compiler& nvrtc_compiler() {
  return made_once([] { return NvrtcCompiler(); });
}

absl::Status check_nvrtc_fits_driver() {
  return nvrtc().ok() ? check_driver_runs(kNvrtcPart, nvrtc()->major) : absl::OkStatus();
}

absl::StatusOr<std::string> describe_nvrtc() {
  if (!nvrtc().ok()) return nvrtc().status();
  return concat(nvrtc()->identity, " at ", nvrtc()->path);
}

}  // namespace grpojit::cuda
