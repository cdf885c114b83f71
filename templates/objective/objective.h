// Combines a surrogate, a KL estimator, the masks and the aggregations into one token's share of
// the loss and of its gradient.
//
// A NaN that is read must reach the loss. So a mask multiplies by 0, and never replaces a value.
#pragma once

#include "templates/objective/kl.h"
#include "templates/objective/sampler.h"
#include "templates/objective/surrogate.h"
#include "templates/objective/token_inputs.h"

namespace grpojit::kernel {

struct Share {
  Terms terms;
  SamplerTerms sampler_terms;
  Coefficients direct;
  float by_mean;
  float by_own_mean;
};

// A caller who checks the loss must not miss a gradient that is not finite.
inline float loss_or_nan(float loss, const Coefficients& slopes) {
  return abs(slopes.logprob) + abs(slopes.entropy) < infinity() ? loss : not_a_number();
}

inline void store_share(const Batch& batch, int index, const TokenInputs& inputs, Share share) {
  share.terms.loss = loss_or_nan(share.terms.loss, share.direct);
  batch.terms[index] = share.terms;
  batch.coefficients[index] = share.direct;
  if (inputs.has_sampling_logprobs) batch.sampler_terms[index] = share.sampler_terms;
}

struct SequenceSums {
  enum Index {
    kLogRatio,
    kOwnSummand,
    kFirstConstant,
    kSecondConstant,
    kDrift,
    kSamplerLogRatio,
    kCount
  };
  double values[kCount];

  Sequence finish(int length) const {
    const auto sum = [&](Index index) { return static_cast<float>(values[index]); };
    const auto mean = [&](Index index) { return static_cast<float>(values[index] / length); };
    return {variable(mean(kLogRatio), Dual::kMeanLogRatio),
            variable(mean(kOwnSummand), Dual::kOwnMean),
            {sum(kFirstConstant), sum(kSecondConstant)},
            mean(kDrift),
            sum(kSamplerLogRatio)};
  }
};

// kBySequence says that a token's share depends on the rest of its sequence.
template <typename Policy, RatioLevel kLevel, typename Kl, bool kCorrectKlBias, bool kBySequence>
struct Objective {
  using Inputs = TokenInputs;

  static constexpr bool kNeedsSequence = kBySequence;
  static constexpr int kOperands = Loss::kOperands;

  static BatchCounts fetch(const Batch& batch, int /*index*/, const Token& token) {
    return read_counts(batch, token);
  }

  static Inputs assemble(const Batch& batch, const Loss& loss, const BatchCounts& counts,
                         const float* operands) {
    return token_inputs(batch, loss, counts, operands);
  }

  static Inputs load(const Batch& batch, const Loss& loss, int /*index*/, const Token& token) {
    const BatchCounts counts = read_counts(batch, token);
    float operands[kOperands];
#pragma unroll
    for (int i = 0; i < kOperands; ++i) operands[i] = read_operand(loss.operands[i], token);
    return token_inputs(batch, loss, counts, operands);
  }

  static void add_to_sequence(SequenceSums& sums, const Settings& settings, const Inputs& inputs,
                              const RowStatistics& row) {
    const Sample token = sample(settings, inputs, row);
    const Summands summands = Policy::summands(token, settings);
    float drift = -token.log_ratio.value;
    if (inputs.has_sampling_logprobs)
      drift = is_nan(inputs.sampling_logprob) ? 0.0F : inputs.sampling_logprob - row.logprob;
    sums.values[SequenceSums::kLogRatio] += token.log_ratio.value;
    sums.values[SequenceSums::kOwnSummand] += summands.own_summand.value;
    sums.values[SequenceSums::kFirstConstant] += summands.constants[0];
    sums.values[SequenceSums::kSecondConstant] += summands.constants[1];
    sums.values[SequenceSums::kDrift] += drift;
    sums.values[SequenceSums::kSamplerLogRatio] += token.sampler_log_ratio;
  }

  static float own_summand_slope(const Settings& settings, const Inputs& inputs,
                                 const RowStatistics& row) {
    return Policy::summands(sample(settings, inputs, row), settings).own_summand.by[Dual::kLogprob];
  }

