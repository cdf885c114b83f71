// Combines a surrogate, a KL estimator, the masks and the aggregation into one token's share of
// the loss and of its gradient.
#pragma once

#include "templates/common/fields.h"
#include "templates/objective/kl.h"
#include "templates/objective/surrogate.h"

namespace grpojit::kernel {

// All that a token's share needs but its statistics, so a kernel can fetch it while it sums.
struct TokenInputs {
  float advantage;
  float old_logprob;
  float ref_logprob;
  float sampling_logprob;
  float importance_weight;
  float weight;
  float entropy_weight;
  float entropy_threshold;
  float loss_scale;
  bool on_policy;
  bool has_sampling_logprob;
};

struct Share {
  Terms terms;
  Coefficients direct;
  float by_mean;
  float by_own_mean;
};

struct SequenceSums {
  enum Index { kLogRatio, kOwnTerm, kFirstConstant, kSecondConstant, kDrift, kCount };
  double values[kCount];

  Sequence finish(int length) const {
    const auto mean = [&](Index index) { return static_cast<float>(values[index] / length); };
    return {
        static_cast<float>(length),
        Dual(mean(kLogRatio), 0, 1, 0),
        Dual(mean(kOwnTerm), 0, 0, 1),
        {static_cast<float>(values[kFirstConstant]), static_cast<float>(values[kSecondConstant])},
        mean(kDrift)};
  }
};

// The aggregation's weight for a token, and the weight of its entropy.
inline void weigh(const Batch& batch, const Loss& loss, const Token& token, const float* operands,
                  TokenInputs& inputs) {
  const Normalisers& by = loss.normalisers;
  const float tokens = by.has_num_items ? larger(operands[Loss::kNumItems], 1.0F) / by.world_size
                                        : static_cast<float>(batch.summary->live_bounds[1]);
  float divisor = by.has_num_sequences ? operands[Loss::kNumSequences] / by.world_size
                                       : static_cast<float>(batch.sequence_count);
  if (by.aggregation == Aggregation::kTokenMean) divisor = tokens;
  if (by.aggregation == Aggregation::kFixedLength) divisor *= by.max_completion_length;
  if (by.aggregation == Aggregation::kSequenceMean) {
    const int* start = batch.sequence_starts + token.sequence;
    divisor *= static_cast<float>(start[1] - start[0]);
  }
  inputs.weight = loss.has(Loss::kTokenWeight) ? operands[Loss::kTokenWeight] : 1 / divisor;
  inputs.entropy_weight =
      loss.settings.entropy_coef /
      (by.entropy_by_token_mean ? tokens : static_cast<float>(batch.summary->entropy_kept));
}

template <typename Policy, RatioLevel kLevel, typename Kl, bool kCorrectKlBias, bool kOffPolicyMask>
struct Objective {
  using Inputs = TokenInputs;

  static constexpr bool kNeedsSequence =
      Policy::kNeedsSequence || kLevel != RatioLevel::kToken || kOffPolicyMask;

  static constexpr int kOperands = Loss::kOperands;

  static Inputs assemble(const Batch& batch, const Loss& loss, int /*index*/, const Token& token,
                         const float* operands) {
    Inputs inputs{};
    inputs.advantage = operands[Loss::kAdvantage];
    inputs.old_logprob = operands[Loss::kOldLogprob];
    inputs.ref_logprob = operands[Loss::kRefLogprob];
    inputs.importance_weight = operands[Loss::kImportanceWeight];
    inputs.loss_scale = operands[Loss::kLossScale];
    inputs.entropy_threshold = batch.summary->entropy_threshold;
    inputs.on_policy = !loss.has(Loss::kOldLogprob);
    if constexpr (kOffPolicyMask) {
      inputs.sampling_logprob = operands[Loss::kSamplingLogprob];
      inputs.has_sampling_logprob = loss.has(Loss::kSamplingLogprob);
    }
    weigh(batch, loss, token, operands, inputs);
    return inputs;
  }

