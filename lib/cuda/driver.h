// The CUDA driver API, opened on first need.
#pragma once

#include <absl/status/statusor.h>
#include <cuda.h>
#include <cudaTypedefs.h>

#include <string>

// Each function with the version of it that is called, since a newer driver may change one.
#define GRPOJIT_DRIVER_FUNCTIONS(X)           \
  X(cuInit, 2000)                             \
  X(cuDriverGetVersion, 2020)                 \
  X(cuGetErrorName, 6000)                     \
  X(cuGetErrorString, 6000)                   \
  X(cuDeviceGetCount, 2000)                   \
  X(cuDeviceGet, 2000)                        \
  X(cuDeviceGetName, 2000)                    \
  X(cuDeviceGetAttribute, 2000)               \
  X(cuDeviceTotalMem, 3020)                   \
  X(cuDevicePrimaryCtxRetain, 7000)           \
  X(cuCtxGetCurrent, 4000)                    \
  X(cuCtxGetDevice, 2000)                     \
  X(cuCtxGetId, 12000)                        \
  X(cuCtxPushCurrent, 4000)                   \
  X(cuCtxPopCurrent, 4000)                    \
  X(cuStreamCreate, 2000)                     \
  X(cuStreamDestroy, 4000)                    \
  X(cuStreamGetCtx, 9020)                     \
  X(cuStreamIsCapturing, 10000)               \
  X(cuStreamSynchronize, 2000)                \
  X(cuThreadExchangeStreamCaptureMode, 10010) \
  X(cuLibraryLoadData, 12000)                 \
  X(cuLibraryGetKernel, 12000)                \
  X(cuKernelGetFunction, 12000)               \
  X(cuKernelSetAttribute, 12000)              \
  X(cuLaunchKernelEx, 11060)                  \
  X(cuOccupancyMaxActiveClusters, 11070)      \
  X(cuTensorMapEncodeTiled, 12000)            \
  X(cuMemPoolCreate, 11020)                   \
  X(cuMemPoolSetAttribute, 11020)             \
  X(cuMemPoolTrimTo, 11020)                   \
  X(cuMemAllocFromPoolAsync, 11020)           \
  X(cuMemFreeAsync, 11020)                    \
  X(cuMemcpyAsync, 4000)                      \
  X(cuMemsetD8Async, 3020)                    \
  X(cuEventCreate, 2000)                      \
  X(cuEventDestroy, 4000)                     \
  X(cuEventRecord, 2000)                      \
  X(cuEventQuery, 2000)                       \
  X(cuEventSynchronize, 2000)                 \
  X(cuEventElapsedTime, 2000)

// Calls a function that the library itself has no use for, and gives a status.
#define GRPOJIT_CALL_DRIVER(driver, name, version, ...) \
  (driver)->call<PFN_##name##_v##version>(#name, version, __VA_ARGS__)

namespace grpojit::cuda {

struct Driver {
  // cuda.h renames some of these with macros; the members follow, and the look-ups do not.
#define GRPOJIT_DECLARE(name, version) PFN_##name##_v##version name = nullptr;
  GRPOJIT_DRIVER_FUNCTIONS(GRPOJIT_DECLARE)
#undef GRPOJIT_DECLARE
  PFN_cuGetProcAddress_v12000 get_proc_address = nullptr;
  // Both are null before CUDA 12.4, whose headers also lack the type of a green context.
  CUresult (*stream_green_context)(CUstream, void**) = nullptr;
  CUresult (*context_from_green)(CUcontext*, void*) = nullptr;
  int version = 0;

  // Null if the driver lacks it.
  void* find(const char* name, int symbol_version) const;

  absl::Status check(CUresult result, const char* action) const {
    return result == CUDA_SUCCESS ? absl::OkStatus() : explain(result, action);
  }
  absl::Status explain(CUresult result, const char* action) const;

  template <typename Function, typename... Args>
  absl::Status call(const char* name, int symbol_version, Args... args) const {
    const auto function = reinterpret_cast<Function>(find(name, symbol_version));
    return check(function != nullptr ? function(args...) : CUDA_ERROR_NOT_SUPPORTED, name);
  }
};

// Loaded and initialised.
absl::StatusOr<const Driver*> driver();

// As in 12080 for 12.8, or 0 where there is no driver. It does not start CUDA.
int installed_driver_version();

// Such as "12.8".
std::string version_text(int version);

}  // namespace grpojit::cuda