  static Share share(const Settings& settings, const Inputs& inputs, const RowStatistics& row,
                     const Sequence& sequence) {
    Sample token = sample(settings, inputs, row);
    if (kBySequence && settings.sampler_level != SamplerLevel::kToken) {
      const float count =
          settings.sampler_level == SamplerLevel::kGeometric ? token.sequence_length : 1.0F;
      token.sampler = sampler_ratio(sequence.sampler_log_ratio / count, settings);
      token.sequence_weight *= token.sampler.weight(settings);
    }
    Dual log_ratio = token.log_ratio;
    if constexpr (kLevel == RatioLevel::kSequence) log_ratio = sequence.mean_log_ratio;
    if constexpr (kLevel == RatioLevel::kSequenceToken)
      log_ratio = with_value(token.logprob, sequence.mean_log_ratio.value);
    token.ratio = ratio_of(log_ratio, settings);

    const Outcome outcome = Policy::evaluate(token, sequence, settings);
    const bool low_entropy = row.entropy < inputs.entropy_threshold;
    float weight = low_entropy ? 0.0F : inputs.surrogate_weight;
    if constexpr (kBySequence) weight *= off_policy_mask(token, sequence, settings);
    if constexpr (!Policy::kAppliesImportanceWeight)
      weight *= token.token_weight * token.sequence_weight;
    Dual total = times(outcome.loss, weight) -
                 times(token.entropy, low_entropy ? 0.0F : inputs.entropy_weight);

    Dual kl = 0;
    if (settings.beta != 0) {
      kl = Kl::estimate(token.ref_logprob - token.logprob);
      if constexpr (kCorrectKlBias) {
        const bool own_ratio = kLevel != RatioLevel::kToken && settings.token_level_kl_correction;
        kl *= own_ratio ? ratio_of(token.log_ratio, settings) : token.ratio;
      }
      total += times(kl, inputs.kl_weight);
    }
    const Dual scaled = times(total, inputs.loss_scale);
    return {{.loss = total.value,
             .kl = kl.value,
             .log_ratio = token.log_ratio.value,
             .sampler_cut = token.sampler.cut,
             .clipped_low = outcome.clipped_low,
             .clipped_high = outcome.clipped_high},
            {token.sampler_log_ratio, token.sampler.value},
            {scaled.by[Dual::kLogprob], scaled.by[Dual::kEntropy]},
            scaled.by[Dual::kMeanLogRatio],
            scaled.by[Dual::kOwnMean]};
  }

  // All of an objective that needs no sequence.
  static Coefficients apply(const Batch& batch, const Loss& loss, int index, const Inputs& inputs,
                            const RowStatistics& row, bool publish) {
    const Share result = share(loss.settings, inputs, row, Sequence{});
    if (publish) store_share(batch, index, inputs, result);
    return result.direct;
  }

 private:
  static Dual times(Dual x, float factor) { return chain(x, x.value * factor, factor); }

  static Dual ratio_of(Dual log_ratio, const Settings& settings) {
    return exp(clamp(log_ratio, settings.log_ratio_min, settings.log_ratio_max));
  }

  static float off_policy_mask(const Sample& token, const Sequence& sequence,
                               const Settings& settings) {
    if (settings.off_policy_mask_threshold == infinity()) return 1;
    if (is_nan(sequence.mean_drift)) return not_a_number();
    return token.advantage < 0 && sequence.mean_drift > settings.off_policy_mask_threshold ? 0 : 1;
  }

  static Sample sample(const Settings& settings, const Inputs& inputs, const RowStatistics& row) {
    const float old = inputs.on_policy ? row.logprob : inputs.old_logprob;
    const Dual logprob = variable(row.logprob, Dual::kLogprob);
    Sample token{
        .logprob = logprob,
        .entropy = variable(row.entropy, Dual::kEntropy),
        .log_ratio = with_value(logprob, inputs.on_policy ? 0.0F : row.logprob - old),
        .old_logprob = old,
        .ref_logprob = inputs.ref_logprob,
        .sampling_logprob = old,
        .advantage = inputs.advantage,
        .surrogate_input = inputs.surrogate_input,
        .sequence_length = inputs.sequence_length,
        .token_weight = settings.weights_per_sequence ? 1.0F : inputs.importance_weight,
        .sequence_weight = settings.weights_per_sequence ? inputs.importance_weight : 1.0F};
    if (!inputs.has_sampling_logprobs) return token;
    // A token that the sampler could not score counts as one on which the two agree.
    const float sampler_log_ratio = old - inputs.sampling_logprob;
    if (!is_nan(sampler_log_ratio)) {
      token.sampling_logprob = inputs.sampling_logprob;
      token.sampler_log_ratio = sampler_log_ratio;
    }
    if (settings.sampler_level == SamplerLevel::kToken) {
      token.sampler = sampler_ratio(token.sampler_log_ratio, settings);
      token.token_weight *= token.sampler.weight(settings);
    }
    return token;
  }
};

}  // namespace grpojit::kernel
