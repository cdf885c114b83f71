// Bad input is refused before any launch, with a message that names the cause.

#include <cmath>

#include "lib/schema/settings.h"
#include "tests/support/venue.h"

namespace grpojit::test {
namespace {

Tensor shaped(DType dtype, std::initializer_list<int64_t> shape) { return {nullptr, dtype, shape}; }

LinearGrpoLossArgs good_args() {
  return {.head = {shaped(DType::kBFloat16, {4, 7, 16}), shaped(DType::kBFloat16, {53, 16})},
          .tokens = {shaped(DType::kInt64, {4, 7})},
          .rollout = {shaped(DType::kFloat32, {4})}};
}

std::string refusal(ArgsRef args, ops::Purpose purpose = ops::Purpose::kPlan) {
  head::Call call;
  const absl::Status status = ops::describe_call(args, purpose, call);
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
  EXPECT_THAT(refusal(good_args(), ops::Purpose::kRun),
              HasSubstr("hidden has a null data pointer"));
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

TEST(Options, NamesTakeAnyCaseAndDashes) {
  Case source;
  ASSERT_OK(source.set("Loss-Type", " DR-GRPO"));
  ASSERT_OK(source.set("KL_ESTIMATOR", "K3-Clamped+"));
  ASSERT_OK(source.set("use-bias-correction-kl", "True"));
  ASSERT_OK(source.set("delta", "1.5e0"));
  EXPECT_EQ(source.objective.loss_type, LossType::kDrGrpo);
  EXPECT_EQ(source.objective.kl_estimator, KlEstimator::kK3ClampedPlus);
  EXPECT_TRUE(source.objective.use_bias_correction_kl);
  EXPECT_EQ(source.objective.delta, 1.5);
  ASSERT_OK(source.set("delta", "None"));
  EXPECT_EQ(source.objective.delta, std::nullopt);
}

TEST(Options, AMistakeSuggestsTheNearestAndChangesNothing) {
  Case source;
  EXPECT_THAT(message_of(source.set("tempreature", "1")), HasSubstr("did you mean 'temperature'?"));
  EXPECT_THAT(message_of(source.set("loss_type", "cisp")), HasSubstr("did you mean 'cispo'?"));
  EXPECT_THAT(message_of(source.set("loss_type", "GSPO")), HasSubstr("importance_sampling_level"));
  EXPECT_THAT(message_of(source.set("temperature", "0,7")),
              HasSubstr("temperature is '0,7'; wanted a number"));
  EXPECT_FALSE(source.set("temperature", "-1").ok());
  EXPECT_EQ(source.transform.temperature, 1);
}

TEST(Options, NoneTakesNan) {
  for (const std::string_view name : option_names()) {
    EXPECT_THAT(message_of(Case().set(name, "nan")), HasSubstr(std::string(name)));
  }
}

TEST(Names, SizesAndArchitecturesAreReadAsPeopleWriteThem) {
  for (const char* text : {"268435456", "256MiB", "256 m", "0.25GB"})
    EXPECT_EQ(must(parse_bytes("size", text)), 256 << 20) << text;
  for (const char* text : {"", "-1", "1e30", "nan", "MiB"})
    EXPECT_FALSE(parse_bytes("size", text).ok()) << text;
  for (const char* text : {"sm_90", "SM90", "9.0", "sm_90a", "90"})
    EXPECT_EQ(must(parse_target(text)).name, "sm_90") << text;
  for (const char* text : {"sm_75", "hopper", ""}) EXPECT_FALSE(parse_target(text).ok()) << text;
}

TEST(Elements, Every16BitValueSurvivesARoundTripAndTiesGoToEven) {
  for (const DType dtype : {DType::kBFloat16, DType::kFloat16}) {
    for (uint16_t bits = 0; std::isfinite(read_element(&bits, dtype)); ++bits) {
      const uint16_t next = bits + 1;
      uint16_t back = 0;
      write_element(&back, dtype, -read_element(&bits, dtype));
      ASSERT_EQ(back, bits | 0x8000);
      write_element(&back, dtype, (read_element(&bits, dtype) + read_element(&next, dtype)) / 2);
      ASSERT_EQ(back, bits % 2 == 0 ? bits : next);
    }
  }
  const uint16_t one = 0x3c00;
  EXPECT_EQ(read_element(&one, DType::kFloat16), 1);
}

}  // namespace
}  // namespace grpojit::test
