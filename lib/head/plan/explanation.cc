#include "lib/head/plan/explanation.h"

#include "lib/head/plan/step_list.h"
#include "lib/head/tolerance/staircase_room.h"

namespace grpojit::head {
namespace {

// A lean route's sizes follow from the memory that it borrows, so they are read off its values.
std::string describe_slabs(const op::Plan& plan) {
  op::Region slab;
  std::string more;
  bool borrows = false;
  for (const auto& [name, region, lifetime] : plan.values) {
    const bool is_borrowed = region.space == op::kLentOutput && lifetime == op::kTemporary;
    borrows |= is_borrowed;
    if (name == kSlabValue && region.columns > slab.columns) slab = region;
    if (name == kKeptValue) more += concat(", keeping the scores of ", region.columns, " columns");
    if (name == kChunkValue && is_borrowed)
      more += concat(", after the hidden gradient in chunks of up to ", region.rows, " rows");
  }
  return concat(slab.columns > 0 ? concat(", in slabs of ", slab.rows, " rows by up to ",
                                          slab.columns, " columns")
                                 : "",
                more, borrows ? ", partly in the memory of grad_weight" : "");
}

}  // namespace

std::string explain(const op::Plan& plan, const jit::DeviceInfo& device) {
  const auto& choices = std::any_cast<const Choices&>(plan.choices);
  const auto& [request, problem, schedule, wanted, limit, allow_tf32] = choices;
  const Shape& shape = request.shape;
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
    text += describe_slabs(plan);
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
  if (choices.follows_forward()) return text + ", as its forward";
  if (wanted != Route::kAuto) return text + ", as asked";

  if (problem.support)
    text += "; not sparse, since the entropy over the whole vocabulary has a gradient";
  if (const char* obstacle = wgmma_obstacle(problem, device.target)) {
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
