// Bad data must show in the gradients as well as in the loss, since a gradient scaler and a check
// of the norm look only at them.
#pragma once

#include "templates/device/runs.h"
#include "templates/device/team.h"
#include "templates/head/tokens.h"

namespace grpojit::kernel {

// Writes a NaN into every row, as the caller may use only some.
GRPOJIT_OUTLINE void spoil(Batch batch, Gradients gradients, Team team) {
  const auto spoil_row = [](char* row, Element element) {
    const float value[kRun] = {not_a_number()};
    store_run(row, element, 0, 1, value);
  };
  const auto& [rows, weight, bias, vocab] = gradients;
#pragma unroll 1
  for (int i = team.rank(); rows.data != nullptr && i < batch.token_count; i += Team::kSize)
    spoil_row(rows.at(batch.tokens[i].sequence, batch.tokens[i].position), rows.element);
#pragma unroll 1
  for (int id = team.rank(); weight.data != nullptr && id < vocab; id += Team::kSize)
    spoil_row(weight.row(id), weight.element);
  if (bias.data != nullptr && team.rank() == 0) spoil_row(bias.data, bias.element);
}

// The last kernel of a backward. A refused token does no harm if the caller has left it out.
GRPOJIT_KERNEL(spoil_gradients, SpoilArgs) {
  const auto fault = static_cast<Fault>(args.batch.summary->status >> 32);
  if (fault == Fault::kNone) return;
  const Upstream& upstream = args.upstream;
  const bool is_of_a_token = fault == Fault::kTokenId || fault == Fault::kTemperature;
  int used =
      is_of_a_token && (upstream.logprobs.data != nullptr || upstream.entropy.data != nullptr) ? 0
                                                                                               : 1;
#pragma unroll 1
  for (int i = team.rank(); used == 0 && i < args.batch.token_count; i += Team::kSize) {
    const Token token = args.batch.tokens[i];
    if (token.is_faulty() &&
        (read_or(upstream.logprobs, token, 0) != 0 || read_or(upstream.entropy, token, 0) != 0))
      used = 1;
  }
  if (team.sum(used) != 0) spoil(args.batch, args.gradients, team);
}

}  // namespace grpojit::kernel
