// An operation that is one launch, and needs no memory of its own.
#pragma once

#include "lib/op/descriptor.h"

namespace grpojit::op {

// `kLaunch(queue, args)` makes the launch.
template <const FamilyInfo& kFamily, typename Args, void (*kLaunch)(Queue&, const Args&)>
class OneKernel final : public Call {
 public:
  OneKernel(const char* name, const Args& args, int tokens = 0)
      : name_(name), args_(args), tokens_(tokens) {}

  static void prewarm(std::span<const PrewarmProblem> /*models*/, const Target& /*target*/,
                      AddModule add) {
    add(kFamily, {});
  }

  absl::StatusOr<Plan> plan(const jit::DeviceInfo& /*device*/,
                            const Constraints& /*constraints*/) const override {
    const auto launch = [](Queue& queue) {
      kLaunch(queue, static_cast<const OneKernel&>(queue.call).args_);
    };
    const auto explain = [](const Plan& /*plan*/, const jit::DeviceInfo& /*device*/) {
      return std::string("direct route, as the operation has no product");
    };
    return Plan{.operation = name_,
                .steps = {{.action = {name_, launch}}},
                .problem = {.text = name_},
                .families = {kFamily},
                .tokens = tokens_,
                .explain = explain};
  }

  bool is_like(const Plan& plan) const override {
    return plan.operation == name_ && plan.tokens == tokens_;
  }

  absl::StatusOr<Plan> fit(const Plan& larger, const jit::DeviceInfo& device) const override {
    if (larger.operation == name_) return plan(device, {});
    return invalid("the plan is for '", larger.problem.text, "', and the call is '", name_, "'");
  }

 private:
  const char* name_;
  Args args_;
  int tokens_;
};

}  // namespace grpojit::op
