// All that a token's share of the loss needs but its statistics, so that a kernel can fetch it
// while it sums the token's row.
#pragma once

#include "templates/head/tokens.h"
#include "templates/objective/args.h"

namespace grpojit::kernel {

struct TokenInputs {
  float advantage;
  float old_logprob;
  float ref_logprob;
  float sampling_logprob;  // NaN if the sampler could not score the token.
  float importance_weight;
  float surrogate_input;
  float sequence_length;
  // What the aggregations, and the coefficients beta and entropy_coef, multiply each term by.
  float surrogate_weight;
  float kl_weight;
  float entropy_weight;
  float entropy_threshold;
  float loss_scale;
  bool on_policy;
  bool has_sampling_logprobs;
};

// What a token needs of the call's state. It is read apart from the operands, so that all the loads
// can be in flight together.
struct BatchCounts {
  int sequence_length;
  int live_tokens;
  int live_sequences;
  int entropy_kept;
  float entropy_threshold;
};

inline BatchCounts read_counts(const Batch& batch, const Token& token) {
  const Summary& summary = *batch.summary;
  const int* start = batch.sequence_starts + token.sequence;
  return {start[1] - start[0], summary.live_bounds[1], summary.live_sequences, summary.entropy_kept,
          summary.entropy_threshold};
}

// `operands` holds the token's value of each of `loss.operands`.
inline TokenInputs token_inputs(const Batch& batch, const Loss& loss, const BatchCounts& counts,
                                const float* operands) {
  const Normalisers& by = loss.normalisers;
  const auto length = static_cast<float>(counts.sequence_length);
  const auto live = static_cast<float>(counts.live_tokens);
  const auto own_sequences =
      static_cast<float>(by.skips_empty_sequences ? counts.live_sequences : batch.sequence_count);
  const float tokens =
      by.has_num_items ? larger(operands[Loss::kNumItems], 1.0F) / by.world_size : live;
  const float sequences =
      by.has_num_sequences ? operands[Loss::kNumSequences] / by.world_size : own_sequences;

  // `own_tokens` is how many of the call's tokens the term covers.
  const auto weight = [&](Aggregation aggregation, float own_tokens) {
    if (aggregation == Aggregation::kTokenWeights) return operands[Loss::kTokenWeight];
    if (aggregation == Aggregation::kTokenSum) return by.world_size;
    float divisor = sequences;
    if (aggregation == Aggregation::kTokenMean) divisor = tokens;
    if (aggregation == Aggregation::kSequenceMean) divisor *= length;
    if (aggregation == Aggregation::kFixedLength) divisor *= by.max_completion_length;
    if (aggregation == Aggregation::kMicroBatchTokenMean) divisor = own_tokens;
    if (aggregation == Aggregation::kMicroBatchSequenceMean)
      divisor = static_cast<float>(batch.sequence_count) * length;
    return 1 / divisor;
  };
  const auto term_weight = [&](float coefficient, Aggregation aggregation, float own_tokens) {
    return coefficient == 0 ? 0.0F : coefficient * weight(aggregation, own_tokens);
  };
  return {.advantage = operands[Loss::kAdvantage],
          .old_logprob = operands[Loss::kOldLogprob],
          .ref_logprob = operands[Loss::kRefLogprob],
          .sampling_logprob = operands[Loss::kSamplingLogprob],
          .importance_weight = operands[Loss::kImportanceWeight],
          .surrogate_input = operands[Loss::kSurrogateInput],
          .sequence_length = length,
          .surrogate_weight = weight(by.aggregation, live),
          .kl_weight = term_weight(loss.settings.beta, by.kl_aggregation, live),
          .entropy_weight = term_weight(loss.settings.entropy_coef, by.entropy_aggregation,
                                        static_cast<float>(counts.entropy_kept)),
          .entropy_threshold = counts.entropy_threshold,
          .loss_scale = operands[Loss::kLossScale],
          .on_policy = !loss.has(Loss::kOldLogprob),
          .has_sampling_logprobs = loss.has(Loss::kSamplingLogprob)};
}

}  // namespace grpojit::kernel