  static Inputs load(const Batch& batch, const Loss& loss, int index, const Token& token) {
    float operands[kOperands];
#pragma unroll
    for (int i = 0; i < kOperands; ++i) operands[i] = read_operand(loss.operands[i], token);
    return assemble(batch, loss, index, token, operands);
  }

  static void add_to_sequence(SequenceSums& sums, const Settings& settings, const Inputs& inputs,
                              const RowStatistics& row) {
    const Sample token = sample(inputs, row);
    const Summands summands = Policy::summands(token, settings);
    const float sampled = inputs.has_sampling_logprob ? inputs.sampling_logprob : token.old_logprob;
    sums.values[SequenceSums::kLogRatio] += token.log_ratio.value;
    sums.values[SequenceSums::kOwnTerm] += summands.own_term.value;
    sums.values[SequenceSums::kFirstConstant] += summands.constants[0];
    sums.values[SequenceSums::kSecondConstant] += summands.constants[1];
    sums.values[SequenceSums::kDrift] += sampled - row.logprob;
  }

  static float own_term_slope(const Settings& settings, const Inputs& inputs,
                              const RowStatistics& row) {
    return Policy::summands(sample(inputs, row), settings).own_term.by_logprob;
  }

  static Share share(const Settings& settings, const Inputs& inputs, const RowStatistics& row,
                     const Sequence& sequence) {
    Sample token = sample(inputs, row);
    Dual log_ratio = token.log_ratio;
    if constexpr (kLevel == RatioLevel::kSequence) log_ratio = sequence.mean_log_ratio;
    if constexpr (kLevel == RatioLevel::kSequenceToken) {
      log_ratio = with_value(token.logprob, sequence.mean_log_ratio.value);
    }
    token.ratio = exp(clamp(log_ratio, -kLogRatioLimit, kLogRatioLimit));

    const Outcome outcome = Policy::evaluate(token, sequence, settings);
    Dual total = outcome.loss;
    if constexpr (!Policy::kAppliesImportanceWeight) total = times(total, token.importance_weight);
    const bool low_entropy = row.entropy < inputs.entropy_threshold;
    const bool off_policy = kOffPolicyMask && token.advantage < 0 &&
                            sequence.mean_drift > settings.off_policy_mask_threshold;
    if (low_entropy || off_policy) total = 0;

    Dual kl = 0;
    if (settings.beta != 0) {
      kl = Kl::estimate(token.ref_logprob - token.logprob);
      if constexpr (kCorrectKlBias) kl *= token.ratio;
      total += times(kl, settings.beta);
    }
    const float entropy_weight = low_entropy ? 0.0F : inputs.entropy_weight;
    const float scale = inputs.weight * inputs.loss_scale;
    return {{inputs.weight * total.value - entropy_weight * row.entropy, kl.value,
             outcome.clipped_low, outcome.clipped_high},
            {scale * total.by_logprob, -entropy_weight * inputs.loss_scale},
            scale * total.by_mean,
            scale * total.by_own_mean};
  }

  // All of an objective that needs no sequence.
  static Coefficients apply(const Batch& batch, const Loss& loss, int index, const Inputs& inputs,
                            const RowStatistics& row, bool publish) {
    const Share result = share(loss.settings, inputs, row, Sequence{});
    if (publish) {
      batch.terms[index] = result.terms;
      batch.coefficients[index] = result.direct;
    }
    return result.direct;
  }

 private:
  static Dual times(Dual x, float factor) { return chain(x, x.value * factor, factor); }

  static Sample sample(const Inputs& inputs, const RowStatistics& row) {
    const float old = inputs.on_policy ? row.logprob : inputs.old_logprob;
    const Dual logprob(row.logprob, 1, 0, 0);
    return {logprob,
            with_value(logprob, inputs.on_policy ? 0.0F : row.logprob - old),
            1,
            old,
            inputs.ref_logprob,
            inputs.advantage,
            inputs.importance_weight};
  }
};

}  // namespace grpojit::kernel
