#include "lib/head/plan/product_scratch.h"

#include <algorithm>

#include "lib/gemm/limb_product.h"

namespace grpojit::head {
namespace {

// What NVIDIA advises for cuBLASLt on Hopper.
constexpr size_t kMostLibraryBytes = size_t{32} << 20;
constexpr size_t kMostLibraryExtra = kMostLibraryBytes - jit::kProductScratchBytes;

size_t aligned_down(size_t bytes) { return bytes / kBufferAlignment * kBufferAlignment; }

bool wants_limbs(const Choices& choices, const Target& target) {
  return !choices.allow_tf32 && may_multiply_by_limbs(choices.problem, target);
}

// cuBLASLt keeps split-K partial sums there, so a small GEMM has little use for it.
size_t useful_library_extra(const Problem& problem, int rows) {
  constexpr double kShortestSlice = 512;
  const double sums = 1.0 * rows * problem.hidden * problem.vocab / kShortestSlice * sizeof(float);
  return static_cast<size_t>(
      std::clamp<double>(sums - jit::kProductScratchBytes, 0, kMostLibraryExtra));
}

}  // namespace

void add_product_scratch(Choices& choices, const jit::DeviceInfo& device, const Budget& budget) {
  const Problem& problem = choices.problem;
  const Shape& shape = choices.request.shape;
  Schedule& schedule = choices.schedule;
  const Target& target = device.target;
  if (!target.is_gpu || !problem.is_linear() ||
      !uses_library(target, dense_route(problem, target, schedule.route)))
    return;
  const auto spare = [&] {
    return std::min(budget.limit - schedule_bytes(problem, device, shape, schedule),
                    budget.workspace - lay_out(problem, target, shape, schedule).workspace_bytes);
  };
  const int rows = std::max(schedule.chunk_rows, schedule.slab_rows);
  const size_t limbs = wants_limbs(choices, target)
                           ? gemm::useful_limb_bytes(rows, problem.vocab, problem.hidden)
                           : 0;
  const size_t useful = useful_library_extra(problem, rows) + limbs;

  // Limbs make the GEMMs four times as fast, which is worth up to a quarter of the memory.
  const size_t share = std::min({useful, budget.limit / 4, budget.workspace / 4});
  if (limbs > 0 && share >= gemm::kLeastLimbBytes && spare() < share) {
    Budget rest = budget;
    rest.limit -= share;
    rest.workspace -= share;
    const int sparse_entries = schedule.sparse_entries;
    schedule = choose_schedule(problem, device, shape, rest, schedule.route).value_or(schedule);
    schedule.sparse_entries = sparse_entries;
  }
  schedule.extra_scratch_bytes = aligned_down(std::min(useful, spare()));
}

ProductScratch divide_product_scratch(const Choices& choices, const Target& target, void* scratch) {
  char* start = static_cast<char*>(scratch);
  const size_t extra = choices.schedule.extra_scratch_bytes;
  if (!wants_limbs(choices, target) || extra < gemm::kLeastLimbBytes)
    return {.library = {start, jit::kProductScratchBytes + extra}};
  const size_t library_extra =
      aligned_down(std::min(kMostLibraryExtra, (extra - gemm::kLeastLimbBytes) / 8));
  const size_t library = jit::kProductScratchBytes + library_extra;
  return {.library = {start, library}, .limbs = {start + library, extra - library_extra}};
}

}  // namespace grpojit::head
