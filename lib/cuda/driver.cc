#include "lib/cuda/driver.h"

#include "lib/base/errors.h"
#include "lib/base/shared_library.h"

namespace grpojit::cuda {
namespace {

constexpr const char* kDriverLibrary = "libcuda.so.1";

absl::StatusOr<Driver> open_driver() {
  absl::StatusOr<SharedLibrary> library = SharedLibrary::open({kDriverLibrary});
  if (!library.ok()) {
    return absl::UnavailableError(concat("no CUDA driver: ", library.status().message()));
  }
  Driver api;
  library->bind("cuGetProcAddress_v2", api.get_proc_address);
  if (!library->status().ok()) return absl::UnavailableError("the CUDA driver is older than 12.0");
#define GRPOJIT_BIND(name, version)                                          \
  api.name = reinterpret_cast<decltype(api.name)>(api.find(#name, version)); \
  if (api.name == nullptr) return absl::UnavailableError("the CUDA driver lacks " #name);
  GRPOJIT_DRIVER_FUNCTIONS(GRPOJIT_BIND)
#undef GRPOJIT_BIND
  api.stream_green_context =
      reinterpret_cast<decltype(api.stream_green_context)>(api.find("cuStreamGetGreenCtx", 12040));
  api.context_from_green =
      reinterpret_cast<decltype(api.context_from_green)>(api.find("cuCtxFromGreenCtx", 12040));
  if (const absl::Status started = api.check(api.cuInit(0), "starting CUDA"); !started.ok()) {
    return absl::UnavailableError(started.message());
  }
  api.cuDriverGetVersion(&api.version);
  return api;
}

}  // namespace

void* Driver::find(const char* name, int symbol_version) const {
  // A missing symbol is a success with a null pointer.
  void* function = nullptr;
  get_proc_address(name, &function, symbol_version, CU_GET_PROC_ADDRESS_LEGACY_STREAM, nullptr);
  return function;
}

absl::Status Driver::explain(CUresult result, const char* action) const {
  const char* name = nullptr;
  const char* meaning = nullptr;
  cuGetErrorName(result, &name);
  cuGetErrorString(result, &meaning);
  const std::string message =
      concat(action, " failed: ", meaning != nullptr ? meaning : "unknown error", " (",
             name != nullptr ? name : concat(static_cast<int>(result)), ")");
  if (result == CUDA_ERROR_OUT_OF_MEMORY) return absl::ResourceExhaustedError(message);
  return absl::InternalError(message);
}

absl::StatusOr<const Driver*> driver() {
  static const auto* const kDriver = new absl::StatusOr<Driver>(open_driver());
  if (!kDriver->ok()) return kDriver->status();
  return &**kDriver;
}

int installed_driver_version() {
  absl::StatusOr<SharedLibrary> library = SharedLibrary::open({kDriverLibrary});
  PFN_cuDriverGetVersion_v2020 get_version = nullptr;
  if (library.ok()) library->bind("cuDriverGetVersion", get_version);
  int version = 0;
  if (get_version != nullptr) get_version(&version);
  return version;
}

std::string version_text(int version) { return concat(version / 1000, ".", version % 1000 / 10); }

}  // namespace grpojit::cuda
