#include "tools/reference/reference.h"

#include <algorithm>
#include <cmath>
#include <functional>

#include "tools/reference/model.h"

namespace grpojit::reference {
namespace {

// The objective with every default that its loss type stands for written out.
Objective spelt_out(Objective o) {
  const LossType type = o.loss_type;
  const auto is = [&](auto... types) { return ((type == types) || ...); };
  using enum LossType;
  if (!o.aggregation) {
    o.aggregation = Aggregation::kTokenMean;
    if (is(kGrpo, kSapo, kGeoMean, kGspo, kGmpo)) o.aggregation = Aggregation::kSequenceMean;
    if (is(kDrGrpo)) o.aggregation = Aggregation::kFixedLength;
    if (is(kLuspo)) o.aggregation = Aggregation::kSequenceSum;
    if (is(kBnpo)) o.aggregation = Aggregation::kMicroBatchTokenMean;
  }
  const bool adds_up = (o.num_items_in_batch || o.num_sequences) &&
                       o.aggregation < Aggregation::kMicroBatchTokenMean;
  o.entropy_aggregation = o.entropy_aggregation.value_or(adds_up || is(kDapo, kCispo, kVespo)
                                                             ? Aggregation::kTokenMean
                                                             : Aggregation::kMicroBatchTokenMean);
  o.importance_sampling_level = o.importance_sampling_level.value_or(
      is(kGspo, kLuspo) ? ImportanceSamplingLevel::kSequence : ImportanceSamplingLevel::kToken);
  const double usual = is(kGmpo) ? 0.4 : 0.2;
  o.epsilon_low = o.epsilon_low.value_or(is(kGspo) ? 3e-4 : usual);
  o.epsilon_high = o.epsilon_high.value_or(is(kGspo) ? 4e-4 : (is(kCispo) ? 5 : usual));
  if (is(kGmpo)) o.loss_type = kGeoMean;
  return o;
}

struct Token {
  int64_t index;
  double logprob;  // As the stop-gradient sees it; the finite differences leave it alone.
  double old;
  double ref;
  double advantage;
  double sampling;
  // The importance weight's two factors: the token's own, and the one that its sequence shares.
  double own_importance;
  double shared_importance;
  double sampler_ratio = 1;
  bool sampler_cut = false;
  double weight = 0;
  double kl_weight = 0;
  double entropy_weight = 0;
  bool kept = true;

  double sampler_log_ratio() const { return std::isnan(old - sampling) ? 0 : old - sampling; }
};

using Sequence = std::vector<Token>;

template <typename Value>
double mean_of(const Sequence& tokens, Value value) {
  double sum = 0;
  for (const Token& token : tokens) sum += value(token);
  return sum / static_cast<double>(tokens.size());
}

void correct_for_sampler(const Objective& o, Sequence& tokens) {
  const double mean = mean_of(tokens, std::mem_fn(&Token::sampler_log_ratio));
  for (Token& token : tokens) {
    const double by_level[] = {token.sampler_log_ratio(), mean * static_cast<double>(tokens.size()),
                               mean};
    const double ratio = token.sampler_ratio =
        std::exp(by_level[static_cast<int>(o.sampler_level)]);
    if (o.sampler_correction == SamplerCorrection::kNone) continue;
    token.sampler_ratio =
        std::clamp(ratio, o.sampler_ratio_min.value_or(0), o.sampler_ratio_max.value_or(INFINITY));
    token.sampler_cut = token.sampler_ratio != ratio;
    if (token.sampler_cut && o.sampler_correction == SamplerCorrection::kMask)
      token.sampler_ratio = 0;
    (o.sampler_level == SamplerLevel::kToken ? token.own_importance : token.shared_importance) *=
        token.sampler_ratio;
  }
}

struct Term {
  double surrogate = 0;
  double kl = 0;
  bool low = false;
  bool high = false;
};

// One sequence's terms, when the log-prob of the token `moved` is `step` away from its own.
class SequenceTerms {
 public:
  SequenceTerms(const Objective& objective, const Sequence& tokens)
      : o_(objective),
        tokens_(tokens),
        low_(objective.epsilon_low.value_or(0)),
        high_(objective.epsilon_high.value_or(0)) {
    mean_d_ = mean_of(tokens, [](const Token& t) { return t.logprob - t.old; });
    mean_clipped_d_ = mean_of(tokens, [&](const Token& t) { return clipped_d(t, t.logprob); });
    mean_advantage_ = mean_of(tokens, [](const Token& t) { return t.advantage; });
    geometric_weight_ = std::exp(mean_of(tokens, [&](const Token& t) {
      return std::log(t.own_importance + o_.geo_mean_weight_epsilon);
    }));
    drift_ = mean_of(
        tokens, [](const Token& t) { return std::isnan(t.sampling) ? 0 : t.sampling - t.logprob; });
    const auto bounded = [](double x) { return std::clamp(x, std::log(1e-8), 20.0); };
    const double log_ratios = length() * mean_of(tokens, [&](const Token& t) {
                                return vespo_drops(t) ? 0
                                                      : std::clamp(t.logprob - t.old, -20.0, 20.0) +
                                                            bounded(std::log(t.own_importance));
                              });
    vespo_u_ = bounded(log_ratios + bounded(std::log(tokens[0].shared_importance)));
  }

