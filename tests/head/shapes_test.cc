// Seeded random shapes, strides and limits, against the reference.

#include <random>

#include "tests/support/venue.h"

namespace grpojit::test {
namespace {

class Shapes : public VenueTest {
 protected:
  template <typename T>
  T pick(const std::vector<T>& choices) {
    return choices[random_() % choices.size()];
  }

  CaseShape draw_shape() {
    CaseShape shape{.sequences = pick<int64_t>({1, 2, 5}),
                    .positions = pick<int64_t>({1, 3, 16, is_linear() ? 77 : 9}),
                    .hidden = pick<int64_t>({1, 7, 64, 100}),
                    .vocab = pick<int64_t>({2, 17, 256, 1001, is_linear() ? 600 : 9000}),
                    .dtype = pick(dtypes()),
                    .bias = pick<bool>({false, true}),
                    .packed = pick<bool>({false, false, true}),
                    .masked = pick<double>({0, 0.3}),
                    .zero_advantages = pick<double>({0, 0.4})};
    shape.transform = {pick<double>({1, 0.7}), pick<double>({1, 0.5}),
                       pick<std::optional<double>>({{}, {}, 20.0})};
    // With a handful of gradient elements, one cancellation is the whole norm.
    if (shape.dtype != DType::kFloat32 && shape.hidden < 8)
      shape.positions = std::max<int64_t>(shape.positions, 16);
    return fitted(shape);
  }

  // Each tensor is a slice of a larger one, and most are misaligned.
  tools::LayoutFor draw_layouts() {
    return [seed = random_()](const std::string& name) {
      std::mt19937 random(seed + std::hash<std::string>()(name));
      const int64_t unit = is_wgmma() && name == "weight" ? 8 : 1;
      const auto draw = [&](int below) { return static_cast<int64_t>(random() % below); };
      return tools::Layout{(8 + draw(8)) * unit, draw(4) * unit, draw(2)};
    };
  }

  std::mt19937 random_{2026};
};

TEST_P(Shapes, LossAgreesWithTheReference) {
  for (unsigned seed = 0; seed < 14; ++seed) {
    SCOPED_TRACE(seed);
    Case source = random_case(draw_shape(), seed);
    source.objective.beta = pick<double>({0, 0.05});
    source.objective.entropy_coef = pick<double>({0, 0, 0.02});
    const double share = pick<double>({0, 0.4, 1});
    const tools::LayoutFor layouts = draw_layouts();
    check_loss(source, squeezed(source, share), seed % 3 == 0 ? nullptr : layouts);
  }
}

TEST_P(Shapes, LogprobsAndTheirBackwardAgreeWithTheReference) {
  for (unsigned seed = 0; seed < 10; ++seed) {
    SCOPED_TRACE(seed);
    Case source = random_case(draw_shape(), seed);
    SCOPED_TRACE(::testing::PrintToString(source.rows().shape));
    if (seed % 5 != 0) reference::add_per_token(source, "grad_logprobs", -1, 1, seed);
    if (seed % 2 != 0) reference::add_per_token(source, "grad_entropy", -1, 1, seed + 1);
    const tools::LayoutFor layouts = draw_layouts();
    check_logprobs(source, options(), seed % 3 == 0 ? nullptr : layouts);
  }
}

TEST_P(Shapes, SeveralTilesAndChunksAgreeWithTheReference) {
  for (const DType dtype : dtypes()) {
    CaseShape shape = tiled();
    shape.dtype = dtype;
    shape.bias = true;
    const Case source = random_case(shape, 5);
    const Arrays expected = reference::loss(source);
    for (const double share : {0.05, 0.5, 0.9, 1.0}) {
      SCOPED_TRACE(concat(name_of(dtype), " at ", share));
      expect_close(run_loss(source, squeezed(source, share), draw_layouts()), expected, dtype);
    }
  }
}

TEST_P(Shapes, AVocabularyOfOneIsCertain) {
  Case source = random_case(fitted({.vocab = 1}), 1);
  source.objective.entropy_coef = 0.1;
  check_loss(source);
}

TEST_P(Shapes, PerTokenTensorsTakeEveryDType) {
  const Case plain = random_case(fitted({}), 3);
  const auto converted = [](const Array& from, DType dtype, double zero) {
    Array to(dtype, from.shape);
    for (int64_t i = 0; i < to.size(); ++i) to.set(i, from.get(i) == 0 ? zero : from.get(i));
    return to;
  };
  const Arrays expected = run_loss(plain);
  for (size_t i = 0; i < names_of(DType{}).size(); ++i) {
    SCOPED_TRACE(names_of(DType{})[i]);
    const auto dtype = static_cast<DType>(i);
    Case source = plain;
    source.inputs["mask"] = converted(plain.inputs.at("mask"), dtype, -0.0);
    source.inputs["token_ids"] = converted(plain.inputs.at("token_ids"), DType::kInt32, 0);
    expect_same_bits(run_loss(source), expected);
    if (dtype > DType::kFloat64) continue;
    source.inputs["advantages"] = converted(plain.inputs.at("advantages"), dtype, 0);
    check_loss(source);
  }
}

GRPOJIT_TEST_ON(Shapes, all_venues());

}  // namespace
}  // namespace grpojit::test
