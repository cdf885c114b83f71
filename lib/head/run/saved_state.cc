#include "lib/head/run/saved_state.h"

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

}  // namespace

void read_saved_state(Call& call) {
  if (call.saved == nullptr || !call.problem.is_backward()) return;
  const uint64_t* contents = call.saved->contents;
  call.facts.held = static_cast<Saved>(contents[kHeld]);
  call.facts.saved_route = static_cast<Route>(contents[kRoute]);
  call.facts.kept_columns =
      static_cast<int>(std::min<uint64_t>(contents[kKeptColumns], call.problem.vocab));
}

absl::Status check_saved_state(const Call& call, const Choices& choices) {
  const Facts& facts = call.facts;
  if (facts.held == Saved::kNothing) return invalid("no forward call has filled the saved state");
  if (call.saved->contents[kFingerprint] != fingerprint(call))
    return invalid("the saved state is from a forward call with other shapes or settings");
  if ((facts.held == Saved::kHiddenGradient) != choices.problem.saves_hidden_gradient) {
    return invalid(
        "the saved state and this plan differ in whether the head is frozen, or in their "
        "memory limit");
  }
  if (facts.held != Saved::kHiddenGradient && facts.saved_route != choices.schedule.route) {
    return invalid("the saved state is from the ", name_of(facts.saved_route),
                   " route, and this plan takes the ", name_of(choices.schedule.route));
  }
  return absl::OkStatus();
}

void record_saved_state(const Call& call, const Choices& choices, bool succeeded) {
  const Schedule& schedule = choices.schedule;
  uint64_t* contents = call.saved->contents;
  if (call.problem.is_backward()) {
    // A backward uses up the scores, and only reads a hidden gradient.
    if (call.facts.held == Saved::kScores)
      contents[kHeld] = static_cast<uint64_t>(Saved::kStatistics);
    return;
  }
  contents[kHeld] = static_cast<uint64_t>(succeeded ? saved_by(choices) : Saved::kNothing);
  contents[kRoute] = static_cast<uint64_t>(schedule.route);
  contents[kFingerprint] = fingerprint(call);
  contents[kKeptColumns] = schedule.kept_columns;
}

}  // namespace grpojit::head
