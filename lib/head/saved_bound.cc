#include "lib/head/saved_bound.h"

#include <algorithm>
#include <bit>

#include "lib/head/saved_state.h"

namespace grpojit::head {
namespace {

struct Saving {
  Problem problem;
  Schedule schedule;

  bool is_like(const Saving& other) const {
    if (problem.saves_hidden_gradient || other.problem.saves_hidden_gradient)
      return problem == other.problem;
    return schedule.route == other.schedule.route &&
           (schedule.kept_columns > 0) == (other.schedule.kept_columns > 0);
  }
};

Shape with_tokens(Shape shape, int tokens) {
  shape.tokens = shape.longest = tokens;
  shape.sequences = 1;
  return shape;
}

}  // namespace

absl::StatusOr<SavedBound> bound_saved_state(const Call& call, const jit::DeviceInfo& device,
                                             const Budget& budget, Route wanted) {
  if (!call.problem.saved) {
    // Its forward will come with no state, and so will not know that a backward follows.
    Budget both = budget;
    both.serves_backward = call.has_backward;
    if (call.has_backward)
      GRPOJIT_RETURN_IF_ERROR(plan_linear(call.problem, device, call.shape, both, wanted).status());
    return SavedBound{.max_tokens = kMaxTokens};
  }
  const auto saving_at = [&](int tokens) -> absl::StatusOr<Saving> {
    Call sized = call;
    sized.shape = with_tokens(call.shape, tokens);
    Budget left = budget;
    settle_saved_state(sized, device, left, wanted);
    GRPOJIT_ASSIGN_OR_RETURN(const Schedule schedule,
                             plan_linear(sized.problem, device, sized.shape, left, wanted));
    return Saving{.problem = sized.problem, .schedule = schedule};
  };
  const int tokens = call.shape.tokens;
  GRPOJIT_ASSIGN_OR_RETURN(Saving own, saving_at(tokens));
  // As the tokens grow, the planner saves less and less, and never goes back.
  const auto is_alike = [&](int other_tokens) {
    const absl::StatusOr<Saving> other = saving_at(other_tokens);
    return other.ok() && other->is_like(own);
  };
  // Kept scores take what the workspace leaves, which shrinks as the tokens grow. So their range is
  // one octave, and their bytes are those at its end.
  const bool keeps = own.schedule.kept_columns > 0;
  const int most =
      keeps ? static_cast<int>(std::bit_ceil<uint32_t>(tokens)) : static_cast<int>(kMaxTokens);
  const int least = keeps ? std::min(most / 2 + 1, tokens) : 0;
  SavedBound bound{
      .min_tokens =
          tokens - largest(0, tokens - least, [&](int fewer) { return is_alike(tokens - fewer); }),
      .max_tokens = largest(tokens, most, is_alike)};
  if (keeps) {
    GRPOJIT_ASSIGN_OR_RETURN(const Saving last, saving_at(static_cast<int>(bound.max_tokens)));
    bound.fixed_bytes =
        kept_scores(nullptr, last.schedule.kept_columns).position_stride * bound.max_tokens;
    own.schedule.kept_columns = 0;
  }
  const auto bytes = [&](int count) {
    return lay_out(own.problem, device.target, with_tokens(call.shape, count), own.schedule)
        .saved_bytes;
  };
  // Each array is rounded up to the alignment, which this many tokens fill exactly.
  constexpr int kWhole = kBufferAlignment;
  bound.fixed_bytes += bytes(1) + sizeof(int) * call.shape.sequences;
  bound.bytes_per_token = (bytes(2 * kWhole) - bytes(kWhole)) / kWhole;
  return bound;
}

}  // namespace grpojit::head
