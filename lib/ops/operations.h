// The list of operations, and what can be done with any of them.
#pragma once

#include "lib/ops/descriptor.h"

namespace grpojit::ops {

extern const Descriptor kLogprobs, kLogprobsBackward, kGrpoLoss, kLinearLogprobs,
    kLinearLogprobsBackward, kLinearGrpoLoss, kGroupAdvantages, kScaleGradient, kSample,
    kLinearSample;

// In the order of `Operation`.
inline constexpr const Descriptor* kOperations[] = {
    &kLogprobs,        &kLogprobsBackward,       &kGrpoLoss,
    &kLinearLogprobs,  &kLinearLogprobsBackward, &kLinearGrpoLoss,
    &kGroupAdvantages, &kScaleGradient,          &kSample,
    &kLinearSample};

inline const Descriptor& descriptor_of(Operation operation) {
  return *kOperations[static_cast<size_t>(operation)];
}

absl::StatusOr<const Descriptor*> parse_operation(std::string_view what, std::string_view text);

Arguments flatten(ArgsRef args);

// A plan needs no data, so its tensors may have null pointers.
enum class Purpose : uint8_t { kPlan, kRun };

absl::Status describe_call(const Arguments& args, Purpose purpose, head::Call& call);
inline absl::Status describe_call(ArgsRef args, Purpose purpose, head::Call& call) {
  return describe_call(flatten(args), purpose, call);
}

inline absl::StatusOr<head::Schedule> choose_schedule(const Problem& problem,
                                                      const jit::DeviceInfo& device,
                                                      const head::Shape& shape,
                                                      const head::Budget& budget, Route wanted) {
  return descriptor_of(problem.op->id).plan(problem, device, shape, budget, wanted);
}

// The families that a call may launch.
inline std::vector<kernels::Family> families_for(const Problem& problem, const Target& target,
                                                 Route route) {
  return descriptor_of(problem.op->id).families(problem, target, route);
}

// Queues a whole call. Call it inside the device's `enter`.
absl::Status execute(const head::Call& call, const head::Schedule& schedule,
                     const kernels::KernelSet& kernels, jit::Device& device, const Launch& launch);

}  // namespace grpojit::ops
