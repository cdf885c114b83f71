#include <absl/strings/str_format.h>
#include <unistd.h>

#include <filesystem>

#include "lib/cuda/cublaslt.h"
#include "lib/cuda/cuda_device.h"
#include "lib/cuda/nvrtc_compiler.h"
#include "lib/cuda/toolkit.h"
#include "lib/host/host_compiler.h"
#include "lib/runtime/environment.h"
#include "lib/schema/names.h"
#include "tools/commands/commands.h"

namespace grpojit::tools {
namespace {

using Finding = absl::StatusOr<std::string>;

bool report_finding(const std::string& part, const Finding& finding, const std::string& cure) {
  if (finding.ok()) {
    absl::PrintF("%-12s ok       %s\n", part, *finding);
  } else {
    absl::PrintF("%-12s PROBLEM  %s\n%-12s cure     %s\n", part, finding.status().message(), "",
                 cure);
  }
  return finding.ok();
}

Finding examine_driver() {
  GRPOJIT_ASSIGN_OR_RETURN(const std::string version, cuda::driver_version());
  return "for CUDA " + version;
}

Finding examine_gpu(int ordinal) {
  GRPOJIT_ASSIGN_OR_RETURN(const jit::Device* device, cuda::open_device(ordinal));
  const jit::DeviceInfo& info = device->info();
  return concat(info.model, ", ", info.target.name, ", ", info.multiprocessors,
                " multiprocessors, ",
                info.target.has_wgmma ? "every route" : "the direct and portable routes",
                info.target.fused_needs_proof ? "; `grpojit selftest` can open the fused one" : "");
}

// A compile shows what loading alone does not, such as missing builtins.
absl::StatusOr<std::string> compile_probe(const jit::Compiler& compiler, const Target& target) {
  GRPOJIT_ASSIGN_OR_RETURN(jit::Compiled compiled, compiler.compile("", target, /*listing=*/false));
  return std::move(compiled.binary);
}

Finding examine_nvrtc(jit::Device* gpu) {
  GRPOJIT_RETURN_IF_ERROR(cuda::check_nvrtc_fits_driver());
  GRPOJIT_ASSIGN_OR_RETURN(
      const std::string cubin,
      compile_probe(cuda::nvrtc_compiler(),
                    gpu != nullptr ? gpu->info().target : gpu_targets().front()));
  if (gpu != nullptr)
    GRPOJIT_RETURN_IF_ERROR(gpu->enter(nullptr, [&] { return gpu->load(cubin, {}, 0).status(); }));
  return cuda::describe_nvrtc();
}

Finding examine_plugin() {
  GRPOJIT_RETURN_IF_ERROR(compile_probe(host::host_compiler(), host_target()).status());
  return concat(*host::host_compiler().identity(), ", for ", host_target().name);
}

Finding examine_directory(const std::string& path, const cache::StoreOptions& store, bool written) {
  if (path.empty())
    return absl::NotFoundError("there is no cache directory, so every process compiles");
  const cache::Directory directory(path);
  if (!store.trust_shared) GRPOJIT_RETURN_IF_ERROR(directory.check_private());
  GRPOJIT_ASSIGN_OR_RETURN(const std::vector<cache::StoredFile> files, directory.files());
  std::filesystem::path existing = std::filesystem::absolute(path);
  while (written && access(existing.c_str(), F_OK) != 0 && existing.has_relative_path())
    existing = existing.parent_path();
  if (access(existing.c_str(), written ? W_OK : R_OK) != 0)
    return absl::PermissionDeniedError(concat(path, " cannot be ", written ? "written" : "read"));
  size_t bytes = 0;
  for (const cache::StoredFile& file : files) bytes += file.bytes;
  return concat(path, ": ", files.size(), " files, ", format_bytes(bytes),
                written ? " of " + format_bytes(store.size_limit) : "");
}

Finding examine_settings(const RuntimeSettings& settings) {
  GRPOJIT_RETURN_IF_ERROR(settings.status);
  return concat("autotune is ", name_of(settings.autotune), ", and compiling is ",
                settings.no_compile ? "forbidden" : "allowed");
}

}  // namespace

absl::Status doctor_command(const CacheLocation& options) {
  report_finding(
      "driver", examine_driver(),
      "to use a GPU, install NVIDIA's driver 525 or later; in a container, pass the GPU through");
  jit::Device* gpu = nullptr;
  for (int i = 0; i < cuda_device_count(); ++i) {
    if (report_finding(concat("cuda:", i), examine_gpu(i),
                       "use a GPU of compute capability 8.0 or later") &&
        gpu == nullptr)
      gpu = *cuda::open_device(i);
  }
  if (cuda_device_count() == 0)
    report_finding("devices", absl::NotFoundError("no GPU is visible"),
                   "check nvidia-smi and CUDA_VISIBLE_DEVICES, or use the CPU");
  report_finding("NVRTC", examine_nvrtc(gpu),
                 cuda::toolkit_cure(cuda::kNvrtcPart) + "; or import a prewarmed bundle");
  report_finding("cuBLASLt", cuda::describe_cublaslt(),
                 "the portable routes need it: " + cuda::toolkit_cure(cuda::kCublasLtPart));
  const bool has_cpu = report_finding(
      "CPU plugin", examine_plugin(),
      "to use the CPU, install libclang-cpp19 and libopenblas0, or set GRPOJIT_HOST_PLUGIN");

  const RuntimeSettings settings = settings_for(options.runtime_options());
  const cache::StoreOptions& store = settings.store;
  for (const std::string& path : store.read_only_directories) {
    report_finding("cache path", examine_directory(path, store, false),
                   "correct GRPOJIT_CACHE_PATH; for another user's directory, set "
                   "GRPOJIT_CACHE_TRUST_SHARED=1");
  }
  report_finding("cache", examine_directory(store.directory, store, true),
                 "point GRPOJIT_CACHE_DIR at a directory that only you can write to");
  report_finding("settings", examine_settings(settings), "correct or unset it");
  if (!settings.status.ok()) return absl::UnavailableError("no call can run with these settings");
  return gpu != nullptr || has_cpu ? absl::OkStatus()
                                   : absl::UnavailableError("no device can run kernels");
}

}  // namespace grpojit::tools
