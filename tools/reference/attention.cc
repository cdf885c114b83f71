#include "tools/reference/attention.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <random>

namespace grpojit::reference {
namespace {

// A tensor of [tokens, heads, size], and its gradient.
struct HeadTensor {
  explicit HeadTensor(const tools::Array& array) : shape(array.shape), gradient(array.size()) {
    for (int64_t i = 0; i < array.size(); ++i) values.push_back(array.get(i));
  }
  int64_t start(int64_t token, int64_t head) const { return (token * shape[1] + head) * shape[2]; }
  std::span<const double> row(int64_t token, int64_t head) const {
    return std::span(values).subspan(start(token, head), shape[2]);
  }
  void add_gradient(int64_t token, int64_t head, double factor, std::span<const double> other) {
    for (int64_t i = 0; i < shape[2]; ++i) gradient[start(token, head) + i] += factor * other[i];
  }

  std::vector<int64_t> shape;
  std::vector<double> values;
  std::vector<double> gradient;
};

double dot_rows(std::span<const double> a, std::span<const double> b) {
  return std::inner_product(a.begin(), a.end(), b.begin(), 0.0);
}

tools::Array array_of_doubles(const std::vector<int64_t>& shape,
                              const std::vector<double>& values) {
  tools::Array array(DType::kFloat64, shape);
  for (int64_t i = 0; i < array.size(); ++i) array.set(i, values[i]);
  return array;
}

std::vector<int64_t> visible_keys(const tools::Array& ends, int64_t query, int64_t window) {
  std::vector<int64_t> keys;
  for (int64_t key = query; key >= 0 && std::ssize(keys) < window; --key) {
    if (static_cast<double>(query) < ends.get(key)) keys.push_back(key);
  }
  return keys;
}

}  // namespace

std::vector<int64_t> random_tree(int64_t tokens, double leaves, unsigned seed) {
  std::mt19937 random(seed);
  std::vector<int64_t> ends(tokens, tokens);
  std::vector<int64_t> path;
  for (int64_t token = 0; token < tokens; ++token) {
    path.push_back(token);
    if (!std::bernoulli_distribution(leaves)(random)) continue;
    for (const size_t kept = random() % path.size(); path.size() > kept; path.pop_back())
      ends[path.back()] = token + 1;
  }
  return ends;
}

tools::Arrays random_attention(const std::vector<int64_t>& subtree_ends,
                               const AttentionShape& shape, unsigned seed) {
  std::mt19937 random(seed);
  std::normal_distribution<double> normal;
  const int64_t tokens = std::ssize(subtree_ends);
  tools::Arrays inputs{{"q", {shape.dtype, {tokens, shape.heads, shape.head_size}}},
                       {"k", {shape.dtype, {tokens, shape.kv_heads, shape.head_size}}},
                       {"v", {shape.dtype, {tokens, shape.kv_heads, shape.value_size}}},
                       {"grad_output", {shape.dtype, {tokens, shape.heads, shape.value_size}}}};
  if (shape.sinks) inputs["sinks"] = {DType::kFloat32, {shape.heads}};
  for (auto& [name, array] : inputs) {
    for (int64_t i = 0; i < array.size(); ++i) array.set(i, normal(random));
  }
  tools::Array& ends = inputs["subtree_ends"] = {DType::kInt32, {tokens}};
  for (int64_t i = 0; i < tokens; ++i) ends.set(i, static_cast<double>(subtree_ends[i]));
  return inputs;
}

tools::Arrays attention(const tools::Arrays& inputs, const Attention& settings) {
  HeadTensor q(inputs.at("q"));
  HeadTensor k(inputs.at("k"));
  HeadTensor v(inputs.at("v"));
  const HeadTensor upstream(inputs.at("grad_output"));
  const int64_t tokens = q.shape[0];
  const int64_t heads = q.shape[1];
  const bool has_sinks = inputs.contains("sinks");
  const double scale = settings.scale.value_or(1 / std::sqrt(q.shape[2]));
  const double cap = settings.softcap.value_or(INFINITY);
  std::vector<double> output(upstream.values.size());
  std::vector<double> log_sum_exp(heads * tokens);
  std::vector<double> grad_sinks(heads);
  for (int64_t token = 0; token < tokens; ++token) {
    const std::vector<int64_t> keys =
        visible_keys(inputs.at("subtree_ends"), token, settings.window.value_or(tokens));
    for (int64_t head = 0; head < heads; ++head) {
      const int64_t kv_head = head / (heads / k.shape[1]);
      std::vector<double> scores;
      for (const int64_t key : keys) {
        const double score = scale * dot_rows(q.row(token, head), k.row(key, kv_head));
        scores.push_back(settings.softcap ? cap * std::tanh(score / cap) : score);
      }
      scores.push_back(has_sinks ? inputs.at("sinks").get(head) : -INFINITY);
      const double highest = std::ranges::max(scores);
      double mass = 0;
      for (const double score : scores) mass += std::exp(score - highest);
      const double normaliser = log_sum_exp[head * tokens + token] = highest + std::log(mass);

      const auto own = std::span(output).subspan(upstream.start(token, head), v.shape[2]);
      for (size_t j = 0; j < keys.size(); ++j) {
        const double weight = std::exp(scores[j] - normaliser);
        for (size_t i = 0; i < own.size(); ++i) own[i] += weight * v.row(keys[j], kv_head)[i];
      }
      const std::span<const double> grad_output = upstream.row(token, head);
      const double mean = dot_rows(grad_output, own);
      for (size_t j = 0; j < keys.size(); ++j) {
        const double weight = std::exp(scores[j] - normaliser);
        const double by_score = weight * (dot_rows(grad_output, v.row(keys[j], kv_head)) - mean);
        const double by_dot = by_score * scale * (1 - std::pow(scores[j] / cap, 2));
        q.add_gradient(token, head, by_dot, k.row(keys[j], kv_head));
        k.add_gradient(keys[j], kv_head, by_dot, q.row(token, head));
        v.add_gradient(keys[j], kv_head, weight, grad_output);
      }
      grad_sinks[head] -= std::exp(scores.back() - normaliser) * mean;
    }
  }
  tools::Arrays results{{"output", array_of_doubles(upstream.shape, output)},
                        {"log_sum_exp", array_of_doubles({heads, tokens}, log_sum_exp)},
                        {"grad_q", array_of_doubles(q.shape, q.gradient)},
                        {"grad_k", array_of_doubles(k.shape, k.gradient)},
                        {"grad_v", array_of_doubles(v.shape, v.gradient)}};
  if (has_sinks) results["grad_sinks"] = array_of_doubles({heads}, grad_sinks);
  return results;
}

}  // namespace grpojit::reference
