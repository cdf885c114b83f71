// The divergence between a student and a teacher: from logits, from hidden states, and as a loss.

#include "lib/base/elements.h"
#include "lib/distill/call.h"
#include "lib/distill/kernels.h"
#include "lib/head/loss_arguments.h"

namespace grpojit::distill {
namespace {

using head::CallChecker;
using head::OperationKind;

// Gives its V.
int64_t take_teacher_logits(CallChecker& checker) {
  const op::Named logits = checker.named(tensor::kTeacherLogits);
  const int64_t width = logits.tensor.shape[std::clamp(logits.tensor.rank, 1, kMaxRank) - 1];
  checker.call[tensor::kTeacherLogits] = checker.token_rows(logits, kModelFloats, width);
  return width;
}

// Likewise.
int64_t take_teacher_head(CallChecker& checker, Request& request) {
  head::Call& call = checker.call;
  const op::Named weight = checker.named(tensor::kTeacherWeight);
  const int64_t width = weight.tensor.shape[0];
  const int64_t hidden = weight.tensor.shape[1];
  if (weight.tensor.rank != 2 || std::min(width, hidden) < 1 ||
      std::max(width, hidden) > kMaxColumns)
    checker.fail_shape(weight, concat("[V, H], each from 1 to ", kMaxColumns));
  call[tensor::kTeacherWeight] = checker.matrix(weight, kModelFloats, width, hidden);
  if (!checker.ok()) return 0;
  // As for the student, bf16 hidden states are widened for an fp32 weight.
  const DType dtype = weight.tensor.dtype;
  const DTypes dtypes = only(dtype) | only(dtype == DType::kFloat32 ? DType::kBFloat16 : dtype);
  call[tensor::kTeacherHidden] =
      checker.token_rows(checker.named(tensor::kTeacherHidden), dtypes, hidden);
  call[tensor::kTeacherBias] =
      checker.contiguous_vector(checker.named(tensor::kTeacherBias), kModelFloats, width);
  request.teacher_hidden = static_cast<int>(hidden);
  request.teacher_dtype = dtype;
  request.teacher_bias = checker.args.has(tensor::kTeacherBias);
  return width;
}

// Both sides must have the same ids, and may differ in their padding.
void match_vocabularies(CallChecker& checker, int64_t teacher_width) {
  if (!checker.ok()) return;
  head::Shard& shard = checker.call.shard;
  const int width = shard.columns + shard.padding;
  const int64_t size = checker.args.shard->vocab_size;
  if (checker.call.problem.sharded) {
    if (std::clamp<int64_t>(size - shard.first_id, 0, teacher_width) == shard.columns) return;
    return checker.fail(invalid("this shard has ", width, " ids of the student and ", teacher_width,
                                " of the teacher; split both at the same ids"));
  }
  if (size == 0) {
    if (teacher_width == width) return;
    return checker.fail(invalid("the student has ", width, " ids and the teacher ", teacher_width,
                                "; if they differ only in padding, give the true vocab_size"));
  }
  if (size < 0 || size > std::min<int64_t>(width, teacher_width)) {
    return checker.fail(invalid("vocab_size is ", size, ", but the student has ", width,
                                " ids and the teacher ", teacher_width));
  }
  shard.whole_vocab = shard.columns = checker.call.problem.vocab = static_cast<int>(size);
  shard.padding = width - shard.columns;
}

void take_distillation(CallChecker& checker, Call& call) {
  const Distillation& settings = *checker.args.distillation;
  checker.fail(check_settings(settings));
  if (!checker.ok()) return;
  double share = settings.kind == DivergenceKind::kForwardKl ? 1 : 0;
  if (settings.kind == DivergenceKind::kJsd) share = settings.jsd_beta;
  call.divergence = {static_cast<abi::DivergenceKind>(settings.kind),
                     {to_float(1 - share), to_float(share)}};
  const head::Call& student = call.student;
  call.sides[abi::kStudent] = {student[tensor::kLogits], student.transform,
                               student.problem.softcap};
  const LogitTransform teacher{.temperature = checker.args.transform->temperature,
                               .logit_scale = settings.teacher_logit_scale,
                               .logit_softcap = settings.teacher_logit_softcap};
  call.sides[abi::kTeacher] = {student[tensor::kTeacherLogits], checker.kernel_transform(teacher),
                               teacher.logit_softcap.has_value()};
}

void refuse_what_does_not_apply(CallChecker& checker) {
  const Arguments& args = checker.args;
  for (const tensor::Id id :
       {tensor::kSupportIds, tensor::kSupportOffsets, tensor::kGradientWork}) {
    if (args.has(id)) checker.fail(invalid("a divergence takes no ", kTensors[id].name));
  }
  for (const tensor::Id id : {tensor::kLogprobs, tensor::kGradLogprobs}) {
    if (args.has(id) && !args.has(tensor::kTokenIds))
      checker.fail(invalid(kTensors[id].name, " needs token_ids"));
  }
}

void take_aggregation(CallChecker& checker) {
  using enum abi::Aggregation;
  head::take_token_weights(checker);
  const abi::Aggregation by = checker.call.loss.normalisers.aggregation;
  if (by != kTokenMean && by != kTokenSum && by != kMicroBatchTokenMean && by != kTokenWeights)
    head::require_sequences(checker, tensor::kHidden);
}

void take_gradients(CallChecker& checker) {
  const head::Call& student = checker.call;
  const head::Problem& problem = student.problem;
  problem.is_linear() ? checker.take_head_gradients() : checker.take_logit_gradient();
  if (problem.is_backward() && !problem.has_gradient())
    checker.fail(invalid("grad_hidden, grad_weight and grad_bias are all missing"));
  for (const tensor::Id written : {student.grad_input_id(), tensor::kGradWeight}) {
    for (const tensor::Id read :
         {tensor::kTeacherLogits, tensor::kTeacherHidden, tensor::kTeacherWeight})
      checker.forbid_overlap(checker.named(written), checker.named(read));
  }
}

Held held_by(const SavedState& saved) {
  const uint64_t held = saved.contents[kHeldWord] - kHeldMark;
  return held <= static_cast<uint64_t>(Held::kGradient) ? static_cast<Held>(held) : Held::kNothing;
}

template <const OperationKind& kKind>
op::CheckedCall check_divergence(const op::Descriptor& self, const Arguments& args,
                                 op::Purpose purpose) {
  auto call = std::make_unique<Call>();
  head::Call& student = call->student;
  head::Problem& problem = student.problem;
  Request& request = call->request;
  problem.kind = &kKind;
  CallChecker checker(self, args, purpose, student);
  refuse_what_does_not_apply(checker);
  problem.is_linear() ? checker.take_head() : checker.take_logits();
  GRPOJIT_RETURN_IF_ERROR(checker.status());
  match_vocabularies(checker, problem.is_linear() ? take_teacher_head(checker, request)
                                                  : take_teacher_logits(checker));
  take_distillation(checker, *call);
  if (problem.is_loss()) checker.fail(check_settings(*args.objective));
  GRPOJIT_RETURN_IF_ERROR(checker.status());
  if (problem.is_loss()) take_aggregation(checker);
  if (kKind.task != OperationKind::Task::kForward) take_gradients(checker);
  GRPOJIT_RETURN_IF_ERROR(checker.status());

  student.saved = args.saved;
  problem.saved = args.saved != nullptr;
  // No kernel here depends on these.
  problem.aligned = true;
  problem.has_tolerance = false;
  if (problem.saved && problem.is_backward()) request.held = held_by(*args.saved);
  request.problem = problem;
  request.shape = student.shape;
  request.has_targets = args.has(tensor::kTokenIds);
  return call;
}

void prewarm_divergence(std::span<const PrewarmProblem> /*models*/, const Target& /*target*/,
                        op::AddModule add) {
  for (const op::Family each : families()) add(each, {});
}

template <const OperationKind& kKind, typename Args>
constexpr op::Descriptor describe_divergence(TensorSet more = {}) {
  constexpr TensorSet kHeads{tensor::kHidden, tensor::kWeight, tensor::kTeacherHidden,
                             tensor::kTeacherWeight};
  constexpr TensorSet kRows{tensor::kLogits, tensor::kTeacherLogits};
  return {kKind.name, op::kSignatureOf<Args>,
          (kKind.rows == OperationKind::Rows::kHidden ? kHeads : kRows) | more,
          check_divergence<kKind>, prewarm_divergence};
}

using Rows = OperationKind::Rows;
using Task = OperationKind::Task;
constexpr OperationKind kDirect{"divergence", Rows::kLogits, Task::kForward};
constexpr OperationKind kDirectBackward{"divergence_backward", Rows::kLogits, Task::kBackward};
constexpr OperationKind kLinear{"linear_divergence", Rows::kHidden, Task::kForward};
constexpr OperationKind kLinearBackward{"linear_divergence_backward", Rows::kHidden,
                                        Task::kBackward};
constexpr OperationKind kLinearLoss{"linear_divergence_loss", Rows::kHidden, Task::kLoss};

}  // namespace

extern constexpr op::Descriptor kDivergence = describe_divergence<kDirect, DivergenceArgs>();
extern constexpr op::Descriptor kDivergenceBackward =
    describe_divergence<kDirectBackward, DivergenceBackwardArgs>({tensor::kGradLogits});
extern constexpr op::Descriptor kLinearDivergence =
    describe_divergence<kLinear, LinearDivergenceArgs>();
extern constexpr op::Descriptor kLinearDivergenceBackward =
    describe_divergence<kLinearBackward, LinearDivergenceBackwardArgs>();
extern constexpr op::Descriptor kLinearDivergenceLoss =
    describe_divergence<kLinearLoss, LinearDivergenceLossArgs>();

}  // namespace grpojit::distill
