#include "tools/reference/model.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "grpojit/operations.h"

namespace grpojit::reference {
namespace {

void add_scaled(double* sums, double scale, const double* values, int64_t count) {
  for (int64_t i = 0; i < count; ++i) sums[i] += scale * values[i];
}

// The peak's own term is left out of the sum, or it would swallow the rest of a confident row.
std::vector<double> log_softmax(std::vector<double> z, const std::vector<bool>& counted) {
  size_t peak = std::ranges::find(counted, true) - counted.begin();
  for (size_t j = peak; j < z.size(); ++j) {
    if (counted[j] && z[j] > z[peak]) peak = j;
  }
  const double maximum = z[peak];
  double others = 0;
  for (size_t j = 0; j < z.size(); ++j)
    others += counted[j] && j != peak ? std::exp(z[j] - maximum) : 0;
  for (double& value : z) value = value - maximum - std::log1p(others);
  return z;
}

}  // namespace

std::vector<double> values_of(const tools::Case& source, const std::string& name) {
  const auto found = source.inputs.find(name);
  std::vector<double> values(found == source.inputs.end() ? 0 : found->second.size());
  for (size_t i = 0; i < values.size(); ++i) values[i] = found->second.get(static_cast<int64_t>(i));
  return values;
}

tools::Array to_array(const std::vector<double>& values, const std::vector<int64_t>& shape) {
  tools::Array array(DType::kFloat64, shape);
  for (int64_t i = 0; i < array.size(); ++i) array.set(i, values.at(i));
  return array;
}

Model::Model(const tools::Case& source)
    : case_(source),
      rows_(values_of(source, source.is_linear() ? "hidden" : "logits")),
      weight_(values_of(source, "weight")),
      bias_(values_of(source, "bias")),
      width_(source.rows().shape.back()),
      vocab_(source.is_linear() ? source.inputs.at("weight").shape[0] : width_),
      tokens_(source.inputs.at("token_ids").size()),
      live_(tokens_),
      softmaxes_(tokens_),
      logprobs_(tokens_),
      entropy_(tokens_) {
  const std::vector<double> mask = values_of(source, "mask");
  for (int64_t token = 0; token < tokens_; ++token) {
    live_[token] = mask.empty() || mask[token] != 0;
    if (!live_[token]) continue;
    const Row& own = softmaxes_[token] = row(token);
    logprobs_[token] = own.log_normalised.at(target_of(token));
    for (int64_t j = 0; j < vocab_; ++j) {
      const double value = entropy_logprob(own, j);
      if (!std::isinf(value)) entropy_[token] -= std::exp(value) * value;
    }
  }
}

int64_t Model::target_of(int64_t token) const {
  return static_cast<int64_t>(case_.inputs.at("token_ids").get(token));
}

double Model::temperature_of(int64_t token) const {
  const auto given = case_.inputs.find("temperature");
  if (given == case_.inputs.end()) return case_.transform.temperature;
  if (given->second.size() == tokens_) return given->second.get(token);
  const std::vector<double> offsets = values_of(case_, "cu_seqlens");
  if (offsets.empty()) return given->second.get(token / (tokens_ / given->second.size()));
  return given->second.get(std::ranges::upper_bound(offsets, token) - offsets.begin() - 1);
}

std::vector<int64_t> Model::list_of(const std::string& name, int64_t token) const {
  const auto ids = case_.inputs.find(name + "_ids");
  if (ids == case_.inputs.end()) return {};
  const auto offsets = case_.inputs.find(name + "_offsets");
  const auto start = [&](int64_t i) {
    return offsets == case_.inputs.end() ? i * ids->second.shape.back()
                                         : static_cast<int64_t>(offsets->second.get(i));
  };
  std::vector<int64_t> places;
  for (int64_t place = start(token); place < start(token + 1); ++place) {
    if (ids->second.get(place) >= 0) places.push_back(place);
  }
  return places;
}

Model::Row Model::row(int64_t token) const {
  const LogitTransform& transform = case_.transform;
  const double temperature = temperature_of(token);
  const double* input = &rows_[token * width_];
  Row result{.logits = std::vector<double>(vocab_),
             .slopes = std::vector<double>(vocab_, transform.logit_scale / temperature),
             .in_support = std::vector<bool>(vocab_, true)};
  std::vector<double>& z = result.logits;
  for (int64_t j = 0; j < vocab_; ++j) {
    z[j] = weight_.empty()
               ? input[j]
               : std::transform_reduce(input, input + width_, &weight_[j * width_], 0.0);
    z[j] = (z[j] + (bias_.empty() ? 0 : bias_[j])) * transform.logit_scale;
    const bool is_banned = z[j] < -0x1p15 * transform.logit_scale;
    if (transform.logit_softcap && is_banned) {
      z[j] = -HUGE_VAL;
    } else if (transform.logit_softcap) {
      const double capped = std::tanh(z[j] / *transform.logit_softcap);
      z[j] = *transform.logit_softcap * capped;
      result.slopes[j] *= 1 - capped * capped;
    }
    z[j] /= temperature;
  }
  result.log_normalised = result.log_vocabulary = log_softmax(z, result.in_support);
  if (!case_.inputs.contains("support_ids")) return result;
  const std::vector<int64_t> places = list_of("support", token);
  const auto id_at = [&](int64_t place) { return case_.inputs.at("support_ids").get(place); };
  if (std::ranges::count(places, kWholeVocabulary, id_at) > 0) return result;
  result.in_support.assign(vocab_, false);
  result.in_support.at(target_of(token)) = true;
  for (const int64_t place : places) result.in_support.at(static_cast<size_t>(id_at(place))) = true;
  result.log_normalised = log_softmax(z, result.in_support);
  return result;
}

double Model::entropy_logprob(const Row& row, int64_t column) const {
  if (case_.transform.entropy_over == EntropyOver::kVocabulary) return row.log_vocabulary[column];
  return row.in_support[column] ? row.log_normalised[column] : -HUGE_VAL;
}

void Model::add_extra_statistics(tools::Arrays& results) const {
  std::vector<double> squares(tokens_);
  std::vector<double> means(tokens_);
  std::vector<double> top(tokens_);
  for (int64_t token = 0; token < tokens_; ++token) {
    if (!live_[token]) continue;
    const Row& own = softmaxes_[token];
    for (const double value : own.log_vocabulary) squares[token] += std::exp(2 * value);
    squares[token] = std::log(squares[token]);
    means[token] = std::reduce(own.logits.begin(), own.logits.end()) / static_cast<double>(vocab_);
    top[token] =
        std::ranges::max_element(own.logits) - own.logits.begin() == target_of(token) ? 1 : 0;
  }
  const std::vector<int64_t>& shape = case_.inputs.at("token_ids").shape;
  results["log_sum_sq_probs"] = to_array(squares, shape);
  results["mean_logits"] = to_array(means, shape);
  results["is_top1"] = to_array(top, shape);
}

tools::Arrays Model::outputs() const {
  const std::vector<int64_t>& shape = case_.inputs.at("token_ids").shape;
  tools::Arrays results{{"logprobs", to_array(logprobs_, shape)},
                        {"entropy", to_array(entropy_, shape)}};
  if (case_.extra_statistics) add_extra_statistics(results);
  const auto ids = case_.inputs.find("score_ids");
  if (ids == case_.inputs.end()) return results;
  std::vector<double> scores(ids->second.size());
  for (int64_t token = 0; token < tokens_; ++token) {
    if (!live_[token]) continue;
    for (const int64_t place : list_of("score", token))
      scores[place] =
          softmaxes_[token].log_normalised.at(static_cast<size_t>(ids->second.get(place)));
  }
  results["score_logprobs"] = to_array(scores, ids->second.shape);
  return results;
}

std::vector<double> Model::logit_gradient(int64_t token, double by_logprob,
                                          double by_entropy) const {
  const Row& own = softmaxes_[token];
  std::vector<double> gradient(vocab_);
  const auto add_logprob = [&](int64_t column, double upstream) {
    for (int64_t j = 0; j < vocab_ && upstream != 0; ++j) {
      const double log_q = own.in_support[j] ? own.log_normalised[j] : -HUGE_VAL;
      gradient[j] -= upstream * (j == column ? std::expm1(log_q) : std::exp(log_q));
    }
  };
  add_logprob(target_of(token), by_logprob);
  if (const auto upstream = case_.inputs.find("grad_score_logprobs");
      upstream != case_.inputs.end()) {
    for (const int64_t place : list_of("score", token))
      add_logprob(static_cast<int64_t>(case_.inputs.at("score_ids").get(place)),
                  upstream->second.get(place));
  }
  for (int64_t j = 0; j < vocab_; ++j) {
    const double log_p = entropy_logprob(own, j);
    if (by_entropy != 0 && std::exp(log_p) != 0)
      gradient[j] -= by_entropy * std::exp(log_p) * (log_p + entropy_[token]);
    gradient[j] *= own.slopes[j];
  }
  return gradient;
}

void Model::add_gradients(const std::vector<double>& by_logprob,
                          const std::vector<double>& by_entropy, tools::Arrays& results) const {
  std::vector<double> by_rows(rows_.size());
  std::vector<double> by_weight(weight_.size());
  std::vector<double> by_bias(vocab_);
  for (int64_t token = 0; token < tokens_; ++token) {
    if (!live_[token]) continue;
    const std::vector<double> gradient =
        logit_gradient(token, by_logprob[token], by_entropy[token]);
    for (int64_t j = 0; j < vocab_; ++j) {
      const double by_logit = gradient[j];
      if (by_logit == 0) continue;
      by_bias[j] += by_logit;
      if (weight_.empty()) by_rows[token * width_ + j] = by_logit;
      if (weight_.empty()) continue;
      add_scaled(&by_rows[token * width_], by_logit, &weight_[j * width_], width_);
      add_scaled(&by_weight[j * width_], by_logit, &rows_[token * width_], width_);
    }
  }
  results[case_.is_linear() ? "grad_hidden" : "grad_logits"] =
      to_array(by_rows, case_.rows().shape);
  if (case_.is_linear()) results["grad_weight"] = to_array(by_weight, {vocab_, width_});
  if (!bias_.empty()) results["grad_bias"] = to_array(by_bias, {vocab_});
}

}  // namespace grpojit::reference
