#include "lib/cuda/green_context.h"

#include <algorithm>

#include "lib/base/errors.h"
#include "lib/cuda/driver.h"

namespace grpojit::cuda {

bool has_green_contexts() { return std::min(CUDA_VERSION, installed_driver_version()) >= 12050; }

absl::StatusOr<GreenContext> make_green_context([[maybe_unused]] const jit::DeviceInfo& info,
                                                [[maybe_unused]] Share share) {
#if CUDA_VERSION < 12050
  return absl::UnavailableError("a green context's streams need CUDA 12.5");
#else
  GRPOJIT_ASSIGN_OR_RETURN(const Driver* cu, driver());
#define GRPOJIT_CALL(...) GRPOJIT_RETURN_IF_ERROR(GRPOJIT_CALL_DRIVER(cu, __VA_ARGS__))
  CUdevice device = 0;
  CUdevResource whole{};
  CUdevResource taken{};
  CUdevResource left{};
  unsigned groups = 1;
  GRPOJIT_CALL(cuCtxGetDevice, 2000, &device);
  GRPOJIT_CALL(cuDeviceGetDevResource, 12040, device, &whole, CU_DEV_RESOURCE_TYPE_SM);
  GRPOJIT_CALL(cuDevSmResourceSplitByCount, 12040, &taken, &groups, &whole, &left, 0,
               (info.multiprocessors - 8) / 8 * 8);
  CUdevResource& chosen = share == Share::kMost ? taken : left;
  CUdevResourceDesc description = nullptr;
  CUgreenCtx context = nullptr;
  CUstream stream = nullptr;
  GRPOJIT_CALL(cuDevResourceGenerateDesc, 12040, &description, &chosen, 1);
  GRPOJIT_CALL(cuGreenCtxCreate, 12040, &context, description, device, CU_GREEN_CTX_DEFAULT_STREAM);
  GRPOJIT_CALL(cuGreenCtxStreamCreate, 12050, &stream, context, CU_STREAM_NON_BLOCKING, 0);
#undef GRPOJIT_CALL
  return GreenContext{stream, static_cast<int>(chosen.sm.smCount)};
#endif
}

}  // namespace grpojit::cuda
