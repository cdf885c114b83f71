// The tables of tensors, settings and operations, and the names that users type.

#include <cmath>
#include <set>

#include "grpojit/grpojit_c.h"
#include "lib/base/json.h"
#include "tests/support/venue.h"

namespace grpojit::test {
namespace {

TEST(Schema, EachTensorBelongsToAnOperationAndEachOperationHasItsOwnValue) {
  for (const TensorInfo& info : kTensors) {
    EXPECT_TRUE(std::ranges::any_of(registry::kOperations, [&](const op::Descriptor* operation) {
      return operation->signature.tensors.all.contains(info.id);
    })) << info.name;
  }
  for (const op::Descriptor* operation : registry::kOperations)
    EXPECT_EQ(registry::find_operation(operation->signature.id), operation) << operation->name;
  for (size_t id = 0; id < std::size(registry::kOperations); ++id)
    EXPECT_NE(registry::find_operation(static_cast<Operation>(id)), nullptr) << id;
}

TEST(Schema, TheJsonPlacesEveryByteOfTheArguments) {
  const llvm::json::Value schema = must(parse_json(grpojit_schema()));
  const llvm::json::Object& args =
      *schema.getAsObject()->getObject("structs")->getObject("grpojit_args");
  std::set<int64_t> offsets{*args.getInteger("size")};
  for (const auto& field : *args.getObject("fields")) offsets.insert(*field.second.getAsInteger());
  EXPECT_EQ(*offsets.rbegin(), sizeof(grpojit_args));
  // A field that the schema lacked would widen the gap after the one before it.
  int tensors = 0;
  for (auto offset = offsets.begin(); std::next(offset) != offsets.end(); ++offset) {
    const size_t gap = *std::next(offset) - *offset;
    tensors += gap == sizeof(grpojit_tensor) ? 1 : 0;
    EXPECT_TRUE(gap <= sizeof(int64_t) || gap == sizeof(grpojit_tensor)) << *offset;
  }
  EXPECT_EQ(tensors, tensor::kCount);
}

TEST(Options, ANumberSetsWhatItsTextDoes) {
  SettingSet settings;
  ASSERT_OK(settings.set("Loss-Scale", 4.0));
  ASSERT_OK(settings.set("use_bias_correction_kl", 1.0));
  ASSERT_OK(settings.set("group_size", 8.0));
  ASSERT_OK(settings.set("advantage_estimator", "RLOO"));
  EXPECT_EQ(settings.objective.loss_scale.value, 4);
  EXPECT_TRUE(settings.objective.use_bias_correction_kl);
  EXPECT_EQ(settings.advantages.estimator, AdvantageEstimator::kLeaveOneOut);
  EXPECT_THAT(message_of(settings.set("group_size", 2.5)), HasSubstr("wanted a whole number"));
  EXPECT_THAT(message_of(settings.set("loss_type", 1.0)), HasSubstr("unknown loss_type"));
  EXPECT_EQ(settings.advantages.group_size, 8);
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
  EXPECT_THAT(message_of(source.set("aggregation", "token_men")),
              HasSubstr("did you mean 'token_mean'?"));
  for (const auto& [option, typed] :
       {std::pair("loss_type", "sft"), {"loss_type", "tr_grpo"}, {"kl_estimator", "kl"}}) {
    EXPECT_THAT(
        message_of(source.set(option, typed)),
        ::testing::AllOf(HasSubstr("the choices are"), ::testing::Not(HasSubstr("did you mean"))));
  }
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
