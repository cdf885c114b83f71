#include "tools/reference/distillation.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <random>

namespace grpojit::reference {
namespace {

using Doubles = std::vector<double>;

Doubles doubles_in(const tools::Arrays& arrays, const std::string& name) {
  if (!arrays.contains(name)) return {};
  const tools::Array& array = arrays.at(name);
  Doubles values(array.size());
  for (int64_t i = 0; i < array.size(); ++i) values[i] = array.get(i);
  return values;
}

// The student or the teacher.
struct DistilledSide {
  DistilledSide(const tools::DistillationCase& source, const std::string& prefix,
                const LogitTransform& its_transform)
      : rows(doubles_in(source.inputs, prefix + (source.is_linear() ? "hidden" : "logits"))),
        weight(doubles_in(source.inputs, prefix + "weight")),
        bias(doubles_in(source.inputs, prefix + "bias")),
        width(source.inputs.at(prefix + (source.is_linear() ? "hidden" : "logits")).shape.back()),
        transform(its_transform) {}

  // Also gives the derivative of each transformed logit by the raw one.
  Doubles log_softmax(int64_t token, int64_t vocab, double temperature, Doubles& slopes) const {
    const double* row = &rows[token * width];
    Doubles z(vocab);
    slopes.assign(vocab, transform.logit_scale / temperature);
    for (int64_t id = 0; id < vocab; ++id) {
      double logit =
          weight.empty() ? row[id] : std::inner_product(row, row + width, &weight[id * width], 0.0);
      logit = (logit + (bias.empty() ? 0 : bias[id])) * transform.logit_scale;
      if (const auto cap = transform.logit_softcap; cap && std::isfinite(logit)) {
        slopes[id] /= std::pow(std::cosh(logit / *cap), 2);
        logit = *cap * std::tanh(logit / *cap);
      }
      z[id] = logit / temperature;
    }
    const double top = std::ranges::max(z);
    double sum = 0;
    for (const double value : z) sum += std::exp(value - top);
    for (double& value : z) value = value - top - std::log(sum);
    return z;
  }