  Term term(const Token& token, const Token* moved = nullptr, double step = 0) const {
    const double l = token.logprob + (&token == moved ? step : 0);
    double log_ratio = l - token.old;
    double frozen_log_ratio = token.logprob - token.old;
    if (o_.importance_sampling_level != ImportanceSamplingLevel::kToken) {
      frozen_log_ratio = mean_d_;
      const bool shared = o_.importance_sampling_level == ImportanceSamplingLevel::kSequence;
      log_ratio = mean_d_ + (shared ? step / length() : l - token.logprob);
    }
    double mean_clipped_d = mean_clipped_d_;
    if (moved != nullptr)
      mean_clipped_d +=
          (clipped_d(*moved, moved->logprob + step) - clipped_d(*moved, moved->logprob)) / length();

    Term result =
        surrogate(token, l, ratio_of(log_ratio), ratio_of(frozen_log_ratio), mean_clipped_d);
    if (o_.loss_type == LossType::kVespo) {
      if (vespo_drops(token)) result.surrogate = 0;
    } else {
      result.surrogate *=
          token.shared_importance *
          (o_.loss_type == LossType::kGeoMean ? geometric_weight_ : token.own_importance);
    }
    const bool off_policy = o_.off_policy_mask_threshold && token.advantage < 0 &&
                            drift_ > *o_.off_policy_mask_threshold;
    if (off_policy || !token.kept) result.surrogate = 0;
    if (o_.beta != 0) result.kl = kl(token, l);
    if (o_.use_bias_correction_kl)
      result.kl *= ratio_of(o_.token_level_kl_correction ? l - token.old : log_ratio);
    return result;
  }

  double weighted(const Token& token, const Token* moved = nullptr, double step = 0) const {
    const Term result = term(token, moved, step);
    return token.weight * result.surrogate + token.kl_weight * o_.beta * result.kl;
  }

  double derivative(const Token& moved) const {
    constexpr double kStep = 1e-6;
    const auto difference = [&](const Token& token) {
      return weighted(token, &moved, kStep) - weighted(token, &moved, -kStep);
    };
    const bool moves_others = o_.importance_sampling_level == ImportanceSamplingLevel::kSequence ||
                              o_.loss_type == LossType::kGeoMean;
    return (moves_others ? mean_of(tokens_, difference) * length() : difference(moved)) /
           (2 * kStep);
  }

 private:
  double length() const { return static_cast<double>(tokens_.size()); }

