#include "lib/head/saved_state.h"

#include <absl/hash/hash.h>

#include <tuple>

namespace grpojit::head {
namespace {

enum Slot : uint8_t { kHeld, kRoute, kFingerprint };

uint64_t fingerprint(const Call& call) {
  const Problem& problem = call.problem;
  const bool own_temperatures = call[tensor::kTemperature].data != nullptr;
  return absl::HashOf(std::tie(own_temperatures, call.shape.tokens, call.shape.sequences,
                               problem.vocab, problem.hidden, problem.dtype, problem.bias,
                               problem.softcap, call.transform.exponent, call.transform.cap_scale,
                               call.shape.ranks, call.shard.first_id));
}

}  // namespace

std::optional<Route> saved_route(const Call& call) {
  if (!call.problem.is_backward() || call.saved == nullptr ||
      call.saved->contents[kHeld] == static_cast<uint64_t>(Saved::kNothing)) {
    return std::nullopt;
  }
  return static_cast<Route>(call.saved->contents[kRoute]);
}

absl::StatusOr<Saved> read_saved(const Call& call, Route route) {
  const std::optional<Route> filled_by = saved_route(call);
  if (!filled_by) return invalid("no forward call has filled the saved state");
  if (call.saved->contents[kFingerprint] != fingerprint(call)) {
    return invalid("the saved state is from a forward call with other shapes or settings");
  }
  if (*filled_by != route) {
    return invalid("the saved state is from the ", name_of(*filled_by),
                   " route, and this plan takes the ", name_of(route));
  }
  return static_cast<Saved>(call.saved->contents[kHeld]);
}

void write_saved(const Call& call, Route route, Saved held) {
  call.saved->contents[kHeld] = static_cast<uint64_t>(held);
  call.saved->contents[kRoute] = static_cast<uint64_t>(route);
  call.saved->contents[kFingerprint] = fingerprint(call);
}

}  // namespace grpojit::head
