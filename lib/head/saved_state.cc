#include "lib/head/saved_state.h"

#include <absl/hash/hash.h>

#include <tuple>

namespace grpojit::head {
namespace {

enum Slot : uint8_t { kHeld, kRoute, kFingerprint, kKeptColumns };

uint64_t fingerprint(const Call& call) {
  const Problem& problem = call.problem;
  const bool own_temperatures = call[tensor::kTemperature].data != nullptr;
  return absl::HashOf(std::tie(own_temperatures, call.shape.tokens, call.shape.sequences,
                               problem.vocab, problem.hidden, problem.dtype, problem.bias,
                               problem.softcap, call.transform.exponent, call.transform.cap_scale,
                               call.shape.ranks, call.shard.first_id));
}

Saved held_in(const Call& call) { return static_cast<Saved>(call.saved->contents[kHeld]); }

abi::Field kept_in(const Call& call, char* data) {
  return kept_scores(data, static_cast<int>(call.saved->contents[kKeptColumns]));
}

// A backward that wants more than a multiple of that gradient has to do without the state.
void use_hidden_gradient(Call& call) {
  Problem& problem = call.problem;
  const bool wants_more = problem.grad_weight || problem.grad_bias || problem.scored ||
                          call[tensor::kGradEntropy].data != nullptr;
  if (!wants_more) {
    problem = saving_hidden_gradient(problem);
  } else if (problem.is_backward()) {
    problem.saved = false;
    call.saved = nullptr;
  }
}

}  // namespace

std::optional<Route> saved_route(const Call& call) {
  if (!call.problem.is_backward() || call.saved == nullptr ||
      call.saved->contents[kHeld] == static_cast<uint64_t>(Saved::kNothing)) {
    return std::nullopt;
  }
  return static_cast<Route>(call.saved->contents[kRoute]);
}

void settle_saved_state(Call& call, const jit::DeviceInfo& device, Budget& budget, Route wanted) {
  budget.serves_backward = call.has_backward && !call.problem.saved;
  if (!call.problem.saved) return;
  const bool filled = saved_route(call).has_value();
  const bool has_gradient =
      filled ? held_in(call) == Saved::kHiddenGradient
             : call.frozen_head &&
                   prefers_hidden_gradient(call.problem, device, call.shape, budget, wanted);
  if (has_gradient) use_hidden_gradient(call);
  if (!filled || call.problem.saves_hidden_gradient) return;
  // The planner will not count these bytes, since it does not choose them.
  const int64_t each = has_gradient ? call.problem.hidden * int64_t{sizeof(float)}
                                    : kept_in(call, nullptr).position_stride;
  const auto held = static_cast<size_t>(each * call.shape.tokens);
  if (held < budget.limit) budget.limit -= held;
  budget.has_kept_scores = !has_gradient && held > 0;
  if (!call.problem.saved) budget.saved = SIZE_MAX;
}

void follow_saved_state(Call& call, const Problem& planned) {
  if (!call.problem.saved || planned.saves_scores()) return;
  if (call.frozen_head || (saved_route(call) && held_in(call) == Saved::kHiddenGradient))
    use_hidden_gradient(call);
}

absl::StatusOr<Saved> read_saved(Steps& steps) {
  const Call& call = steps.call;
  const std::optional<Route> filled_by = saved_route(call);
  if (!filled_by) return invalid("no forward call has filled the saved state");
  if (call.saved->contents[kFingerprint] != fingerprint(call)) {
    return invalid("the saved state is from a forward call with other shapes or settings");
  }
  const Saved held = held_in(call);
  if ((held == Saved::kHiddenGradient) != call.problem.saves_hidden_gradient)
    return invalid(
        "the saved state and this plan differ in whether the head is frozen, or in their memory "
        "limit");
  if (held == Saved::kHiddenGradient) return held;
  if (*filled_by != steps.schedule.route) {
    return invalid("the saved state is from the ", name_of(*filled_by),
                   " route, and this plan takes the ", name_of(steps.schedule.route));
  }
  if (*filled_by != Route::kLean) return held;
  Buffers& buffers = steps.buffers;
  buffers.scores = buffers.kept_room = kept_in(call, buffers.kept_room.data);
  buffers.kept_columns = static_cast<int>(call.saved->contents[kKeptColumns]);
  const Buffer& state = call.saved->buffer;
  if (buffers.scores.row(call.shape.tokens) > static_cast<char*>(state.data) + state.bytes)
    return invalid("the saved state is smaller than it was in its forward call");
  return held;
}

void write_saved(const Call& call, Route route, int kept_columns, Saved held) {
  uint64_t* contents = call.saved->contents;
  contents[kHeld] = static_cast<uint64_t>(held);
  contents[kRoute] = static_cast<uint64_t>(route);
  contents[kFingerprint] = fingerprint(call);
  contents[kKeptColumns] = route == Route::kLean ? kept_columns : 0;
}

}  // namespace grpojit::head
