#include "lib/cuda/profiler_range.h"

#include <nvtx3/nvToolsExt.h>

#include "lib/base/fork_guard.h"

namespace grpojit::cuda {
namespace {

nvtxDomainHandle_t nvtx_domain() {
  return made_once([] { return nvtxDomainCreateA("grpojit"); });
}

}  // namespace

ProfilerRange::ProfilerRange(const char* name) {
  const nvtxEventAttributes_t event{.version = NVTX_VERSION,
                                    .size = NVTX_EVENT_ATTRIB_STRUCT_SIZE,
                                    .messageType = NVTX_MESSAGE_TYPE_ASCII,
                                    .message = {.ascii = name}};
  nvtxDomainRangePushEx(nvtx_domain(), &event);
}

ProfilerRange::~ProfilerRange() { nvtxDomainRangePop(nvtx_domain()); }

}  // namespace grpojit::cuda