  double ratio_of(double log_ratio) const {
    return std::exp(std::clamp(log_ratio, o_.log_ratio_min, o_.log_ratio_max));
  }

  bool vespo_drops(const Token& token) const {
    return token.own_importance * token.shared_importance == 0 &&
           (o_.vespo_drop_zero_weights || o_.sampler_correction != SamplerCorrection::kNone);
  }

  double clipped_d(const Token& token, double l) const {
    if (token.advantage == 0) return 0;
    return token.advantage > 0 ? std::min(l - token.old, high_) : std::max(l - token.old, -low_);
  }

  Term surrogate(const Token& token, double l, double r, double frozen_r,
                 double mean_clipped_d) const {
    const double a = token.advantage;
    switch (o_.loss_type) {
      case LossType::kCispo:
        return {-std::min(std::max(frozen_r, o_.cispo_floor), high_) * a * l, 0, false,
                r > high_ && a > 0};
      case LossType::kSapo: {
        const double tau = a > 0 ? o_.sapo_temperature_pos : o_.sapo_temperature_neg;
        return {-4 / tau / (1 + std::exp(-tau * (r - 1))) * a};
      }
      case LossType::kVespo: {
        const double lambda = std::max(a >= 0 ? o_.vespo_lambda_pos : o_.vespo_lambda_neg, 1e-4);
        const double k = a >= 0 ? o_.vespo_k_pos : o_.vespo_k_neg;
        return {-std::exp(lambda + k * vespo_u_ - lambda * std::exp(vespo_u_)) * a * l};
      }
      case LossType::kGeoMean:
        return {-mean_advantage_ * std::exp(mean_clipped_d), 0, (l - token.old < -low_) && (a < 0),
                (l - token.old > high_) && (a > 0)};
      case LossType::kDppo: {
        const double shift = std::exp(token.logprob) - std::exp(token.old);
        const bool low = shift < -low_ && a <= 0;
        const bool high = shift > high_ && a > 0;
        return {low || high ? 0 : -std::min(frozen_r, o_.delta.value_or(20)) * a * l, 0, low, high};
      }
      case LossType::kReinforce:
        return {-a * l};
      default:
        return {-std::min(std::min(r, o_.delta.value_or(r)) * a,
                          std::clamp(r, 1 - low_, 1 + high_) * a),
                0, r < 1 - low_ && a < 0, r > 1 + high_ && a > 0};
    }
  }

  double kl(const Token& token, double l) const {
    const auto estimate = [](KlEstimator estimator, double e) {
      if (estimator == KlEstimator::kK1) return -e;
      if (estimator == KlEstimator::kK2) return e * e / 2;
      if (estimator == KlEstimator::kAbs) return std::abs(e);
      if (estimator == KlEstimator::kK3) return std::exp(e) - e - 1;
      e = std::clamp(e, -20.0, 20.0);
      return std::clamp(std::exp(e) - e - 1, -10.0, 10.0);
    };
    const int plain = static_cast<int>(o_.kl_estimator) - static_cast<int>(KlEstimator::kK3Plus);
    if (plain < 0) return estimate(o_.kl_estimator, token.ref - l);
    const double frozen = token.ref - token.logprob;
    return estimate(static_cast<KlEstimator>(plain), frozen) +
           estimate(KlEstimator::kK2, token.ref - l) - estimate(KlEstimator::kK2, frozen);
  }

