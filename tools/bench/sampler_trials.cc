// The trials of `linear_sample`.

#include "lib/cuda/driver.h"
#include "tools/bench/trials.h"
#include "tools/case/watched_device.h"

namespace grpojit::tools {
namespace {

constexpr int64_t kMaxSupport = 128;

// Gives a function that replays `work` on the default stream.
absl::StatusOr<Run> as_graph(jit::Device& device,
                             const std::function<absl::Status(jit::Stream)>& work) {
  GRPOJIT_RETURN_IF_ERROR(work(nullptr));
  if (!device.info().target.is_gpu) return Run([work] { return work(nullptr); });
  GRPOJIT_ASSIGN_OR_RETURN(const cuda::Driver* driver, cuda::driver());
  CUgraph graph = nullptr;
  GRPOJIT_RETURN_IF_ERROR(device.aside([&](jit::Stream stream) {
    auto* const own = static_cast<CUstream>(stream);
    GRPOJIT_RETURN_IF_ERROR(GRPOJIT_CALL_DRIVER(driver, cuStreamBeginCapture, 10010, own,
                                                CU_STREAM_CAPTURE_MODE_RELAXED));
    absl::Status status = work(stream);
    status.Update(GRPOJIT_CALL_DRIVER(driver, cuStreamEndCapture, 10000, own, &graph));
    return status;
  }));
  CUgraphExec executable = nullptr;
  GRPOJIT_RETURN_IF_ERROR(
      GRPOJIT_CALL_DRIVER(driver, cuGraphInstantiateWithFlags, 11040, &executable, graph, 0));
  return Run([driver, executable] {
    return GRPOJIT_CALL_DRIVER(driver, cuGraphLaunch, 10000, executable, nullptr);
  });
}

absl::StatusOr<Prepared> prepare_bare_product(Workload& workload, Engine& /*engine*/,
                                              jit::Device& device) {
  GRPOJIT_ASSIGN_OR_RETURN(const Run run, as_graph(device, [&workload](jit::Stream stream) {
                             return workload.library_products(1, stream);
                           }));
  return Prepared{run};
}

// Against `linear_logprobs`, which the other workloads hold to float64. A support that overflowed
// cannot be replayed.
absl::StatusOr<Errors> replay_errors(const LinearSampleArgs& drawn, Stage& stage, Engine& engine) {
  const int64_t tokens = drawn.head.hidden.shape[0];
  const LinearLogprobsArgs replay{
      .head = drawn.head,
      .tokens = {.token_ids = drawn.outputs.token_ids, .support_ids = drawn.outputs.support_ids},
      .logprobs = stage.output("replayed", DType::kFloat32, {tokens})};
  GRPOJIT_RETURN_IF_ERROR(engine.run(replay, {.autotune = Autotune::kOff}, {}, stage.device()));
  GRPOJIT_ASSIGN_OR_RETURN(const Arrays results, stage.download());
  Errors errors;
  for (int64_t i = 0; i < tokens; ++i) {
    if (results.contains("support_sizes") && results.at("support_sizes").get(i) > kMaxSupport)
      continue;
    keep_worst(errors.logprob, results.at("replayed").get(i) - results.at("logprobs").get(i));
  }
  return errors;
}

absl::StatusOr<Prepared> prepare_sampler(double top_p, Workload& workload, Engine& engine,
                                         jit::Device& device) {
  const int tokens = workload.shape().tokens();
  Array seeds(DType::kInt64, {tokens});
  for (int i = 0; i < tokens; ++i) seeds.set(i, i);
  const auto stage = std::make_shared<Stage>(device);
  LinearSampleArgs args{
      .head = workload.linear_logprobs().head,
      .sampling = {.seeds = stage->input("seeds", seeds), .top_p = top_p},
      .outputs = {.token_ids = stage->output("token_ids", DType::kInt64, {tokens}),
                  .logprobs = stage->output("logprobs", DType::kFloat32, {tokens}),
                  .entropy = stage->output("entropy", DType::kFloat32, {tokens})}};
  if (top_p < 1) {
    args.outputs.support_ids = stage->output("support_ids", DType::kInt32, {tokens, kMaxSupport});
    args.outputs.support_sizes = stage->output("support_sizes", DType::kInt32, {tokens});
  }
  GRPOJIT_ASSIGN_OR_RETURN(const Plan plan, engine.plan(args, {}, device));
  const Buffer workspace = stage->scratch("workspace", plan.workspace_bytes());
  GRPOJIT_RETURN_IF_ERROR(stage->status());
  const auto work = [=](jit::Stream stream) {
    return from_public(plan.run(args, {stream, workspace}));
  };
  Prepared prepared{
      .run = [work] { return work(nullptr); },
      .memory_bytes = plan.workspace_bytes(),
      .plan = plan.explain(),
      .own_errors = [args, stage, &engine] { return replay_errors(args, *stage, engine); }};
  // A profile waits for each kernel, which a capture forbids.
  if (dynamic_cast<WatchedDevice*>(&device) != nullptr) return prepared;
  GRPOJIT_ASSIGN_OR_RETURN(prepared.run, as_graph(device, work));
  return prepared;
}

}  // namespace

std::vector<Trial> sampler_trials(int tokens) {
  const bool few = tokens <= 64;
  const Floor floor{"1 product", prepare_bare_product};
  return {{"draw", std::bind_front(prepare_sampler, 1.0), floor, few ? 1.10 : 1.25},
          {"top-p", std::bind_front(prepare_sampler, 0.95), floor, few ? 1.25 : 1.40}};
}

}  // namespace grpojit::tools
