#include "lib/registry/operations.h"

namespace grpojit::registry {

const op::Descriptor* find_operation(Operation id) {
  for (const op::Descriptor* operation : kOperations) {
    if (operation->signature.id == id) return operation;
  }
  return nullptr;
}

absl::StatusOr<const op::Descriptor*> parse_operation(std::string_view what,
                                                      std::string_view text) {
  std::vector<std::string_view> names;
  for (const op::Descriptor* operation : kOperations) names.emplace_back(operation->name);
  GRPOJIT_ASSIGN_OR_RETURN(const size_t index, find_name(what, text, names));
  return kOperations[index];
}

std::vector<op::Family> families_on(const Target& target) {
  const std::vector<PrewarmProblem> models{
      {.vocab = 131072, .hidden = 4096, .dtype = DType::kBFloat16, .head_size = 256},
      {.vocab = 131072, .hidden = 4096, .dtype = DType::kFloat32},
      {.head_size = 128}};
  std::vector<op::Family> families;
  for (const op::Descriptor* operation : kOperations) {
    operation->prewarm(models, target, [&](op::Family family, const op::Problem& /*problem*/) {
      if (std::ranges::count(families, family) == 0) families.push_back(family);
    });
  }
  return families;
}

Arguments flatten(ArgsRef args) {
  Arguments flat;
  find_operation(args.operation())->signature.flatten(args.address(), flat);
  return flat;
}

op::CheckedCall check_call(const Arguments& args, op::Purpose purpose) {
  const op::Descriptor& operation = *find_operation(args.operation);
  return operation.check(operation, args, purpose);
}

absl::StatusOr<op::Plan> plan_call(ArgsRef args, const jit::DeviceInfo& device,
                                   const op::Constraints& constraints) {
  GRPOJIT_ASSIGN_OR_RETURN(const auto call, check_call(flatten(args), op::Purpose::kPlan));
  return call->plan(device, constraints);
}

}  // namespace grpojit::registry
