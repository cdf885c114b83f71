#include "tools/reference/policies.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <random>

namespace grpojit::reference {
namespace {

using tools::Array;

// The logits come from the first few of H alone. In the next the weight is 0, and in the last the
// hidden states are, so either can be shaped there without moving a logit.
constexpr int64_t kLogitSize = 4;
constexpr int64_t kOnlyInputs = 20;
constexpr int64_t kHiddenSize = 40;
constexpr int64_t kPolicySequences = 4;
constexpr int kLikelyIds = 400;

Array policy_weight(Policy policy, const PolicyShape& shape, std::mt19937& random) {
  std::normal_distribution<double> normal;
  std::vector<int> ranks(shape.vocab);
  std::iota(ranks.begin(), ranks.end(), 0);
  std::ranges::shuffle(ranks, random);
  Array weight(shape.dtype, {shape.vocab, kHiddenSize});
  for (int64_t id = 0; id < shape.vocab; ++id) {
    const bool likely = ranks[id] < kLikelyIds;
    const double size = policy == Policy::kAlikeCandidates && likely ? 0.01 : 1;
    double shift = policy == Policy::kLargeMeanRow ? 30 : 0;
    if (policy == Policy::kAlignedTails && ranks[id] % 2 == 0 && !likely) shift = 300;
    weight.set(id * kHiddenSize, -std::log(1 + ranks[id]) / 64);
    for (int64_t i = 1; i < kLogitSize; ++i) weight.set(id * kHiddenSize + i, normal(random) / 64);
    for (int64_t i = kOnlyInputs; i < kHiddenSize; ++i)
      weight.set(id * kHiddenSize + i, shift + size * normal(random));
  }
  return weight;
}

int64_t draw_id(const std::vector<double>& logit_weights, const Array& hidden, int64_t token,
                std::mt19937& random) {
  std::vector<double> odds(logit_weights.size() / kLogitSize);
  for (int64_t i = 0; i < kLogitSize; ++i) {
    const double input = hidden.get(token * kHiddenSize + i);
    for (size_t id = 0; id < odds.size(); ++id)
      odds[id] += input * logit_weights[id * kLogitSize + i];
  }
  for (double& logit : odds) logit = std::exp(logit);
  return std::discrete_distribution<int64_t>(odds.begin(), odds.end())(random);
}

}  // namespace

tools::Case policy_case(Policy policy, const PolicyShape& shape, unsigned seed) {
  std::mt19937 random(seed);
  std::normal_distribution<double> normal;
  std::uniform_real_distribution<double> uniform;
  const Array weight = policy_weight(policy, shape, random);
  std::vector<double> logit_weights(shape.vocab * kLogitSize);
  for (int64_t i = 0; i < std::ssize(logit_weights); ++i)
    logit_weights[i] = weight.get(i / kLogitSize * kHiddenSize + i % kLogitSize);

  Array hidden(shape.dtype, {kPolicySequences, shape.positions, kHiddenSize});
  Array ids(DType::kInt64, {kPolicySequences, shape.positions});
  Array mask(DType::kBool, ids.shape);
  Array advantages(DType::kFloat32, ids.shape);
  for (int64_t token = 0; token < ids.size(); ++token) {
    const int64_t row = token * kHiddenSize;
    if (policy == Policy::kCancellingTokens && token % 2 == 1) {
      // The pair's likely ids cancel, and its tails do not.
      for (int64_t i = 0; i < kOnlyInputs; ++i)
        hidden.set(row + i, hidden.get(row - kHiddenSize + i) * (i == 0 ? 1.01 : 1));
      ids.set(token, ids.get(token - 1));
      mask.set(token, mask.get(token - 1));
      advantages.set(token, -advantages.get(token - 1));
      continue;
    }
    const bool flat = policy == Policy::kFlat || (policy == Policy::kMixed && token % 4 == 0);
    hidden.set(row, flat ? 0 : 64 * (1.9 + 3 * uniform(random)));
    for (int64_t i = 1; i < kOnlyInputs; ++i) hidden.set(row + i, (flat ? 8 : 40) * normal(random));
    // Now and then the token is one that the policy finds very improbable.
    ids.set(token, token % 50 == 8
                       ? std::floor(uniform(random) * static_cast<double>(shape.vocab))
                       : static_cast<double>(draw_id(logit_weights, hidden, token, random)));
    mask.set(token, uniform(random) > 0.1 ? 1 : 0);
    advantages.set(token, uniform(random) > 0.1 ? normal(random) : 0);
  }
  return {.inputs = {{"hidden", hidden},
                     {"weight", weight},
                     {"token_ids", ids},
                     {"mask", mask},
                     {"advantages", advantages}}};
}

tools::Case with_upstream(tools::Case source, double scale) {
  Array upstream = source.inputs.extract("advantages").mapped();
  for (int64_t i = 0; i < upstream.size(); ++i) upstream.set(i, scale * upstream.get(i));
  source.inputs["grad_logprobs"] = upstream;
  return source;
}

}  // namespace grpojit::reference