  const Objective& o_;
  const Sequence& tokens_;
  double low_, high_;
  double mean_d_, mean_clipped_d_, mean_advantage_, geometric_weight_, drift_, vespo_u_;
};

std::vector<Sequence> live_sequences(const tools::Case& source, const Model& model,
                                     const tools::Array& logprobs) {
  std::vector<double> offsets = values_of(source, "cu_seqlens");
  if (offsets.empty()) {
    const std::vector<int64_t>& shape = source.inputs.at("token_ids").shape;
    for (int64_t i = 0; i <= shape[0]; ++i) offsets.push_back(static_cast<double>(i * shape[1]));
  }
  const bool shares_weights = std::ssize(values_of(source, "importance_weights")) != model.tokens();
  std::vector<Sequence> sequences(offsets.size() - 1);
  for (size_t b = 0; b < sequences.size(); ++b) {
    for (auto index = static_cast<int64_t>(offsets[b]);
         index < static_cast<int64_t>(offsets[b + 1]); ++index) {
      if (!model.live(index)) continue;
      const auto value = [&](const char* name, double absent) {
        const auto found = source.inputs.find(name);
        if (found == source.inputs.end()) return absent;
        return found->second.get(found->second.size() == model.tokens() ? index
                                                                        : static_cast<int64_t>(b));
      };
      const double l = logprobs.get(index);
      const double old = value("old_logprobs", l);
      const double importance = value("importance_weights", 1);
      sequences[b].push_back({index, l, old, value("ref_logprobs", 0), value("advantages", 0),
                              value("sampling_logprobs", old), shares_weights ? 1 : importance,
                              shares_weights ? importance : 1});
    }
    correct_for_sampler(source.objective, sequences[b]);
  }
  return sequences;
}

double entropy_threshold(const Model& model, double quantile) {
  std::vector<double> sorted;
  for (int64_t i = 0; i < model.tokens(); ++i) {
    if (model.live(i)) sorted.push_back(model.entropy()[i]);
  }
  if (quantile >= 1 || sorted.empty()) return -1;
  std::ranges::sort(sorted);
  const double position = (1 - quantile) * static_cast<double>(sorted.size() - 1);
  const auto below = static_cast<size_t>(position);
  const double fraction = position - static_cast<double>(below);
  return fraction < 1e-9 ? sorted[below] : std::lerp(sorted[below], sorted[below + 1], fraction);
}

// Sets each token's weights, and whether the entropy mask keeps it. Returns the live tokens' count.
double weigh(const tools::Case& source, const Model& model, std::vector<Sequence>& sequences) {
  const Objective o = spelt_out(source.objective);
  const double threshold = entropy_threshold(model, o.top_entropy_quantile);
  double live = 0;
  double kept = 0;
  double counted_sequences = 0;
  for (Sequence& sequence : sequences) {
    counted_sequences += o.count_empty_sequences || !sequence.empty() ? 1 : 0;
    for (Token& token : sequence) {
      token.kept = model.entropy()[token.index] >= threshold;
      live += 1;
      kept += token.kept ? 1 : 0;
    }
  }
  const double tokens =
      o.num_items_in_batch ? std::max(o.num_items_in_batch->value, 1.0) / o.world_size : live;
  const double batch = o.num_sequences ? o.num_sequences->value / o.world_size : counted_sequences;
  const std::vector<double> given = values_of(source, "token_weights");
  for (Sequence& sequence : sequences) {
    const auto weight = [&](Aggregation aggregation, double covered) {
      const auto n = static_cast<double>(sequence.size());
      const double divisors[] = {tokens,
                                 batch * n,
                                 batch,
                                 batch * o.max_completion_length.value_or(1),
                                 1 / o.world_size,
                                 covered,
                                 static_cast<double>(sequences.size()) * n};
      return 1 / divisors[static_cast<int>(aggregation)];
    };
    for (Token& token : sequence) {
      token.weight =
          given.empty() ? weight(o.aggregation.value_or(Aggregation{}), live) : given[token.index];
      token.kl_weight = o.kl_aggregation ? weight(*o.kl_aggregation, live) : token.weight;
      token.entropy_weight =
          token.kept ? weight(o.entropy_aggregation.value_or(Aggregation{}), kept) : 0;
    }
  }
  return live;
}

void add_sampler_metrics(const std::vector<Sequence>& sequences,
                         std::map<std::string, double>& metrics) {
  Sequence tokens;
  for (const Sequence& sequence : sequences)
    tokens.insert(tokens.end(), sequence.begin(), sequence.end());
  if (tokens.empty()) tokens.push_back({.sampler_ratio = 0});
  const auto [least, greatest] = std::ranges::minmax(tokens, {}, &Token::sampler_ratio);
  metrics["least_sampler_ratio"] = least.sampler_ratio;
  metrics["mean_sampler_ratio"] = mean_of(tokens, std::mem_fn(&Token::sampler_ratio));
  metrics["greatest_sampler_ratio"] = greatest.sampler_ratio;
  metrics["sampler_cut_ratio"] =
      mean_of(tokens, [](const Token& t) { return t.sampler_cut ? 1 : 0; });
  metrics["sampler_kl"] = mean_of(tokens, [](const Token& t) {
    return std::expm1(t.sampler_log_ratio()) - t.sampler_log_ratio();
  });
}

tools::Arrays evaluate_loss(const tools::Case& source, const Model& model,
                            const tools::Array& logprobs) {
  const Objective o = spelt_out(source.objective);
  std::vector<Sequence> sequences = live_sequences(source, model, logprobs);
  const double live = weigh(source, model, sequences);

  std::map<std::string, double> sums{{"loss", 0},
                                     {"mean_entropy", 0},
                                     {"clip_ratio", 0},
                                     {"clip_ratio_low", 0},
                                     {"clip_ratio_high", 0}};
  if (o.beta != 0) sums["kl"] = 0;
  const bool off_policy = source.inputs.contains("old_logprobs");
  if (off_policy) sums["approx_kl"] = 0;
  if (source.inputs.contains("sampling_logprobs")) add_sampler_metrics(sequences, sums);
  std::vector<double> by_logprob(model.tokens());
  std::vector<double> by_entropy(model.tokens());
  for (const Sequence& sequence : sequences) {
    if (sequence.empty()) continue;
    const SequenceTerms terms(o, sequence);
    for (const Token& token : sequence) {
      const Term term = terms.term(token);
      const double entropy = model.entropy()[token.index];
      by_logprob[token.index] = o.loss_scale.value * terms.derivative(token);
      by_entropy[token.index] = -o.loss_scale.value * o.entropy_coef * token.entropy_weight;
      sums["loss"] +=
          o.loss_scale.value * terms.weighted(token) + by_entropy[token.index] * entropy;
      if (o.beta != 0) sums["kl"] += term.kl / live;
      if (off_policy) sums["approx_kl"] += (token.old - token.logprob) / live;
      sums["mean_entropy"] += entropy / live;
      sums["clip_ratio"] += (term.low || term.high ? 1 : 0) / live;
      sums["clip_ratio_low"] += (term.low ? 1 : 0) / live;
      sums["clip_ratio_high"] += (term.high ? 1 : 0) / live;
    }
  }
  tools::Arrays results = model.outputs();
  for (const auto& [name, sum] : sums) results[name] = to_array({sum}, {});
  model.add_gradients(by_logprob, by_entropy, results);
  return results;
}

}  // namespace

tools::Arrays loss(const tools::Case& source) {
  const Model model(source);
  return evaluate_loss(source, model, to_array(model.logprobs(), {model.tokens()}));
}

tools::Arrays loss_at(const tools::Case& source, const tools::Array& logprobs) {
  return evaluate_loss(source, Model(source), logprobs);
}

tools::Arrays logprobs(const tools::Case& source) {
  const Model model(source);
  tools::Arrays results = model.outputs();
  std::vector<double> by_logprob = values_of(source, "grad_logprobs");
  std::vector<double> by_entropy = values_of(source, "grad_entropy");
  if (!source.has_upstream()) return results;
  by_logprob.resize(model.tokens());
  by_entropy.resize(model.tokens());
  model.add_gradients(by_logprob, by_entropy, results);
  return results;
}

}  // namespace grpojit::reference