  Doubles rows, weight, bias;
  int64_t width;
  LogitTransform transform;
};

// p log(p / q), from their logarithms.
double kl_term(double p, double q) { return std::isinf(p) ? 0 : std::exp(p) * (p - q); }

// An id's term of the divergence, and its derivative by the student's log-prob.
std::pair<double, double> divergence_term(const Distillation& settings, double student,
                                          double teacher) {
  if (settings.kind == DivergenceKind::kForwardKl)
    return {kl_term(teacher, student), -std::exp(teacher)};
  if (settings.kind == DivergenceKind::kReverseKl)
    return {kl_term(student, teacher), kl_term(student, teacher) + std::exp(student)};
  const double beta = settings.jsd_beta;
  const double mixture = std::log(beta * std::exp(teacher) + (1 - beta) * std::exp(student));
  const double own = (1 - beta) * kl_term(student, mixture);
  return {beta * kl_term(teacher, mixture) + own, own};
}

}  // namespace

tools::DistillationCase random_distillation(const DistillationShape& shape, unsigned seed) {
  std::mt19937 random(seed);
  tools::DistillationCase result;
  const auto fill = [&](const std::string& name, DType dtype, const std::vector<int64_t>& sizes,
                        auto value) {
    tools::Array array(dtype, sizes);
    for (int64_t i = 0; i < array.size(); ++i) array.set(i, value(i));
    result.inputs[name] = std::move(array);
  };
  std::normal_distribution<double> normal;
  const auto add_pair = [&](const std::string& name, std::vector<int64_t> sizes,
                            int64_t teacher_width, double size, double noise) {
    fill(name, shape.dtype, sizes, [&](int64_t /*i*/) { return size * normal(random); });
    const tools::Array& student = result.inputs.at(name);
    const int64_t width = std::exchange(sizes.back(), teacher_width);
    fill("teacher_" + name, shape.dtype, sizes, [&](int64_t i) {
      const int64_t column = i % teacher_width;
      return (column < width ? student.get(i / teacher_width * width + column) : 0) +
             noise * normal(random);
    });
  };
  const int64_t vocab = shape.vocab;
  if (shape.hidden == 0) {
    add_pair("logits", {shape.sequences, shape.positions, vocab}, vocab, 3, shape.noise);
  } else {
    const double unit = 1 / std::sqrt(static_cast<double>(shape.hidden));
    add_pair("hidden", {shape.sequences, shape.positions, shape.hidden}, shape.teacher_hidden, 1,
             shape.noise / 4);
    add_pair("weight", {vocab, shape.hidden}, shape.teacher_hidden, 3 * unit,
             shape.noise / 2 * unit);
    if (shape.bias) add_pair("bias", {vocab}, vocab, 1, shape.noise / 2);
  }
  const std::vector tokens{shape.sequences, shape.positions};
  fill("mask", DType::kBool, tokens, [&](int64_t i) { return i % 5 != 3; });
  fill("grad_divergence", DType::kFloat32, tokens, [&](int64_t /*i*/) { return normal(random); });
  if (!shape.token_ids) return result;
  fill("token_ids", DType::kInt64, tokens,
       [&](int64_t /*i*/) { return static_cast<double>(random() % vocab); });
  // Some rows have no such gradient.
  fill("grad_logprobs", DType::kFloat32, tokens,
       [&](int64_t i) { return i % 3 == 0 ? 0 : normal(random) / 8; });
  return result;
}

tools::Arrays divergence(const tools::DistillationCase& source) {
  const Distillation& settings = source.distillation;
  const tools::Arrays& inputs = source.inputs;
  const DistilledSide student(source, "", source.transform);
  const DistilledSide teacher(source, "teacher_",
                              {.logit_scale = settings.teacher_logit_scale,
                               .logit_softcap = settings.teacher_logit_softcap});
  const int64_t width = student.width;
  int64_t vocab = source.is_linear() ? inputs.at("weight").shape[0] : width;
  if (source.shard.vocab_size > 0) vocab = source.shard.vocab_size;
  const auto at = [&](const char* name, int64_t token, double otherwise) {
    return inputs.contains(name) ? inputs.at(name).get(token) : otherwise;
  };
  tools::Arrays results;
  const tools::Array& upstream = inputs.at("grad_divergence");
  for (const char* name : {"divergence", "entropy", "logprobs"})
    results[name] = tools::Array(DType::kFloat64, upstream.shape);
  Doubles grad_rows(student.rows.size());
  Doubles grad_weight(student.weight.size());
  Doubles grad_bias(student.bias.size());

  for (int64_t token = 0; token < upstream.size(); ++token) {
    if (at("mask", token, 1) == 0) continue;
    const double temperature = at("temperature", token, source.transform.temperature);
    Doubles slopes;
    const Doubles t = teacher.log_softmax(token, vocab, temperature, slopes);
    const Doubles s = student.log_softmax(token, vocab, temperature, slopes);
    const auto target = static_cast<int64_t>(at("token_ids", token, 0));
    double total = 0;
    double entropy = 0;
    Doubles by_logprob(vocab);
    for (int64_t id = 0; id < vocab; ++id) {
      const auto [term, slope] = divergence_term(settings, s[id], t[id]);
      total += term;
      entropy -= kl_term(s[id], 0);
      by_logprob[id] = upstream.get(token) * slope;
    }
    by_logprob[target] += at("grad_logprobs", token, 0);
    results["divergence"].set(token, total);
    results["entropy"].set(token, entropy);
    results["logprobs"].set(token, s[target]);
    const double sum = std::accumulate(by_logprob.begin(), by_logprob.end(), 0.0);
    for (int64_t id = 0; id < vocab; ++id) {
      const double by_logit = (by_logprob[id] - std::exp(s[id]) * sum) * slopes[id];
      if (!source.is_linear()) grad_rows[token * width + id] = by_logit;
      if (!grad_bias.empty()) grad_bias[id] += by_logit;
      for (int64_t i = 0; source.is_linear() && i < width; ++i) {
        grad_rows[token * width + i] += by_logit * student.weight[id * width + i];
        grad_weight[id * width + i] += by_logit * student.rows[token * width + i];
      }
    }
  }
  if (!inputs.contains("token_ids")) results.erase("logprobs");
  const auto publish = [&](const std::string& name, const Doubles& values) {
    if (!inputs.contains(name)) return;
    tools::Array& array = results["grad_" + name] = {DType::kFloat64, inputs.at(name).shape};
    for (int64_t i = 0; i < array.size(); ++i) array.set(i, values[i]);
  };
  publish(source.is_linear() ? "hidden" : "logits", grad_rows);
  publish("weight", grad_weight);
  publish("bias", grad_bias);
  return results;
}

}  // namespace grpojit::reference
