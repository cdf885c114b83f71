// What only the linear operations do: chunks, saved state, optional gradients and row skipping.

#include <mutex>
#include <set>

#include "lib/jit/forwarding_device.h"
#include "templates/head/abi/product.h"
#include "tests/support/venue.h"

namespace grpojit::test {
namespace {

Arrays gradients_in(Arrays arrays) {
  std::erase_if(arrays, [](const auto& item) { return !item.first.starts_with("grad_"); });
  return arrays;
}

class Head : public VenueTest {
 protected:
  static Case with_upstream(unsigned seed) {
    CaseShape shape = tiled();
    shape.bias = true;
    Case source = random_case(shape, seed);
    reference::add_per_token(source, "grad_logprobs", -1, 1, seed);
    Array& upstream = source.inputs.at("grad_logprobs");
    for (int64_t i = 0; i < upstream.size(); i += 3) upstream.set(i, 0);
    return source;
  }

  // A forward whose state outlives it.
  struct Forward {
    explicit Forward(Case from) : source(std::move(from)), stage(device()), staged(source, stage) {
      LinearLogprobsArgs args = staged.linear_logprobs();
      args.saved = &saved;
      saved.buffer = stage.scratch(
          "saved", must(shared_engine().plan(args, options(), device())).saved_bytes());
      EXPECT_OK(shared_engine().run(args, options(), {}, device()));
    }

    void check_backward() {
      LinearLogprobsBackwardArgs args = staged.linear_logprobs_backward();
      args.saved = &saved;
      // The state says which route to take.
      ASSERT_OK(shared_engine().run(args, {}, {}, device()));
      expect_close(must(collect_results(stage)), reference::logprobs(source), source.rows().dtype);
    }

    Case source;
    Stage stage;
    StagedCase staged;
    SavedState saved;
  };
};

TEST_P(Head, ManyChunksLeaveTheWeightGradientAsAccurate) {
  CaseShape shape = tiled();
  shape.positions = 131;
  const Case source = random_case(shape, 1);
  const Arrays expected{{"grad_weight", reference::loss(source).at("grad_weight")}};
  const auto error = [&](double share) {
    return compare(run_loss(source, squeezed(source, share)), expected, shape.dtype)[0].error;
  };
  EXPECT_LT(error(0), 1.05 * error(1));
}

TEST_P(Head, SeveralForwardsMayComeBeforeTheirBackwards) {
  Forward first(with_upstream(2));
  Forward second(with_upstream(3));
  first.check_backward();
  second.check_backward();
}

TEST_P(Head, OneForwardServesTwoBackwards) {
  Forward forward(with_upstream(4));
  forward.check_backward();
  reference::add_per_token(forward.source, "grad_logprobs", 0, 2, 5);
  forward.stage.input("grad_logprobs", forward.source.inputs.at("grad_logprobs"));
  forward.check_backward();
}

TEST_P(Head, ABackwardMayGoThroughTheEntropyAlone) {
  Case source = random_case(tiled(), 6);
  reference::add_per_token(source, "grad_entropy", -1, 1, 6);
  check_logprobs(source);
}

TEST_P(Head, ABackwardNeedsNoSavedState) {
  const Case source = with_upstream(7);
  for (const double share : {0.1, 1.0}) {
    Stage stage(device());
    const LinearLogprobsBackwardArgs args = StagedCase(source, stage).linear_logprobs_backward();
    must(plan_and_run(shared_engine(), args, squeezed(args, share), stage));
    expect_close(must(collect_results(stage)), gradients_in(reference::logprobs(source)),
                 source.rows().dtype);
  }
}

TEST_P(Head, TheLeastLimitOfAForwardAlsoServesItsBackward) {
  const Case source = with_upstream(8);
  Stage stage(device());
  SavedState saved;
  LinearLogprobsArgs args = StagedCase(source, stage).linear_logprobs();
  args.saved = &saved;
  check_logprobs(source, squeezed(args, 0));
}

TEST_P(Head, AnotherCallsSavedStateIsRefused) {
  Forward forward(with_upstream(9));
  LinearLogprobsBackwardArgs args = forward.staged.linear_logprobs_backward();
  SavedState unused{forward.saved.buffer};
  args.saved = &unused;
  EXPECT_THAT(message_of(shared_engine().run(args, options(), {}, device())),
              HasSubstr("no forward call has filled"));
  args.saved = &forward.saved;
  args.transform.temperature = 2;
  EXPECT_THAT(message_of(shared_engine().run(args, options(), {}, device())),
              HasSubstr("other shapes or settings"));
}

TEST_P(Head, EachGradientMayBeWantedAlone) {
  const Case source = with_upstream(10);
  const Arrays expected = reference::loss(source);
  const std::pair<const char*, Tensor HeadGradients::*> members[] = {
      {"grad_hidden", &HeadGradients::grad_hidden},
      {"grad_weight", &HeadGradients::grad_weight},
      {"grad_bias", &HeadGradients::grad_bias},
      {"loss", nullptr}};
  for (const auto& [name, member] : members) {
    for (const double share : {0.1, 1.0}) {
      SCOPED_TRACE(concat(name, " at ", share));
      Stage stage(device());
      LinearGrpoLossArgs args = StagedCase(source, stage).linear_grpo_loss();
      const HeadGradients all = std::exchange(args.gradients, {});
      if (member != nullptr) args.gradients.*member = all.*member;
      must(plan_and_run(shared_engine(), args, squeezed(args, share), stage));
      expect_close(must(collect_results(stage)), {{name, expected.at(name)}}, source.rows().dtype);
    }
  }
}

TEST_P(Head, GradientsAddIntoFp32Buffers) {
  const Case source = with_upstream(11);
  Arrays expected = gradients_in(reference::loss(source));
  const tools::LayoutFor odd = [](const std::string& name) {
    return name.starts_with("grad_") ? tools::Layout{3, 1} : tools::Layout{};
  };
  for (const auto& [share, layout] : {std::pair(0.1, odd), std::pair(1.0, tools::LayoutFor())}) {
    Stage stage(device(), layout);
    LinearGrpoLossArgs args = StagedCase(source, stage).linear_grpo_loss();
    const auto wide = [&](const char* name) {
      return stage.output(name, DType::kFloat32, expected.at(name).shape);
    };
    args.gradients = {wide("grad_hidden"), wide("grad_weight"), wide("grad_bias")};
    args.objective.loss_scale = -1.0;
    must(plan_and_run(shared_engine(), args, squeezed(args, share), stage));
    args.gradients.accumulate = true;
    for (int i = 0; i < 2; ++i) {
      args.objective.loss_scale = 1.0;
      must(plan_and_run(shared_engine(), args, squeezed(args, share), stage));
    }
    expect_close(must(collect_results(stage)), expected, source.rows().dtype);
  }
}

// Adds up the rows that go through each GEMM, times its columns of the vocabulary.
class ProductCounter final : public jit::ForwardingDevice {
 public:
  using ForwardingDevice::ForwardingDevice;

