// Bad input is refused before any launch, with a message that names the cause.

#include <cmath>

#include "tests/support/venue.h"

namespace grpojit::test {
namespace {

Tensor shaped(DType dtype, std::initializer_list<int64_t> shape) { return {nullptr, dtype, shape}; }

LinearGrpoLossArgs good_args() {
  return {.head = {shaped(DType::kBFloat16, {4, 7, 16}), shaped(DType::kBFloat16, {53, 16})},
          .tokens = {shaped(DType::kInt64, {4, 7})},
          .rollout = {shaped(DType::kFloat32, {4})}};
}

std::string refusal(ArgsRef args, op::Purpose purpose = op::Purpose::kPlan) {
  const absl::Status status = registry::check_call(registry::flatten(args), purpose).status();
  EXPECT_TRUE(absl::IsInvalidArgument(status)) << status;
  return message_of(status);
}

void expect_refusal(const std::string& message, void (*spoil)(LinearGrpoLossArgs&)) {
  LinearGrpoLossArgs args = good_args();
  spoil(args);
  EXPECT_THAT(refusal(args), HasSubstr(message));
}

#define EXPECT_REFUSAL(change, message) \
  expect_refusal(message, [](LinearGrpoLossArgs& a) { change; })

TEST(Arguments, AWrongTensorIsNamedWithWhatWasWanted) {
  EXPECT_REFUSAL(a.tokens.token_ids = {}, "token_ids is missing");
  EXPECT_REFUSAL(a.tokens.token_ids.dtype = DType::kFloat32,
                 "token_ids has dtype fp32; wanted int32 or int64");
  EXPECT_REFUSAL(a.tokens.mask = shaped(DType::kBool, {4, 8}),
                 "mask has shape [4, 8]; wanted [4, 7]");
  EXPECT_REFUSAL(a.rollout.advantages.shape[0] = 7,
                 "advantages has shape [7]; wanted [4], [4, 1] or [4, 7]");
  EXPECT_REFUSAL(a.head.weight = shaped(DType::kBFloat16, {16, 53}),
                 "weight has shape [16, 53]; wanted [V, 16]");
  EXPECT_REFUSAL(a.head.weight = shaped(DType::kBFloat16, {53}),
                 "weight has shape [53]; wanted [V, 16]");
  EXPECT_REFUSAL(a.head.weight.dtype = DType::kFloat16, "weight has dtype fp16; wanted bf16");
  EXPECT_REFUSAL(a.head.hidden.dtype = DType::kFloat64,
                 "hidden has dtype fp64; wanted fp32 or bf16 or fp16");
  EXPECT_REFUSAL(a.head.hidden = shaped(DType::kBFloat16, {1, 4, 7, 16}),
                 "hidden has more than 3 axes");
  EXPECT_REFUSAL(a.head.hidden.shape[1] = -7, "hidden has shape [4, -7, 16]");
  EXPECT_REFUSAL(a.head.hidden.strides[2] = 2, "hidden has stride 2 on its last axis; wanted 1");
  EXPECT_REFUSAL(a.outputs.loss = shaped(DType::kFloat32, {2}), "loss has shape [2]");
  EXPECT_REFUSAL(a.gradients.grad_bias = shaped(DType::kFloat32, {53}), "there is no bias");
  EXPECT_REFUSAL(a.tokens.cu_seqlens = shaped(DType::kInt32, {5}),
                 "wanted [N, H], as cu_seqlens is given");
  EXPECT_REFUSAL((a.head.hidden = shaped(DType::kBFloat16, {28, 16}),
                  a.tokens.token_ids = shaped(DType::kInt64, {28})),
                 "cu_seqlens is needed");
  EXPECT_REFUSAL(
      (a.gradients = {.grad_weight = shaped(DType::kBFloat16, {53, 16}), .accumulate = true}),
      "grad_weight has dtype bf16; wanted fp32");
  EXPECT_THAT(refusal(good_args(), op::Purpose::kRun), HasSubstr("hidden has a null data pointer"));
}

TEST(Arguments, MemoryThatWouldBeCorruptedIsRefused) {
  EXPECT_REFUSAL((a.outputs.logprobs = Tensor(nullptr, DType::kFloat32, {4, 7}, {0, 1})),
                 "its elements overlap");
  std::vector<float> memory(4 * 7 * 53 + 1);
  GrpoLossArgs args{Tensor(memory.data(), DType::kFloat32, {4, 7, 53}), good_args().tokens,
                    good_args().rollout};
  args.grad_logits = Tensor(memory.data() + 1, DType::kFloat32, {4, 7, 53});
  EXPECT_THAT(refusal(args), HasSubstr("grad_logits overlaps logits"));
  args.logits.data = reinterpret_cast<char*>(memory.data()) + 2;
  EXPECT_THAT(refusal(args), HasSubstr("logits is not aligned"));
}

TEST(Arguments, AWrongSettingIsNamed) {
  EXPECT_REFUSAL(a.transform.temperature = 0, "temperature is 0; wanted a number above 0");
  EXPECT_REFUSAL(a.transform.logit_softcap = -1, "logit_softcap is -1");
  EXPECT_REFUSAL(a.objective.epsilon_high = NAN, "epsilon_high is nan");
  EXPECT_REFUSAL(a.objective.top_entropy_quantile = 1.5, "top_entropy_quantile is 1.5");
  EXPECT_REFUSAL(a.objective.beta = 0.1, "beta is 0.1, so ref_logprobs is needed");
  EXPECT_REFUSAL(a.objective.loss_type = LossType::kDrGrpo, "dr_grpo needs max_completion_length");
  EXPECT_REFUSAL(a.objective.surrogate = UserSurrogate{"return ref_logprob;"},
                 "needs ref_logprobs");
}

}  // namespace
}  // namespace grpojit::test
