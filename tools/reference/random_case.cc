#include "tools/reference/random_case.h"

#include <cmath>
#include <random>

#include "tools/reference/model.h"

namespace grpojit::reference {
namespace {

using tools::Array;

class Draws {
 public:
  explicit Draws(unsigned seed) : engine_(seed) {}

  double uniform(double low = 0, double high = 1) {
    return std::uniform_real_distribution(low, high)(engine_);
  }
  double normal() { return normal_(engine_); }
  int64_t below(int64_t count) {
    return std::uniform_int_distribution<int64_t>(0, count - 1)(engine_);
  }

 private:
  std::mt19937 engine_;
  std::normal_distribution<double> normal_;
};

template <typename Value>
Array filled(DType dtype, std::vector<int64_t> shape, Value value) {
  Array array(dtype, std::move(shape));
  for (int64_t i = 0; i < array.size(); ++i) array.set(i, value(i));
  return array;
}

}  // namespace

tools::Case random_case(const CaseShape& shape, unsigned seed) {
  Draws draws(seed);
  tools::Case result{.transform = shape.transform};
  tools::Arrays& inputs = result.inputs;
  std::vector<int64_t> tokens{shape.sequences, shape.positions};
  if (shape.packed) {
    int64_t end = 0;
    inputs["cu_seqlens"] = filled(DType::kInt32, {shape.sequences + 1}, [&](int64_t i) {
      if (i > 0) end += i == 1 ? shape.positions : draws.below(shape.positions + 1);
      return static_cast<double>(end);
    });
    tokens = {end};
  }

  const Array peaks = filled(DType::kInt64, tokens, [&](int64_t) {
    return static_cast<double>(draws.below(shape.vocab));
  });
  const Array heights =
      filled(DType::kFloat64, tokens, [&](int64_t) { return draws.uniform(2, 14); });
  inputs["token_ids"] = filled(DType::kInt64, tokens, [&](int64_t i) {
    return draws.uniform() < 0.6 ? peaks.get(i) : static_cast<double>(draws.below(shape.vocab));
  });
  if (shape.masked > 0)
    inputs["mask"] =
        filled(DType::kBool, tokens, [&](int64_t) { return draws.uniform() >= shape.masked; });
  inputs["advantages"] =
      filled(DType::kFloat32, shape.zero_advantages > 0 ? tokens : std::vector{shape.sequences},
             [&](int64_t) { return draws.uniform() < shape.zero_advantages ? 0 : draws.normal(); });

  const bool linear = shape.hidden > 0;
  const int64_t width = linear ? shape.hidden : shape.vocab;
  if (linear) {
    inputs["weight"] = filled(shape.dtype, {shape.vocab, width},
                              [&](int64_t) { return draws.normal() / std::sqrt(width); });
    if (shape.bias)
      inputs["bias"] = filled(shape.dtype, {shape.vocab}, [&](int64_t) { return draws.normal(); });
  }
  std::vector<int64_t> rows = tokens;
  rows.push_back(width);
  const Array* weight = linear ? &inputs["weight"] : nullptr;
  inputs[linear ? "hidden" : "logits"] = filled(shape.dtype, rows, [&](int64_t i) {
    const auto peak = static_cast<int64_t>(peaks.get(i / width));
    const double direction =
        linear ? weight->get(peak * width + i % width) : static_cast<double>(i % width == peak);
    return 2 * draws.normal() + heights.get(i / width) * direction;
  });
  draw_rollout_logprobs(result, seed);
  return result;
}

void draw_rollout_logprobs(tools::Case& source, unsigned seed) {
  Draws draws(seed + 1);
  const Model model(source);
  const std::vector<int64_t> shape = source.inputs.at("token_ids").shape;
  const auto near = [&](int64_t i) {
    return model.logprobs()[i] - (0.05 * static_cast<double>(draws.below(19) - 9) + 0.013);
  };
  source.inputs["old_logprobs"] = filled(DType::kFloat32, shape, near);
  source.inputs["ref_logprobs"] = filled(DType::kFloat32, shape, near);
}

void make_confident(tools::Case& source) {
  Array& ids = source.inputs.at("token_ids");
  Array& rows = source.inputs.at(source.is_linear() ? "hidden" : "logits");
  const int64_t width = rows.shape.back();
  const Array* weight = source.is_linear() ? &source.inputs.at("weight") : nullptr;
  const int64_t vocab = weight == nullptr ? width : weight->shape[0];
  Draws draws(1);
  for (int64_t token = 0; token < ids.size(); ++token) {
    if (token < 18) ids.set(token, static_cast<double>((vocab + token - 9) % vocab));
    const auto id = static_cast<int64_t>(ids.get(token));
    const double height = draws.uniform(12, 44);
    for (int64_t j = 0; j < width; ++j) {
      const double direction =
          weight == nullptr ? static_cast<double>(j == id) : weight->get(id * width + j);
      rows.set(token * width + j, draws.normal() + height * direction);
    }
  }
  const Model model(source);
  for (const auto& [name, size] : {std::pair{"grad_logprobs", 1.0}, {"grad_entropy", 0.01}}) {
    source.inputs[name] = filled(DType::kFloat32, ids.shape, [&](int64_t i) {
      return model.live(i) ? size / std::expm1(model.logprobs()[i]) : 0;
    });
  }
}

void add_per_token(tools::Case& source, const std::string& name, double low, double high,
                   unsigned seed) {
  Draws draws(seed);
  source.inputs[name] = filled(DType::kFloat32, source.inputs.at("token_ids").shape,
                               [&](int64_t) { return draws.uniform(low, high); });
}

void add_id_lists(tools::Case& source, const std::string& name, int64_t width, bool flat,
                  unsigned seed) {
  Draws draws(seed + 2);
  const Array& targets = source.inputs.at("token_ids");
  const int64_t vocab =
      source.is_linear() ? source.inputs.at("weight").shape[0] : source.rows().shape.back();
  std::vector<double> ids;
  std::vector<double> offsets{0};
  for (int64_t token = 0; token < targets.size(); ++token) {
    const int64_t length = draws.below(width + 1);
    for (int64_t k = 0; k < (flat ? length : width); ++k) {
      const double kind = k < length ? draws.uniform() : 0;
      double id = static_cast<double>(draws.below(vocab));
      if (kind < 0.3) id = targets.get(token);
      if (kind < 0.2 && k > 0) id = ids.back();
      ids.push_back(kind < 0.1 ? -1 : id);
    }
    offsets.push_back(static_cast<double>(ids.size()));
  }
  std::vector<int64_t> shape = targets.shape;
  shape.push_back(width);
  if (flat) {
    ids.resize(ids.size() + 3);
    shape = {std::ssize(ids)};
    source.inputs[name + "_offsets"] =
        filled(DType::kInt32, {std::ssize(offsets)}, [&](int64_t i) { return offsets[i]; });
  }
  source.inputs[name + "_ids"] = filled(DType::kInt64, shape, [&](int64_t i) { return ids[i]; });
}

void cut_supports(tools::Case& source, int64_t step) {
  tools::Array& ids = source.inputs.at("support_ids");
  const int64_t width = ids.shape.back();
  for (int64_t last = width - 1; last < ids.size(); last += step * width)
    ids.set(last, kWholeVocabulary);
}

void add_score_upstream(tools::Case& source, unsigned seed) {
  Draws draws(seed);
  source.inputs["grad_score_logprobs"] =
      filled(DType::kFloat32, source.inputs.at("score_ids").shape,
             [&](int64_t) { return draws.uniform(-1, 1); });
}

}  // namespace grpojit::reference
