#include "lib/head/plan/saved_bound.h"

#include <algorithm>
#include <bit>

#include "lib/schema/tensors.h"

namespace grpojit::head {
namespace {

bool save_alike(const Choices& one, const Choices& other) {
  if (one.problem.saves_hidden_gradient || other.problem.saves_hidden_gradient)
    return one.problem == other.problem;
  return one.schedule.route == other.schedule.route && saved_by(one) == saved_by(other);
}

Shape with_tokens(Shape shape, int tokens) {
  shape.tokens = shape.longest = tokens;
  shape.sequences = 1;
  return shape;
}

}  // namespace

absl::StatusOr<op::SavedBound> bound_saved_state(const Request& request,
                                                 const jit::DeviceInfo& device,
                                                 const op::Constraints& constraints) {
  if (!request.problem.saved) {
    // Its forward will come with no state, and so cannot tell that a backward must fit too.
    if (request.facts.has_backward)
      GRPOJIT_RETURN_IF_ERROR(make_choices(request, device, constraints).status());
    return op::SavedBound{.max_tokens = kMaxTokens};
  }
  const auto saving_at = [&](int tokens) {
    return make_choices({request.problem, with_tokens(request.shape, tokens), request.facts},
                        device, constraints);
  };
  const int tokens = request.shape.tokens;
  GRPOJIT_ASSIGN_OR_RETURN(Choices own, saving_at(tokens));
  // As the tokens grow, the planner saves less and less, and never goes back.
  const auto is_alike = [&](int other_tokens) {
    const absl::StatusOr<Choices> other = saving_at(other_tokens);
    return other.ok() && save_alike(*other, own);
  };
  // Kept scores take what the workspace leaves, which shrinks as the tokens grow. So their range is
  // one octave, and their bytes are those at its end.
  const bool keeps = own.schedule.kept_columns > 0;
  const int most =
      keeps ? static_cast<int>(std::bit_ceil<uint32_t>(tokens)) : static_cast<int>(kMaxTokens);
  const int least = keeps ? std::min(most / 2 + 1, tokens) : 0;
  op::SavedBound bound{
      .min_tokens =
          tokens - largest(0, tokens - least, [&](int fewer) { return is_alike(tokens - fewer); }),
      .max_tokens = largest(tokens, most, is_alike)};
  if (keeps) {
    GRPOJIT_ASSIGN_OR_RETURN(const Choices last, saving_at(static_cast<int>(bound.max_tokens)));
    bound.fixed_bytes = kept_row_bytes(last.schedule.kept_columns) * bound.max_tokens;
    own.schedule.kept_columns = 0;
  }
  const auto bytes = [&](int count) {
    return lay_out(own.problem, device.target, with_tokens(request.shape, count), own.schedule)
        .saved_bytes;
  };
  // Each array is rounded up to the alignment, which this many tokens fill exactly.
  constexpr int kWhole = kBufferAlignment;
  bound.fixed_bytes += bytes(1) + sizeof(int) * request.shape.sequences;
  bound.bytes_per_token = (bytes(2 * kWhole) - bytes(kWhole)) / kWhole;
  return bound;
}

}  // namespace grpojit::head
