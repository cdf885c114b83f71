// The kernels before and after the rows. One thread takes one token.
#pragma once

#include "templates/device/team.h"
#include "templates/distill/formulas.h"
#include "templates/objective/token_inputs.h"

namespace grpojit::kernel {

// A live token's weight in the loss, without `loss_scale`.
GRPOJIT_INLINE float weight_in_loss(const DivergenceTokenArgs& args, const Token& token) {
  float operands[Loss::kOperands] = {};
  const auto take = [&](Loss::Index id) {
    operands[id] = read_operand(args.loss.operands[id], token);
  };
  take(Loss::kTokenWeight);
  take(Loss::kNumItems);
  take(Loss::kNumSequences);
  return token_inputs(args.batch, args.loss, read_counts(args.batch, token), operands)
      .surrogate_weight;
}

GRPOJIT_KERNEL(weigh_tokens, DivergenceTokenArgs) {
  const int index = team.block() * Team::kSize + team.rank();
  if (index >= args.batch.token_count) return;
  const Token token = args.batch.tokens[index];
  if (token.target == kMasked) return;
  Coefficients& coefficients = args.batch.coefficients[index];
  if (args.is_loss) {
    const float weight = weight_in_loss(args, token);
    args.batch.terms[index] = {.loss = weight};
    coefficients.entries = weight * read_operand(args.loss.operands[Loss::kLossScale], token);
  } else {
    coefficients.logprob = read_or(args.grad_logprobs, token, 0);
    coefficients.entries = read_or(args.grad_divergence, token, 0);
  }
}

// It also leaves a loss's terms where the head's `publish_loss` sums them.
GRPOJIT_KERNEL(publish_divergences, DivergenceTokenArgs) {
  const int index = team.block() * Team::kSize + team.rank();
  if (index >= args.batch.token_count) return;
  const Token token = args.batch.tokens[index];
  if (token.target == kMasked)
    return write(args.divergences, token, token.is_faulty() ? not_a_number() : 0.0F);
  const Softmaxes softmaxes = args.results.softmaxes[index];
  const float divergence = divergence_of(args.divergence, args.results.kls[index]);
  write(args.divergences, token, divergence);
  publish_statistics(args.batch, args.outputs, index, token,
                     {softmaxes.logprob, softmaxes.entropy});
  if (!args.is_loss) return;
  Terms& terms = args.batch.terms[index];
  terms = {.loss = weigh(terms.loss, divergence), .kl = divergence};
}

}  // namespace grpojit::kernel
