#include "tools/reference/model.h"

#include <algorithm>
#include <cmath>
#include <numeric>

namespace grpojit::reference {
namespace {

void add_scaled(double* sums, double scale, const double* values, int64_t count) {
  for (int64_t i = 0; i < count; ++i) sums[i] += scale * values[i];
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
    const std::vector<double>& log_p = (softmaxes_[token] = row(token)).log_probabilities;
    logprobs_[token] = log_p.at(static_cast<size_t>(source.inputs.at("token_ids").get(token)));
    for (const double value : log_p) {
      if (!std::isinf(value)) entropy_[token] -= std::exp(value) * value;
    }
  }
}

Model::Row Model::row(int64_t token) const {
  const LogitTransform& transform = case_.transform;
  const double* input = &rows_[token * width_];
  Row result{std::vector<double>(vocab_),
             std::vector<double>(vocab_, transform.logit_scale / transform.temperature)};
  std::vector<double>& z = result.log_probabilities;
  for (int64_t j = 0; j < vocab_; ++j) {
    z[j] = weight_.empty()
               ? input[j]
               : std::transform_reduce(input, input + width_, &weight_[j * width_], 0.0);
    z[j] = (z[j] + (bias_.empty() ? 0 : bias_[j])) * transform.logit_scale;
    if (transform.logit_softcap) {
      const double capped = std::tanh(z[j] / *transform.logit_softcap);
      z[j] = *transform.logit_softcap * capped;
      result.slopes[j] *= 1 - capped * capped;
    }
    z[j] /= transform.temperature;
  }
  // The peak's own term is left out, or it would swallow the rest of a confident row.
  const auto peak = std::ranges::max_element(z);
  const double maximum = *peak;
  double others = 0;
  for (const double& value : z) others += &value == &*peak ? 0 : std::exp(value - maximum);
  for (double& value : z) value = value - maximum - std::log1p(others);
  return result;
}

tools::Arrays Model::outputs() const {
  const std::vector<int64_t>& shape = case_.inputs.at("token_ids").shape;
  return {{"logprobs", to_array(logprobs_, shape)}, {"entropy", to_array(entropy_, shape)}};
}

void Model::add_gradients(const std::vector<double>& by_logprob,
                          const std::vector<double>& by_entropy, tools::Arrays& results) const {
  std::vector<double> by_rows(rows_.size());
  std::vector<double> by_weight(weight_.size());
  std::vector<double> by_bias(vocab_);
  for (int64_t token = 0; token < tokens_; ++token) {
    if (!live_[token] || (by_logprob[token] == 0 && by_entropy[token] == 0)) continue;
    const auto& [log_p, slopes] = softmaxes_[token];
    const auto target = static_cast<int64_t>(case_.inputs.at("token_ids").get(token));
    for (int64_t j = 0; j < vocab_; ++j) {
      const double p = std::exp(log_p[j]);
      const double of_entropy = p == 0 ? 0 : -p * (log_p[j] + entropy_[token]);
      const double of_logprob = j == target ? -std::expm1(log_p[j]) : -p;
      const double by_logit =
          (by_logprob[token] * of_logprob + by_entropy[token] * of_entropy) * slopes[j];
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
