// Draws a token for each row, from logits or from hidden states and the head.

#include <cmath>

#include "lib/head/call_checker.h"
#include "lib/head/prewarm.h"
#include "lib/sampler/steps.h"

namespace grpojit::sampler {
namespace {

using head::CallChecker;
using head::OperationKind;

abi::ListOutput take_list_output(CallChecker& checker, tensor::Id id, tensor::Id shaped_like) {
  if (!checker.ok() || !checker.args.has(id)) return {};
  const ConstTensor& model = checker.args[checker.args.has(shaped_like) ? shaped_like : id];
  const int64_t width =
      std::clamp<int64_t>(model.shape[std::clamp(model.rank, 1, kMaxRank) - 1], 0, kMaxColumns);
  return {
      .field = checker.token_lists(checker.written(id), kTensors[id].dtypes, /*flat=*/false, width),
      .width = static_cast<int>(width)};
}

void take_filters(CallChecker& checker, Call& call) {
  const Arguments& args = checker.args;
  const Sampling& sampling = *args.sampling;
  checker.fail(check_settings(sampling));
  // A tensor replaces the number, which then filters nothing.
  const auto operand = [&](tensor::Id id, double number, float neutral) {
    return abi::Operand{.field = call[id], .otherwise = args.has(id) ? neutral : to_float(number)};
  };
  const double top_k = args.has(tensor::kTopK) ? 0 : sampling.top_k.value;
  if (top_k != std::trunc(top_k))
    checker.fail(invalid("top_k is ", top_k, "; wanted a whole number"));
  if (!checker.ok()) return;
  call.filters = {
      .temperature = operand(tensor::kTemperature,
                             abi::is_greedy(to_float(args.transform->temperature)) ? 0 : 1, 1),
      .top_k = call[tensor::kTopK],
      .every_top_k = top_k < call.problem.vocab ? static_cast<int>(top_k) : 0,
      .top_p = operand(tensor::kTopP, sampling.top_p.value, 1),
      .min_p = operand(tensor::kMinP, sampling.min_p.value, 0),
      .allowed =
          checker.token_rows(checker.named(tensor::kAllowed), kTensors[tensor::kAllowed].dtypes,
                             abi::ceil_div(call.problem.vocab, 32))};
}

void take_sampler(CallChecker& checker, Call& call) {
  if (checker.args.shard != nullptr && checker.args.shard->ranks != 0) {
    return checker.fail(
        invalid(call.problem.kind->name,
                " does not take a split vocabulary; gather the logits, and call sample"));
  }
  if (call.problem.is_linear()) {
    checker.take_head();
  } else {
    checker.take_logits();
  }
  take_filters(checker, call);
  abi::SampleOutputs& samples = call.samples;
  samples = {.token_ids = checker.per_token(checker.written(tensor::kTokenIds), kIndices),
             .support_sizes = call[tensor::kSupportSizes],
             .support_ids = take_list_output(checker, tensor::kSupportIds, tensor::kSupportIds),
             .top_ids = take_list_output(checker, tensor::kTopIds, tensor::kTopIds),
             .top_logprobs = take_list_output(checker, tensor::kTopLogprobs, tensor::kTopIds)};
  if (checker.args.has(tensor::kSupportIds) && samples.support_ids.width == 0)
    checker.fail(invalid("support_ids has no place for an id; give it 1 or more (max_support)"));
  call.shape.listed_ids = std::min(
      std::max({samples.support_ids.width, samples.top_ids.width, samples.top_logprobs.width}),
      call.problem.vocab);
}

template <const OperationKind& kKind>
op::CheckedCall check(const op::Descriptor& self, const Arguments& args, op::Purpose purpose) {
  auto call = std::make_unique<Call>();
  call->problem.kind = &kKind;
  CallChecker checker(self, args, purpose, *call);
  take_sampler(checker, *call);
  GRPOJIT_RETURN_IF_ERROR(checker.status());
  return call;
}

}  // namespace

constexpr OperationKind kSampleKind{
    "sample",  OperationKind::Rows::kLogits, OperationKind::Task::kSample, families, list_steps,
    room_bytes};
constexpr OperationKind kLinearSampleKind{"linear_sample",
                                          OperationKind::Rows::kHidden,
                                          OperationKind::Task::kSample,
                                          families,
                                          list_steps,
                                          room_bytes};

extern constexpr op::Descriptor kSample{
    .name = kSampleKind.name,
    .signature = op::kSignatureOf<SampleArgs>,
    .required = {tensor::kLogits, tensor::kSeeds, tensor::kTokenIds},
    .check = check<kSampleKind>,
    .prewarm = head::prewarm<kSampleKind>};

extern constexpr op::Descriptor kLinearSample{
    .name = kLinearSampleKind.name,
    .signature = op::kSignatureOf<LinearSampleArgs>,
    .required = {tensor::kHidden, tensor::kWeight, tensor::kSeeds, tensor::kTokenIds},
    .check = check<kLinearSampleKind>,
    .prewarm = head::prewarm<kLinearSampleKind>};

}  // namespace grpojit::sampler
