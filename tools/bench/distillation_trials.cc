// The trials of `linear_divergence_loss`. They check the student's log-probs and entropy, and leave
// the gradients to `selftest` and tools/peers/distillation.py.

#include "tools/bench/calls.h"

namespace grpojit::tools {
namespace {

// Of any width, with the student's numbers over and over.
absl::StatusOr<ConstTensor> widened(const ConstTensor& student, int64_t width,
                                    const std::string& name, Stage& stage) {
  std::vector<int64_t> shape(student.shape.begin(), student.shape.begin() + student.rank);
  const int64_t row_bytes =
      student.shape[0] * student.strides[0] / shape.back() * size_of(student.dtype);
  const int64_t own = std::exchange(shape.back(), width) * row_bytes;
  const Buffer memory = stage.scratch(name, width * row_bytes);
  GRPOJIT_RETURN_IF_ERROR(stage.status());
  for (int64_t done = 0; done < width * row_bytes; done += own) {
    GRPOJIT_RETURN_IF_ERROR(stage.device().copy(static_cast<char*>(memory.data) + done,
                                                student.data,
                                                std::min(own, width * row_bytes - done), nullptr));
  }
  return ConstTensor(memory.data, student.dtype, shape);
}

absl::StatusOr<TeacherHead> teacher_of(const Head& student, int width, Stage& stage) {
  TeacherHead teacher;
  GRPOJIT_ASSIGN_OR_RETURN(teacher.teacher_hidden, widened(student.hidden, width, "hidden", stage));
  GRPOJIT_ASSIGN_OR_RETURN(teacher.teacher_weight, widened(student.weight, width, "weight", stage));
  return teacher;
}

absl::StatusOr<Prepared> prepare_four_products(int teacher_width, Workload& workload,
                                               Engine& /*engine*/, jit::Device& device) {
  const auto stage = std::make_shared<Stage>(device);
  GRPOJIT_ASSIGN_OR_RETURN(const TeacherHead teacher,
                           teacher_of(workload.linear_grpo_loss().head, teacher_width, *stage));
  const int64_t tokens = workload.shape().tokens();
  const int64_t vocab = workload.shape().vocab;
  const auto in_bf16 = [](const void* data, int64_t rows, int64_t columns) {
    return jit::Matrix{const_cast<void*>(data), abi::Element::kBF16, rows, columns, columns};
  };
  const Buffer scratch = stage->scratch("scratch", size_t{32} << 20);
  const jit::Product product{
      .a = in_bf16(teacher.teacher_hidden.data, tokens, teacher_width),
      .b = in_bf16(teacher.teacher_weight.data, vocab, teacher_width),
      .transpose_b = true,
      .out = in_bf16(stage->scratch("logits", 2 * tokens * vocab).data, tokens, vocab),
      .scratch = scratch.data,
      .scratch_bytes = scratch.bytes};
  GRPOJIT_RETURN_IF_ERROR(stage->status());
  return Prepared{[product, stage, &workload] {
    GRPOJIT_RETURN_IF_ERROR(stage->device().multiply(product, nullptr));
    return workload.library_products(3, nullptr);
  }};
}

absl::StatusOr<Prepared> prepare_divergence(int teacher_width, DivergenceKind kind,
                                            const PlanOptions& options, Workload& workload,
                                            Engine& engine, jit::Device& device) {
  const auto stage = std::make_shared<Stage>(device);
  const LinearGrpoLossArgs student = workload.linear_grpo_loss();
  GRPOJIT_ASSIGN_OR_RETURN(const TeacherHead teacher,
                           teacher_of(student.head, teacher_width, *stage));
  const auto args = [&](Workload& /*workload*/) {
    return LinearDivergenceLossArgs{
        .head = student.head,
        .teacher = teacher,
        .tokens = student.tokens,
        // Where the widths are equal, this alone sets the two sides apart.
        .distillation = {.kind = kind, .teacher_logit_scale = 0.9},
        .loss = student.outputs.loss,
        .outputs = {.entropy = student.outputs.entropy, .logprobs = student.outputs.logprobs},
        .gradients = student.gradients};
  };
  GRPOJIT_ASSIGN_OR_RETURN(Prepared prepared, one_call(args, options)(workload, engine, device));
  prepared.run = [run = prepared.run, stage] { return run(); };
  return prepared;
}

}  // namespace

std::vector<Trial> distillation_trials(int teacher_width) {
  using enum DivergenceKind;
  const Floor floor{"4 products", std::bind_front(prepare_four_products, teacher_width)};
  const Checks checks{.grad_input = false, .grad_weight = false};
  const PlanOptions limited{.workspace_limit = size_t{1} << 30};
  std::vector<Trial> trials;
  for (const DivergenceKind kind : {kForwardKl, kReverseKl, kJsd}) {
    const auto prepare = std::bind_front(prepare_divergence, teacher_width, kind);
    trials.push_back({std::string(name_of(kind)), std::bind_front(prepare, PlanOptions{}), floor,
                      kind == kJsd ? 1.22 : 1.15, checks});
    trials.push_back({concat(name_of(kind), "-1GiB"), std::bind_front(prepare, limited), floor,
                      kind == kJsd ? 1.55 : 1.45, checks});
  }
  return trials;
}

}  // namespace grpojit::tools