  absl::Status multiply(const jit::Product& product, jit::Stream stream) override {
    const int64_t columns = product.transpose_b ? product.out.columns : product.a.columns;
    (product.transpose_b ? logits : (product.transpose_a ? weight : hidden)) +=
        product.a.rows * columns;
    return inner_.multiply(product, stream);
  }

  absl::StatusOr<std::vector<jit::KernelHandle>> load(const std::string& binary,
                                                      std::span<const char* const> names,
                                                      int shared_bytes) override {
    auto kernels = inner_.load(binary, names, shared_bytes);
    const std::lock_guard lock(mutex_);
    if (kernels.ok() && std::string_view(names[0]).ends_with("_gemm"))
      fused_.insert(kernels->front());
    return kernels;
  }

  // A fused GEMM reads its row count on the device, so this fetches the same count.
  absl::Status launch(jit::KernelHandle kernel, const jit::LaunchShape& shape, const void* args,
                      jit::Stream stream) override {
    if (fused_.contains(kernel)) {
      const auto& product = *static_cast<const abi::ProductArgs*>(args);
      std::array<int, 2> bounds{};
      GRPOJIT_RETURN_IF_ERROR(
          inner_.copy(bounds.data(), product.rows.bounds, sizeof(bounds), stream));
      GRPOJIT_RETURN_IF_ERROR(inner_.synchronize(stream));
      abi::RowList rows = product.rows;
      rows.bounds = bounds.data();
      (product.row_scales != nullptr ? hidden
                                     : (product.chunk.bounds != nullptr ? weight : logits)) +=
          int64_t{rows.count()} * product.columns;
    }
    return inner_.launch(kernel, shape, args, stream);
  }

  int64_t logits = 0;
  int64_t hidden = 0;
  int64_t weight = 0;

 private:
  std::mutex mutex_;
  std::set<jit::KernelHandle> fused_;
};

TEST_P(Head, OnlyRowsThatTeachCostProducts) {
  for (const auto level :
       {ImportanceSamplingLevel::kToken, ImportanceSamplingLevel::kSequenceToken}) {
    Case source = random_case(tiled(), 12);
    source.objective.importance_sampling_level = level;
    const Array gradient = reference::loss(source).at("grad_hidden");
    int64_t live = 0;
    int64_t teaching = 0;
    for (int64_t i = 0; i < source.inputs.at("mask").size(); ++i) {
      live += source.inputs.at("mask").get(i) != 0 ? 1 : 0;
      teaching += gradient.get(i * gradient.shape.back()) != 0 ? 1 : 0;
    }
    ASSERT_LT(teaching, live);
    ProductCounter counter(device());
    Stage stage(counter);
    Engine engine(runtime_options());
    must(run_case(engine, source, squeezed(source, is_lean() ? 1 : 0.5), stage));
    EXPECT_EQ(counter.logits, (live + (is_lean() ? teaching : 0)) * tiled().vocab);
    EXPECT_EQ(counter.hidden, teaching * tiled().vocab);
    EXPECT_EQ(counter.weight, teaching * tiled().vocab);
  }
}

TEST_P(Head, ASequenceLargerThanTheWorkspaceIsStillRight) {
  CaseShape shape = tiled();
  shape.sequences = 2;
  shape.positions = 400;
  Case source = random_case(shape, 13);
  source.objective.importance_sampling_level = ImportanceSamplingLevel::kSequence;
  Stage stage(device());
  const LinearGrpoLossArgs args = StagedCase(source, stage).linear_grpo_loss();
  const PlanOptions small{.workspace_limit = least_limit(args, {}, device()) + 100'000};
  EXPECT_TRUE(head::is_lean(must(shared_engine().plan(args, small, device())).route()));
  check_loss(source, small);
}

TEST_P(Head, AWeightThatTmaCannotTakeGoesThePortableWay) {
  const Case source = random_case(tiled(), 14);
  Stage stage(device(), [](const std::string& name) {
    return name == "weight" ? tools::Layout{1} : tools::Layout{};
  });
  const tools::CaseRun run = must(run_case(shared_engine(), source, {}, stage));
  EXPECT_THAT(run.plan, ::testing::StartsWith("portable route"));
  expect_close(run.results, reference::loss(source), source.rows().dtype);
}

GRPOJIT_TEST_ON(Head, linear_venues());

}  // namespace
}  // namespace grpojit::test
