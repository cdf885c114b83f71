// The last kernel of a loss: sums the tokens' terms, in double and in a fixed order.
#pragma once

#include "templates/common/fields.h"
#include "templates/common/team.h"

namespace grpojit::kernel {

GRPOJIT_KERNEL(publish_loss, PublishArgs) {
  const Batch& batch = args.batch;
  const int live = batch.summary->live_bounds[1];
  double loss = 0;
  double kl = 0;
  double entropy = 0;
  int low = 0;
  int high = 0;
#pragma unroll 4
  for (int slot = team.rank(); slot < live; slot += Team::kSize) {
    const int index = batch.live[slot];
    const Terms terms = batch.terms[index];
    loss += terms.loss;
    kl += terms.kl;
    entropy += batch.statistics[index].entropy;
    low += terms.clipped_low ? 1 : 0;
    high += terms.clipped_high ? 1 : 0;
  }
  loss = team.sum(loss);
  kl = team.sum(kl);
  entropy = team.sum(entropy);
  low = team.sum(low);
  high = team.sum(high);
  if (team.rank() != 0) return;

  const auto store = [](float* output, double value) {
    if (output != nullptr) *output = static_cast<float>(value);
  };
  const double per_token = 1.0 / larger(live, 1);
  store(args.loss,
        batch.summary->status != 0 ? not_a_number() : loss * read_operand(args.loss_scale, {}));
  store(args.metrics[metric::kKl], kl * per_token);
  store(args.metrics[metric::kMeanEntropy], entropy * per_token);
  store(args.metrics[metric::kClipRatio], (low + high) * per_token);
  store(args.metrics[metric::kClipRatioLow], low * per_token);
  store(args.metrics[metric::kClipRatioHigh], high * per_token);
}

}  // namespace grpojit::kernel
