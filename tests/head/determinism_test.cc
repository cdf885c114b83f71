// The same row gives the same bits, whatever is around it and whichever config computes it.

#include "tests/support/venue.h"

namespace grpojit::test {
namespace {

Arrays statistics_in(const Arrays& results) {
  return {{"logprobs", results.at("logprobs")}, {"entropy", results.at("entropy")}};
}

class Determinism : public VenueTest {
 protected:
  // The matrix libraries choose their order of sums by shape.
  static bool promises_same_bits() { return !is_linear() || is_wgmma(); }

  // Every config of every family that the case's operations launch, each with guard bands.
  static void force_each_config(const Case& source, const tools::LayoutFor& layout) {
    const Arrays loss = reference::loss(source);
    const Arrays logprobs = reference::logprobs(source);
    const PlanOptions plan = squeezed(source, 0.7);
    const Arrays usual = statistics_in(run_loss(source, plan, layout));

    Stage stage(device(), layout);
    StagedCase staged(source, stage);
    const Route route = GetParam().route;
    for (const auto& [family, configs] :
         must(is_linear() ? tools::configs_of_call(staged.linear_grpo_loss(), route, device())
                          : tools::configs_of_call(staged.grpo_loss(), route, device()))) {
      if (configs.size() == 1) continue;
      for (const op::Config& config : configs) {
        SCOPED_TRACE(concat(name_of(source.rows().dtype), ": ", family->name, " ", config.text()));
        Engine engine(runtime_options(), {.forced = {{family, config}}});
        const Arrays results = run_loss(source, plan, layout, engine);
        expect_close(results, loss, source.rows().dtype);
        expect_close(run_logprobs(source, options(), layout, engine), logprobs,
                     source.rows().dtype);
        if (promises_same_bits()) expect_same_bits(results, usual);
      }
    }
  }

  static void force_each_config(CaseShape shape, bool aligned) {
    Case source = random_case(fitted(shape), 1);
    reference::add_per_token(source, "grad_logprobs", -1, 1, 1);
    const tools::LayoutFor layout = [=](const std::string& name) {
      return tools::Layout{aligned || name == "weight" ? 64 : static_cast<int64_t>(name.size())};
    };
    force_each_config(source, layout);
    if (is_wgmma() || is_lean()) return;
    source.objective = {.importance_sampling_level = ImportanceSamplingLevel::kSequence,
                        .entropy_coef = 0.05};
    force_each_config(source, layout);
  }
};

TEST_P(Determinism, TwoRunsGiveTheSameBits) {
  const Case source = random_case(tiled(), 1);
  for (const double share : {0.3, 1.0})
    expect_same_bits(run_loss(source, squeezed(source, share)),
                     run_loss(source, squeezed(source, share)));
}

TEST_P(Determinism, ARowsBitsDoNotDependOnItsBatchOrItsOperation) {
  if (!promises_same_bits()) GTEST_SKIP() << "the matrix library does not promise this";
  CaseShape shape = tiled();
  shape.masked = 0;
  shape.vocab = is_linear() ? 9001 : 50256;
  if (is_linear()) shape.hidden = 72;
  Case source = random_case(shape, 2);
  const Arrays whole = statistics_in(run_logprobs(source));
  expect_same_bits(run_loss(source), whole);
  expect_same_bits(run_loss(source, squeezed(source, 0.2)), whole);
  for (int64_t offset = 1; offset < 8; ++offset) {
    const auto shifted = [=](const std::string& name) {
      return name == "weight" ? tools::Layout{} : tools::Layout{offset, offset};
    };
    expect_same_bits(run_logprobs(source, options(), shifted), whole);
    expect_same_bits(run_loss(source, options(), shifted), whole);
  }
  const int64_t tokens = shape.sequences * shape.positions;
  for (const int64_t token : {int64_t{0}, tokens / 2, tokens - 1}) {
    Case alone = source;
    for (auto& [name, array] : alone.inputs) {
      if (name == "weight") continue;
      const size_t bytes = array.bytes.size() / tokens;
      array.bytes = array.bytes.substr(token * bytes, bytes);
      array.shape[0] = array.shape[1] = 1;
    }
    for (const auto& [name, array] : run_logprobs(alone))
      EXPECT_EQ(array.get(0), whole.at(name).get(token)) << name;
  }
}

GRPOJIT_TEST_ON(Determinism, all_venues());

using Configs = Determinism;

TEST_P(Configs, EachIsRightOnSeveralTiles) { force_each_config(tiled(), true); }

// The first product has steps enough to stagger, and the hidden gradient's tiles are split.
TEST_P(Configs, EachIsRightOnLongTiles) {
  if (!is_wgmma()) GTEST_SKIP() << "only the wgmma routes have tiles";
  force_each_config({.sequences = 2, .positions = 190, .hidden = 648, .vocab = 4701}, true);
}

// Small enough for compute-sanitizer, with a split tile or a cluster to each row.
TEST_P(Configs, EachIsRightOnASmallBatch) {
  if (is_linear() && !is_wgmma())
    force_each_config({.positions = 3, .hidden = 32, .vocab = 20001, .dtype = DType::kBFloat16},
                      true);
  if (is_wgmma())
    force_each_config({.positions = 70, .hidden = 72, .vocab = 3100, .bias = true}, true);
  if (!is_linear())
    force_each_config({.positions = 2, .vocab = 50257, .dtype = DType::kBFloat16}, false);
}

TEST_P(Configs, EachIsRightOnAMisalignedCappedRow) {
  force_each_config({.hidden = 8,
                     .vocab = 50257,
                     .dtype = DType::kFloat16,
                     .bias = true,
                     .transform = {.logit_softcap = 30}},
                    false);
}

TEST_P(Configs, EachIsRightOnARowThatNeedsACluster) {
  force_each_config({.positions = 3, .hidden = 8, .vocab = 151936, .dtype = DType::kBFloat16},
                    true);
}

TEST_P(Configs, EachIsRightOnAMisalignedFp32Row) {
  force_each_config({.positions = 3, .hidden = 8, .vocab = 100003}, false);
}

GRPOJIT_TEST_ON(Configs, gpu_venues());

}  // namespace
}  // namespace grpojit::test
