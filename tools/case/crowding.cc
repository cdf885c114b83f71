#include "tools/case/crowding.h"

#include "lib/base/errors.h"
#include "lib/jit/memory.h"

namespace grpojit::tools {
namespace {

// A block of NCCL's size. No block of a GEMM fits on a multiprocessor beside it.
constexpr int kHolderThreads = 544;
constexpr int kHolderSharedBytes = 40 << 10;

struct HolderFlags {
  int started;
  int released;
  int gave_up;
};

// It gives up after 5 s, so that a mistake cannot hang the card.
constexpr const char* kHolderSource = R"(
struct HolderFlags { int started, released, gave_up; };
__device__ unsigned long long now() {
  unsigned long long nanoseconds;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(nanoseconds));
  return nanoseconds;
}
extern "C" __global__ void hold(volatile HolderFlags* flags) {
  if (threadIdx.x == 0) {
    atomicAdd(const_cast<int*>(&flags->started), 1);
    const unsigned long long deadline = now() + 5000000000;
    while (flags->released == 0 && now() < deadline) asm volatile("nanosleep.u32 2000;");
    if (flags->released == 0) flags->gave_up = 1;
  }
  __syncthreads();
}
)";

}  // namespace

absl::Status while_crowded(jit::KernelCache& cache, jit::Device& device, int held,
                           absl::FunctionRef<absl::Status()> work) {
  GRPOJIT_ASSIGN_OR_RETURN(const auto* kernels,
                           cache.load({"multiprocessor holder", kHolderSource, {"hold"}}, device));
  GRPOJIT_ASSIGN_OR_RETURN(const jit::Memory memory,
                           jit::Memory::allocate(device, sizeof(HolderFlags)));
  auto* const flags = reinterpret_cast<HolderFlags*>(memory.data());
  HolderFlags seen{};
  GRPOJIT_RETURN_IF_ERROR(memory.upload(&seen));
  const auto release = [&] { return device.fill(&flags->released, 1, 1, nullptr); };
  // Its first use may load a kernel of the driver's own.
  GRPOJIT_RETURN_IF_ERROR(device.fill(&flags->released, 0, 1, nullptr));
  GRPOJIT_RETURN_IF_ERROR(device.aside([&](jit::Stream other) {
    absl::Status status =
        device.launch(kernels->front(), {held, kHolderThreads, kHolderSharedBytes},
                      static_cast<const void*>(&flags), other);
    while (status.ok() && seen.started < held) status = memory.download(&seen);
    if (status.ok()) status = work();
    status.Update(release());
    return status;
  }));
  GRPOJIT_RETURN_IF_ERROR(memory.download(&seen));
  if (seen.gave_up == 0) return absl::OkStatus();
  return absl::DeadlineExceededError("the work did not end while the multiprocessors were held");
}

}  // namespace grpojit::tools
