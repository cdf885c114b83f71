// Sizes beyond 32-bit indices. Almost all of each tensor is zeros, so the answers have closed
// forms.

#include <unistd.h>

#include <cmath>

#include "tests/support/venue.h"

namespace grpojit::test {
namespace {

class Large : public VenueTest {
 protected:
  void SetUp() override {
    VenueTest::SetUp();
    if (IsSkipped()) return;
    const size_t memory = on_gpu() ? device().info().default_workspace_limit * 10
                                   : sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE);
    if (memory < size_t{15} << 30) GTEST_SKIP() << "it needs 16 GB of memory";
  }

  static jit::Memory zeros(int64_t elements) {
    jit::Memory memory = must(jit::Memory::allocate(device(), elements * 2));
    EXPECT_OK(memory.fill(0));
    return memory;
  }

  static void copy(void* to, const void* from) {
    ASSERT_OK(device().enter(nullptr, [&] {
      GRPOJIT_RETURN_IF_ERROR(device().copy(to, from, 2, nullptr));
      return device().synchronize(nullptr);
    }));
  }

  static void poke(const jit::Memory& memory, int64_t index, double value) {
    uint16_t bits = 0;
    write_element(&bits, DType::kBFloat16, value);
    copy(memory.data() + index * 2, &bits);
  }

  static double peek(const jit::Memory& memory, int64_t index) {
    uint16_t bits = 0;
    copy(&bits, memory.data() + index * 2);
    return read_element(&bits, DType::kBFloat16);
  }

  // Every token is the last of the vocabulary, with an advantage of 1 and a weight of 1. Only the
  // last token's logit for it is not 0, but kPeak.
  struct Batch {
    Batch(int64_t tokens, int64_t vocab)
        : stage(device()), count(tokens), others(static_cast<double>(vocab - 1)) {
      Array ids(DType::kInt64, {1, tokens});
      for (int64_t i = 0; i < tokens; ++i) ids.set(i, others);
      Array one(DType::kFloat32, {1});
      one.set(0, 1);
      token_args.token_ids = stage.input("token_ids", ids);
      rollout.advantages = stage.input("advantages", one);
      outputs.logprobs = stage.output("logprobs", DType::kFloat32, {1, tokens});
    }

    double last_probability() const { return std::exp(kPeak) / (std::exp(kPeak) + others); }

    void check_logprobs() const {
      const Array logprobs = must(stage.download()).at("logprobs");
      EXPECT_NEAR(logprobs.get(0), -std::log(others + 1), 2e-4);
      EXPECT_NEAR(logprobs.get(count - 1), std::log(last_probability()), 2e-4);
    }

    static constexpr double kPeak = 12;
    Stage stage;
    int64_t count;
    double others;
    Tokens token_args;
    Rollout rollout;
    Objective objective{.aggregation = Aggregation::kSequenceSum};
    LossOutputs outputs;
  };

  static void check_head(int64_t tokens, int64_t vocab, int64_t width) {
    const jit::Memory hidden = zeros(tokens * width);
    const jit::Memory weight = zeros(vocab * width);
    const jit::Memory grad_hidden = zeros(tokens * width);
    const jit::Memory grad_weight = zeros(vocab * width);
    poke(hidden, tokens * width - 1, 3);
    poke(weight, vocab * width - 1, 4);
    const Batch batch(tokens, vocab);
    const auto rows = [&](const jit::Memory& memory) {
      return Tensor(memory.data(), DType::kBFloat16, {1, tokens, width});
    };
    const auto head = [&](const jit::Memory& memory) {
      return Tensor(memory.data(), DType::kBFloat16, {vocab, width});
    };
    const LinearGrpoLossArgs args{{rows(hidden), head(weight)},
                                  batch.token_args,
                                  batch.rollout,
                                  {},
                                  batch.objective,
                                  batch.outputs,
                                  {rows(grad_hidden), head(grad_weight)}};
    ASSERT_OK(shared_engine().run(args, options(on_gpu() ? size_t{12} << 30 : size_t{1} << 30), {},
                                  device()));
    batch.check_logprobs();
    const double slope = batch.last_probability() - 1;
    EXPECT_NEAR(peek(grad_hidden, tokens * width - 1) / (4 * slope), 1, 1e-2);
    EXPECT_NEAR(peek(grad_weight, vocab * width - 1) / (3 * slope), 1, 1e-2);
  }

  static void check_logits(int64_t tokens, int64_t vocab) {
    const jit::Memory memory = zeros(tokens * vocab);
    poke(memory, tokens * vocab - 1, Batch::kPeak);
    const Batch batch(tokens, vocab);
    const Tensor logits(memory.data(), DType::kBFloat16, {1, tokens, vocab});
    ASSERT_OK(shared_engine().run(
        GrpoLossArgs{
            logits, batch.token_args, batch.rollout, {}, batch.objective, batch.outputs, logits},
        {}, {}, device()));
    batch.check_logprobs();
    EXPECT_NEAR(peek(memory, tokens * vocab - 1) / (batch.last_probability() - 1), 1, 1e-2);
    EXPECT_NEAR(peek(memory, tokens * vocab - 2) * batch.others / (1 - batch.last_probability()), 1,
                1e-2);
  }
};

TEST_P(Large, MoreThanTwoBillionLogitsAreRightToTheLastRow) {
  if (!is_linear()) return check_logits(16400, 131072);
  if (!on_gpu()) GTEST_SKIP() << "the CPU takes them in chunks far below that size";
  check_head(16400, 131072, 64);
}

TEST_P(Large, AWeightOfMoreThanTwoBillionIsRightToTheLastRow) {
  if (!is_linear()) GTEST_SKIP() << "there is no weight";
  check_head(2, 262200, 8192);
}

TEST_P(Large, AVocabularyOfMillionsIsRight) {
  is_linear() ? check_head(2, 5'000'001, 8) : check_logits(2, 5'000'001);
}

GRPOJIT_TEST_ON(Large, all_venues());

}  // namespace
}  // namespace grpojit::test
