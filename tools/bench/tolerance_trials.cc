// The workloads and trials of `gradient_tolerance`.

#include "tools/bench/calls.h"

namespace grpojit::tools {
namespace {

constexpr double kBenchTolerance = 2e-3;
constexpr Checks kWithWork{.gradient_work = true};

constexpr auto kTolerate = [](Workload& workload, auto& args) {
  args.head.gradient_tolerance = kBenchTolerance;
  args.gradients.gradient_work = workload.stage().output("gradient_work", DType::kFloat32, {2});
};

Prepare tolerant_logprobs(bool frozen) {
  return forward_and_backward([=](Workload& workload, auto& forward, auto& backward) {
    forward.head.gradient_tolerance = kBenchTolerance;
    kTolerate(workload, backward);
    if (frozen) freeze(workload, forward, backward);
  });
}

}  // namespace

absl::StatusOr<Suite> real_suite(const Case& rollout) {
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
  const WorkloadShape shape{.name = "real",
                            .sequences = static_cast<int>(hidden[0]),
                            .positions = static_cast<int>(hidden[1]),
                            .hidden = static_cast<int>(hidden[2]),
                            .vocab = static_cast<int>(weight[0]),
                            .recorded = &rollout};
  const Checks frozen{.grad_weight = false, .gradient_work = true};
  const Prepare portable = linear_loss(kTolerate, {.route = Route::kPortable});
  return Suite{shape,
               {{"exact", linear_loss(), products(3)},
                {"loss", linear_loss(kTolerate), products(3), 0.62, kWithWork},
                {"logprobs+backward", tolerant_logprobs(false), products(3), 0.62, kWithWork},
                {"frozen", tolerant_logprobs(true), products(2), 0.70, frozen},
                {"loss-portable", portable, products(3), 0, kWithWork}}};
}

std::vector<Trial> flat_trials() {
  return {{"loss", linear_loss(kTolerate), {"exact", linear_loss()}, 1.06, kWithWork}};
}

}  // namespace grpojit::tools
