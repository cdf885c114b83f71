// The last kernel of a loss: sums the tokens' terms, in double and in a fixed order.
#pragma once

#include "templates/head/batch/spoil.h"

namespace grpojit::kernel {

GRPOJIT_INLINE void store_number(float* output, double value) {
  if (output != nullptr) *output = static_cast<float>(value);
}

GRPOJIT_INLINE void publish_sampler_metrics(const PublishArgs& args, Team team, int live) {
  double kl = 0;
  double ratio = 0;
  float least = live == 0 ? 0.0F : infinity();
  float greatest = 0;
  int cut = 0;
#pragma unroll 4
  for (int slot = team.rank(); slot < live; slot += Team::kSize) {
    const int index = args.batch.live[slot];
    const SamplerTerms terms = args.batch.sampler_terms[index];
    kl += expm1(terms.log_ratio) - terms.log_ratio;
    ratio += terms.ratio;
    least = smaller(least, terms.ratio);
    greatest = larger(greatest, terms.ratio);
    cut += args.batch.terms[index].sampler_cut ? 1 : 0;
  }
  kl = team.sum(kl);
  ratio = team.sum(ratio);
  least = team.minimum(least);
  greatest = -team.minimum(-greatest);
  cut = team.sum(cut);
  if (team.rank() != 0) return;

  const double per_token = 1.0 / larger(live, 1);
  store_number(args.metrics[metric::kSamplerKl], kl * per_token);
  store_number(args.metrics[metric::kLeastSamplerRatio], least);
  store_number(args.metrics[metric::kMeanSamplerRatio], ratio * per_token);
  store_number(args.metrics[metric::kGreatestSamplerRatio], greatest);
  store_number(args.metrics[metric::kSamplerCutRatio], cut * per_token);
}

// The host has checked those of these that are numbers, and cannot see those that are tensors.
GRPOJIT_INLINE Fault fault_in_settings(const PublishArgs& args) {
  const float items = read_operand(args.num_items, {});
  const float sequences = read_operand(args.num_sequences, {});
  if (!(abs(read_operand(args.loss_scale, {})) < infinity())) return Fault::kLossScale;
  if (!(items >= 0 && items < infinity())) return Fault::kNumItems;
  return sequences > 0 && sequences < infinity() ? Fault::kNone : Fault::kNumSequences;
}

GRPOJIT_KERNEL(publish_loss, PublishArgs) {
  const Batch& batch = args.batch;
  const int live = batch.summary->live_bounds[1];
  const Fault fault = fault_in_settings(args);
  if (args.has_sampler_terms) publish_sampler_metrics(args, team, live);
  double loss = 0;
  double approx_kl = 0;
  double kl = 0;
  double entropy = 0;
  int low = 0;
  int high = 0;
#pragma unroll 4
  for (int slot = team.rank(); slot < live; slot += Team::kSize) {
    const int index = batch.live[slot];
    const Terms terms = batch.terms[index];
    loss += terms.loss;
    approx_kl -= terms.log_ratio;
    kl += terms.kl;
    entropy += batch.statistics[index].entropy;
    low += terms.clipped_low ? 1 : 0;
    high += terms.clipped_high ? 1 : 0;
  }
  loss = team.sum(loss);
  if (args.metrics[metric::kApproxKl] != nullptr) approx_kl = team.sum(approx_kl);
  kl = team.sum(kl);
  entropy = team.sum(entropy);
  low = team.sum(low);
  high = team.sum(high);
  loss *= read_operand(args.loss_scale, {});
  if (batch.summary->status != 0 || fault != Fault::kNone) loss = not_a_number();
  if (loss != loss) spoil(batch, args.gradients, team);
  if (team.rank() != 0) return;

  if (fault != Fault::kNone) report_fault(args.status, fault, 0);
  const double per_token = 1.0 / larger(live, 1);
  // Those that this call has no data for are 0.
  for (int id = metric::kSamplerKl; !args.has_sampler_terms && id <= metric::kSamplerCutRatio; ++id)
    store_number(args.metrics[id], 0);
  store_number(args.loss, loss);
  store_number(args.metrics[metric::kKl], kl * per_token);
  store_number(args.metrics[metric::kMeanEntropy], entropy * per_token);
  store_number(args.metrics[metric::kClipRatio], (low + high) * per_token);
  store_number(args.metrics[metric::kClipRatioLow], low * per_token);
  store_number(args.metrics[metric::kClipRatioHigh], high * per_token);
  store_number(args.metrics[metric::kApproxKl], approx_kl * per_token);
}

}  // namespace grpojit::kernel
