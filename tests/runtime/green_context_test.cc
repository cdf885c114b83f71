// Calls in a small partition of the GPU.

#include "lib/cuda/green_context.h"

#include "tests/support/venue.h"

namespace grpojit::test {
namespace {

class GreenContexts : public VenueTest {
 protected:
  void SetUp() override {
    VenueTest::SetUp();
    if (!IsSkipped() && !cuda::has_green_contexts()) GTEST_SKIP() << "CUDA is older than 12.5";
  }

  // What an H100 has left beside a partition of 120: 12 multiprocessors, with no large clusters.
  static jit::Stream leftover_stream() {
    static const jit::Stream kStream = [] {
      absl::StatusOr<cuda::GreenContext> green;
      EXPECT_OK(device().enter(nullptr, [&] {
        green = cuda::make_green_context(device().info(), cuda::Share::kLeftover);
        return absl::OkStatus();
      }));
      EXPECT_LT(must(green).multiprocessors, 16);
      return must(green).stream;
    }();
    return kStream;
  }

  // Its rows of logits, also the portable route's, need large clusters on the whole card.
  static Case long_rows() {
    return random_case(fitted({.sequences = 3,
                               .positions = is_linear() ? 100 : 7,
                               .vocab = is_linear() ? 75968 : 151936,
                               .dtype = DType::kBFloat16}),
                       1);
  }
};

TEST_P(GreenContexts, ACallOnTheirStreamIsRightAfterOneOnTheWholeCard) {
  const Case source = long_rows();
  const Arrays expected = reference::loss(source);
  const Arrays whole = run_loss(source);

  Stage stage(device());
  StagedCase staged(source, stage);
  const GrpoLossArgs from_logits = is_linear() ? GrpoLossArgs{} : staged.grpo_loss();
  const LinearGrpoLossArgs from_hidden =
      is_linear() ? staged.linear_grpo_loss() : LinearGrpoLossArgs{};
  jit::Stream stream = leftover_stream();
  ASSERT_OK(device().enter(nullptr, [&] { return device().synchronize(nullptr); }));
  ASSERT_OK(shared_engine().run(is_linear() ? ArgsRef(from_hidden) : ArgsRef(from_logits),
                                options(), {stream}, device()));
  ASSERT_OK(device().enter(stream, [&] { return device().synchronize(stream); }));
  const Arrays results = must(collect_results(stage));
  expect_close(results, expected, DType::kBFloat16);
  // cuBLASLt picks its kernels by the partition's size.
  if (!is_linear() || is_wgmma()) expect_same_bits(results, whole);
}

TEST_P(GreenContexts, ACallOnTheDefaultStreamRunsInTheOneThatIsCurrent) {
  const Case source = long_rows();
  ASSERT_OK(device().enter(leftover_stream(), [&] {
    EXPECT_FALSE(device().partition(nullptr).is_whole());
    check_loss(source);
    return absl::OkStatus();
  }));
}

GRPOJIT_TEST_ON(GreenContexts, gpu_venues());

}  // namespace
}  // namespace grpojit::test
