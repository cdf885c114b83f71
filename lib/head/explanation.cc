#include "lib/head/explanation.h"

#include "lib/head/staircase_room.h"
#include "lib/kernels/family.h"

namespace grpojit::head {

using kernels::is_lean;
using kernels::uses_wgmma;

std::string explain_schedule(const Problem& problem, const jit::DeviceInfo& device,
                             const Shape& shape, const Schedule& schedule, size_t limit,
                             Route wanted) {
  std::string text = concat(name_of(schedule.route), " route");
  if (!problem.is_linear()) return text + ", as the operation has no product";
  if (schedule.route == Route::kDirect)
    return text + ", as the forward has saved the hidden gradient";
  if (schedule.route == Route::kSparse) {
    return text + (problem.needs_dense_statistics()
                       ? ", with one dense GEMM for the statistics of the whole vocabulary"
                       : ", with no dense GEMM but for supports that were cut");
  }
  const int chunks = chunk_count(problem, shape, schedule);
  if (is_lean(schedule.route)) {
    text += concat(", in slabs of ", schedule.slab_rows, " rows by ", schedule.slab_columns,
                   " columns");
    if (schedule.kept_columns > 0)
      text += concat(", keeping the scores of ", schedule.kept_columns);
  } else {
    text += concat(", in ", chunks, chunks == 1 ? " chunk" : " chunks", " of up to ",
                   schedule.chunk_rows, " rows");
  }
  if (schedule.sparse_entries > 0)
    return concat(text, ", for the supports of more than ", schedule.sparse_entries, " ids");
  if (schedule.staircase) {
    text += ", sorted for gradient_tolerance";
  } else if (wants_staircase(problem)) {
    text += wanted != Route::kAuto || repays_sorting(problem, shape, device.target)
                ? ", with no room to sort for gradient_tolerance"
                : ", too small to repay sorting for gradient_tolerance";
  }
  if (wanted != Route::kAuto) return text + ", as asked";

  if (problem.support)
    text += "; not sparse, since the entropy over the whole vocabulary has a gradient";
  if (const char* obstacle = kernels::wgmma_obstacle(problem, device.target)) {
    text += concat("; not fused, since ", obstacle);
  } else if (schedule.route == Route::kPortable && device.target.fused_needs_proof) {
    text += "; not fused, since that must first pass `grpojit selftest` and win a tuning";
  }
  if (problem.saves_hidden_gradient)
    return text + "; the scores do not fit, so the frozen head saves its hidden gradient";
  if (!problem.has_gradient() && !problem.saved)
    return text + "; no gradient is wanted, so no scores are kept";
  if (chunks == 1 && !is_lean(schedule.route))
    return concat(text, "; all fits the limit of ", format_bytes(limit));
  const Route whole = uses_wgmma(schedule.route) ? Route::kFused : Route::kPortable;
  text +=
      concat("; one chunk would take ",
             format_bytes(schedule_bytes(
                 problem, device, shape,
                 {.route = whole, .chunk_rows = shape.tokens, .staircase = schedule.staircase})),
             " and the limit is ", format_bytes(limit));
  if (!is_lean(schedule.route)) return text;
  if (problem.saved) return text + ", and a saved state cannot be chunked";
  if (problem.sharded) return text + ", and a shard cannot be chunked";
  if (problem.objective.entropy_quantile)
    return text + ", and an entropy quantile cannot be chunked";
  return concat(text, ", and no chunks ",
                problem.objective.needs_sequence ? "of whole sequences " : "",
                "that fit would be faster");
}

}  // namespace grpojit::head
