#include "lib/head/product_scratch.h"

#include <algorithm>

#include "lib/head/term_product.h"

namespace grpojit::head {
namespace {

// What NVIDIA advises for cuBLASLt on Hopper.
constexpr size_t kMostLibraryBytes = size_t{32} << 20;
constexpr size_t kMostLibraryExtra = kMostLibraryBytes - jit::kProductScratchBytes;

size_t aligned_down(size_t bytes) { return bytes / kBufferAlignment * kBufferAlignment; }

bool wants_terms(const Call& call, const Target& target) {
  return !call.allow_tf32 && may_multiply_by_terms(call.problem, target);
}

// cuBLASLt keeps split-K partial sums there, so a small GEMM has little use for it.
size_t useful_library_extra(const Problem& problem, int rows) {
  constexpr double kShortestSlice = 512;
  const double sums = 1.0 * rows * problem.hidden * problem.vocab / kShortestSlice * sizeof(float);
  return static_cast<size_t>(
      std::clamp<double>(sums - jit::kProductScratchBytes, 0, kMostLibraryExtra));
}

}  // namespace

Schedule with_product_scratch(const Call& call, const jit::DeviceInfo& device, const Budget& budget,
                              Schedule schedule) {
  const Problem& problem = call.problem;
  const Target& target = device.target;
  if (!target.is_gpu || !problem.is_linear() ||
      !kernels::uses_library(target, kernels::dense_route(problem, target, schedule.route)))
    return schedule;
  const auto spare = [&] {
    return std::min(
        budget.limit - schedule_bytes(problem, device, call.shape, schedule),
        budget.workspace - lay_out(problem, target, call.shape, schedule).workspace_bytes);
  };
  const int rows = std::max(schedule.chunk_rows, schedule.slab_rows);
  const size_t terms = wants_terms(call, target) ? useful_term_bytes(problem, rows) : 0;
  const size_t useful = useful_library_extra(problem, rows) + terms;

  // Terms make the GEMMs four times as fast, which is worth up to a quarter of the memory.
  const size_t share = std::min({useful, budget.limit / 4, budget.workspace / 4});
  if (terms > 0 && share >= kLeastTermBytes && spare() < share) {
    Budget rest = budget;
    rest.limit -= share;
    rest.workspace -= share;
    const int sparse_entries = schedule.sparse_entries;
    schedule = plan_linear(problem, device, call.shape, rest, schedule.route).value_or(schedule);
    schedule.sparse_entries = sparse_entries;
  }
  schedule.extra_scratch_bytes = aligned_down(std::min(useful, spare()));
  return schedule;
}

ProductScratch divide_product_scratch(const Call& call, const Target& target,
                                      const Schedule& schedule, const Buffers& buffers) {
  char* start = static_cast<char*>(buffers.product_scratch);
  const size_t extra = schedule.extra_scratch_bytes;
  if (!wants_terms(call, target) || extra < kLeastTermBytes)
    return {.library = {start, jit::kProductScratchBytes + extra}};
  const size_t library_extra =
      aligned_down(std::min(kMostLibraryExtra, (extra - kLeastTermBytes) / 8));
  const size_t library = jit::kProductScratchBytes + library_extra;
  return {.library = {start, library}, .terms = {start + library, extra - library_extra}};
}

}  // namespace grpojit::head
