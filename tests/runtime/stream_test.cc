// Streams, contexts and graphs.

#include <thread>

#include "lib/cuda/driver.h"
#include "tests/support/venue.h"

// A driver function that the library itself has no use for.
#define DRIVER_CALL(name, version, ...)                                                            \
  ASSERT_EQ(reinterpret_cast<PFN_##name##_v##version>(must(cuda::driver())->find(#name, version))( \
                __VA_ARGS__),                                                                      \
            CUDA_SUCCESS)

namespace grpojit::test {
namespace {

class Streams : public VenueTest {
 protected:
  static void in_context(const std::function<void()>& body) {
    ASSERT_OK(device().enter(nullptr, [&] {
      body();
      return absl::OkStatus();
    }));
  }

  // Each replay has another mask. The first call of `engine` comes during the capture.
  static void check_replays(Engine& engine, double share, bool pooled, bool support = false) {
    Case source = random_case(tiled(), 1);
    if (support) {
      reference::add_id_lists(source, "support", 9, /*flat=*/true, 1);
      reference::draw_rollout_logprobs(source, 1);
    }
    // Left to itself, a call with a support takes the sparse route.
    const PlanOptions plan = support && pooled ? PlanOptions{} : squeezed(source, share);
    Stage stage(device());
    StagedCase staged(source, stage);
    const Launch own{nullptr, stage.scratch("workspace", pooled ? 0 : size_t{64} << 20)};
    const GrpoLossArgs from_logits = is_linear() ? GrpoLossArgs{} : staged.grpo_loss();
    const LinearGrpoLossArgs from_hidden =
        is_linear() ? staged.linear_grpo_loss() : LinearGrpoLossArgs{};
    ASSERT_OK(device().synchronize(nullptr));

    CUstream stream = nullptr;
    CUgraph graph = nullptr;
    CUgraphExec executable = nullptr;
    DRIVER_CALL(cuStreamCreate, 2000, &stream, CU_STREAM_NON_BLOCKING);
    DRIVER_CALL(cuStreamBeginCapture, 10010, stream, CU_STREAM_CAPTURE_MODE_GLOBAL);
    EXPECT_OK(engine.run(is_linear() ? ArgsRef(from_hidden) : ArgsRef(from_logits), plan,
                         {stream, pooled ? Buffer{} : own.workspace}, device()));
    DRIVER_CALL(cuStreamEndCapture, 10000, stream, &graph);
    DRIVER_CALL(cuGraphInstantiateWithFlags, 11040, &executable, graph, 0);

    Array& mask = source.inputs.at("mask");
    const Array first_mask = mask;
    for (const int64_t period : {1, 5, 0, 2}) {
      SCOPED_TRACE(period);
      for (int64_t i = 0; i < mask.size(); ++i)
        mask.set(i, period != 0 && i % period == 0 ? first_mask.get(i) : 0);
      stage.input("mask", mask);
      DRIVER_CALL(cuGraphLaunch, 10000, executable, stream);
      ASSERT_OK(device().synchronize(stream));
      expect_close(must(collect_results(stage)), reference::loss(source), source.rows().dtype);
    }
    DRIVER_CALL(cuGraphExecDestroy, 10000, executable);
    DRIVER_CALL(cuGraphDestroy, 10000, graph);
    DRIVER_CALL(cuStreamDestroy, 4000, stream);
  }
};

TEST_P(Streams, AGraphReplaysWithAnotherMask) {
  in_context([] {
    Engine cold(runtime_options());
    check_replays(cold, 1, false);
    check_replays(cold, 0.2, true);
  });
}

TEST_P(Streams, AGraphReplaysWithASupport) {
  in_context([] {
    for (const bool pooled : {false, true})
      check_replays(shared_engine(), 1, pooled, /*support=*/true);
  });
}

TEST_P(Streams, AThreadWithNoContextIsLeftWithNone) {
  std::thread([] {
    check_loss(random_case(fitted({}), 2));
    CUcontext context = nullptr;
    EXPECT_EQ(must(cuda::driver())->cuCtxGetCurrent(&context), CUDA_SUCCESS);
    EXPECT_EQ(context, nullptr);
  }).join();
}

TEST_P(Streams, ACallRunsInTheCallersOwnContext) {
  const Case source = random_case(fitted({}), 3);
  check_loss(source);
  CUcontext own = nullptr;
  CUcontext after = nullptr;
  DRIVER_CALL(cuCtxCreate, 12050, &own, nullptr, 0, 0);
  check_loss(source);
  EXPECT_EQ(must(cuda::driver())->cuCtxPopCurrent(&after), CUDA_SUCCESS);
  EXPECT_EQ(after, own);
}

GRPOJIT_TEST_ON(Streams, gpu_venues());

}  // namespace
}  // namespace grpojit::test
