// The sampler through the C++ API, between guard bytes. tests/python/test_sampling.py checks the
// filters and the distribution in depth.

#include <cmath>

#include "tests/support/venue.h"

namespace grpojit::test {
namespace {

// Above 16,384 ids, many thread blocks share a row's search for top-p.
constexpr int64_t kSampledVocab = 20011;
constexpr int64_t kMostSupport = 64;

struct SampleRequest {
  int top_k = 0;
  double top_p = 1;
};

constexpr SampleRequest kSampleRequests[] = {{},
                                             {.top_k = 20},
                                             {.top_k = 1000},
                                             {.top_p = 0.5},
                                             {.top_p = 0.9999},
                                             {.top_k = 40, .top_p = 0.99}};

class Sampler : public VenueTest {
 protected:
  static Arrays draw(const Case& source) {
    const std::vector<int64_t> rows = source.inputs.at("token_ids").shape;
    Array seeds(DType::kInt64, rows);
    Array top_k(DType::kInt32, {rows[0]});
    Array top_p(DType::kFloat32, {rows[0]});
    for (int64_t i = 0; i < seeds.size(); ++i) seeds.set(i, static_cast<double>(i));
    for (int64_t i = 0; i < rows[0]; ++i) {
      top_k.set(i, kSampleRequests[i].top_k);
      top_p.set(i, kSampleRequests[i].top_p);
    }
    Stage stage(device(), [](const std::string& /*name*/) { return tools::Layout{.guard = 64}; });
    const auto input = [&](const char* name) { return stage.input(name, source.inputs.at(name)); };
    const Sampling sampling{.seeds = stage.input("seeds", seeds),
                            .top_k = stage.input("top_k", top_k),
                            .top_p = stage.input("top_p", top_p)};
    const Samples outputs{
        .token_ids = stage.output("token_ids", DType::kInt64, rows),
        .logprobs = stage.output("logprobs", DType::kFloat32, rows),
        .support_ids = stage.output("support_ids", DType::kInt32, {rows[0], rows[1], kMostSupport}),
        .support_sizes = stage.output("support_sizes", DType::kInt32, rows)};
    const Tensor status = stage.output("status", DType::kInt64, {});
    const auto run = [&](ArgsRef args) {
      must(plan_and_run(shared_engine(), args, options(), stage));
    };
    if (is_linear()) {
      run(LinearSampleArgs{
          {input("hidden"), input("weight")}, sampling, source.transform, outputs, status});
    } else {
      run(SampleArgs{input("logits"), sampling, source.transform, outputs, status});
    }
    return must(collect_results(stage));
  }
};

TEST_P(Sampler, MixedRequestsGetTheLogprobsOfWhatTheirFiltersKeep) {
  constexpr int64_t kPositions = 3;
  constexpr double kLogprobTolerance = 2e-4;
  Case source = random_case({.sequences = std::size(kSampleRequests),
                             .positions = kPositions,
                             .hidden = is_linear() ? 64 : 0,
                             .vocab = kSampledVocab,
                             .dtype = DType::kBFloat16,
                             .masked = 0},
                            1);
  source.inputs.erase("mask");
  const Arrays drawn = draw(source);
  source.inputs["token_ids"] = drawn.at("token_ids");
  const Array unfiltered = reference::logprobs(source).at("logprobs");
  source.inputs["support_ids"] = drawn.at("support_ids");
  const Array replayed = reference::logprobs(source).at("logprobs");

  for (int64_t row = 0; row < unfiltered.size(); ++row) {
    SCOPED_TRACE(row);
    const auto [top_k, top_p] = kSampleRequests[row / kPositions];
    const double size = drawn.at("support_sizes").get(row);
    const double logprob = drawn.at("logprobs").get(row);
    const double kept_share = std::exp(unfiltered.get(row) - logprob);
    EXPECT_LE(kept_share, 1 + kLogprobTolerance);
    if (top_k == 0) {
      EXPECT_GE(kept_share, top_p - kLogprobTolerance);
    }
    if (top_p == 1) {
      EXPECT_EQ(size, top_k == 0 ? kSampledVocab : top_k);
    }
    if (size <= kMostSupport) {
      EXPECT_NEAR(logprob, replayed.get(row), kLogprobTolerance);
    } else {
      EXPECT_EQ(replayed.get(row), unfiltered.get(row));
    }
  }
}

// It has no lean routes, since it keeps no scores for a backward.
GRPOJIT_TEST_ON(Sampler, (std::vector<Venue>{{DeviceKind::kCpu, Route::kDirect},
                                             {DeviceKind::kCpu, Route::kPortable},
                                             {DeviceKind::kCuda, Route::kDirect},
                                             {DeviceKind::kCuda, Route::kPortable},
                                             {DeviceKind::kCuda, Route::kFused}}));

}  // namespace
}  // namespace grpojit::test
