#include "tools/bench/tolerance_trials.h"

#include "tools/bench/calls.h"

namespace grpojit::tools {
namespace {

constexpr double kBenchTolerance = 2e-3;

Prepare tolerant_loss(Route route) {
  return one_call(
      [](const Workload& workload) {
        LinearGrpoLossArgs args = workload.linear_grpo_loss();
        args.head.gradient_tolerance = kBenchTolerance;
        args.gradients.gradient_work = workload.gradient_work_output();
        return args;
      },
      {.route = route});
}

Prepare tolerant_logprobs(bool frozen) {
  return forward_and_backward([=](Workload& workload, auto& forward, auto& backward) {
    forward.head.gradient_tolerance = backward.head.gradient_tolerance = kBenchTolerance;
    forward.head.frozen = frozen;
    if (frozen) backward.gradients.grad_weight = {};
    backward.gradients.gradient_work = workload.gradient_work_output();
  });
}

}  // namespace

absl::StatusOr<WorkloadShape> real_workload(const Case& rollout) {
  const auto shape_of = [&](const char* name) {
    return rollout.inputs.contains(name) ? rollout.inputs.at(name).shape : std::vector<int64_t>();
  };
  const std::vector<int64_t> hidden = shape_of("hidden");
  const std::vector<int64_t> weight = shape_of("weight");
  if (hidden.size() != 3 || weight.size() != 2 || weight[1] != hidden[2] ||
      rollout.rows().size() == 0 || rollout.rows().dtype != DType::kBFloat16 ||
      rollout.inputs.at("weight").dtype != DType::kBFloat16 ||
      shape_of("token_ids") != std::vector{hidden[0], hidden[1]} ||
      shape_of("mask") != shape_of("token_ids") ||
      shape_of("advantages") != std::vector{hidden[0]}) {
    return invalid(
        "--rollout needs hidden [B, T, H] and weight [V, H] in bf16, token_ids and mask [B, T], "
        "and advantages [B]");
  }
  const Array& ids = rollout.inputs.at("token_ids");
  for (int64_t token = 0; token < ids.size(); ++token) {
    const bool known = ids.get(token) >= 0 && ids.get(token) < static_cast<double>(weight[0]);
    if (!known && rollout.inputs.at("mask").get(token) != 0)
      return invalid("token ", token, " of --rollout has the id ", ids.get(token),
                     ", which the weight lacks");
  }
  return WorkloadShape{.name = "real",
                       .sequences = static_cast<int>(hidden[0]),
                       .positions = static_cast<int>(hidden[1]),
                       .hidden = static_cast<int>(hidden[2]),
                       .vocab = static_cast<int>(weight[0]),
                       .recorded = &rollout};
}

WorkloadShape flat_workload() {
  return {.name = "flat",
          .sequences = 8,
          .positions = 1024,
          .hidden = 4096,
          .vocab = 49152,
          .flat = true};
}

std::vector<Trial> tolerance_trials(const WorkloadShape& shape) {
  const int tokens = shape.tokens();
  const auto trial = [&](const char* name, Prepare prepare, int gemms, double target) {
    return Trial{.name = name,
                 .prepare = std::move(prepare),
                 .floor_name = gemms == 0 ? "exact" : concat(gemms, " products"),
                 .floor = gemms == 0 ? linear_loss() : products(gemms, tokens),
                 .target = target,
                 .tokens = tokens,
                 .has_true_gradients = true,
                 .writes_grad_weight = gemms != 2,
                 .reports_work = true};
  };
  if (shape.flat) return {trial("loss", tolerant_loss(Route::kAuto), 0, 1.06)};
  Trial exact = trial("exact", linear_loss(), 3, 0);
  exact.reports_work = false;
  return {exact, trial("loss", tolerant_loss(Route::kAuto), 3, 0.62),
          trial("logprobs+backward", tolerant_logprobs(/*frozen=*/false), 3, 0.62),
          trial("frozen", tolerant_logprobs(/*frozen=*/true), 2, 0.70),
          trial("loss-portable", tolerant_loss(Route::kPortable), 3, 0)};
}

}  // namespace grpojit::tools
