// Hopper's route. Its work list and its plans need no GPU.

#include <cmath>
#include <set>

#include "lib/base/json.h"
#include "lib/prewarm/manifest.h"
#include "lib/prewarm/model_config.h"
#include "lib/prewarm/prewarm_modules.h"
#include "lib/registry/operations.h"
#include "templates/attention/sm90/work_list.h"
#include "tests/support/venue.h"
#include "tools/case/staged_attention.h"
#include "tools/reference/attention.h"

namespace grpojit::test {
namespace {

using reference::random_attention;
using reference::random_tree;

constexpr reference::AttentionShape kHeadsOf128{
    .heads = 3, .kv_heads = 1, .head_size = 128, .value_size = 128, .dtype = DType::kBFloat16};

// Walks all the tickets of one side as the kernels do, and counts the pairs that the masks leave.
class WalkedTree {
 public:
  static constexpr int kKvHeads = 2;
  static constexpr int kGroup = 2;

  explicit WalkedTree(const std::vector<int64_t>& ends)
      : tokens_(static_cast<int>(ends.size())),
        words_(tree_index_size(tokens_)),
        index_(abi::TreeIndex::at(words_.data(), tokens_)) {
    const IndexTreeArgs args{.subtree_ends = {ends.data(), DType::kInt64, {tokens_}},
                             .tree_index = {words_.data(), DType::kInt32, {std::ssize(words_)}}};
    EXPECT_OK(shared_engine().run(args, {}, {}, *must(open_device({DeviceKind::kCpu}))));
  }

  // Returns the number of split items.
  int expect_each_pair_once(abi::Side side, int window, int slots) {
    const abi::WorkList list{index_.work, tokens_};
    const bool keys = side == abi::kKeySide;
    std::vector<char> counts(place(kKvHeads * kGroup, 0, 0));
    abi::Tickets tickets(list, side, kKvHeads, keys ? 1 : kGroup, {400, slots});
    abi::WorkItem item{};
    bool in_item = false;
    int split = 0;
    const auto visit = [&](const abi::Step& step) {
      EXPECT_EQ(in_item, (step.flags & abi::kFirstStep) == 0);
      in_item = (step.flags & abi::kLastStep) == 0;
      count(step, keys, window, counts);
    };
    for (int ticket = 0; tickets.find(ticket, item); ++ticket) {
      if (keys) {
        abi::for_each_query_tile<true>(list, item, ticket, tickets.piece_tiles(), kGroup, window,
                                       visit);
      } else {
        abi::for_each_key_tile<64>(list, item, window, visit);
      }
      EXPECT_FALSE(in_item);
      if (item.pieces > 1) split = ticket + 1;
    }
    EXPECT_LE(split, slots);
    int wrong = 0;
    for (int head = 0; head < kKvHeads * kGroup; ++head) {
      for (int i = 0; i < tokens_; ++i) {
        for (int j = 0; j < tokens_; ++j) {
          if (counts[place(head, i, j)] != (reasons_to_hide(i, j, window) == 0 ? 1 : 0)) ++wrong;
        }
      }
    }
    EXPECT_EQ(wrong, 0);
    return split;
  }

 private:
  size_t place(int head, int query, int key) const {
    return (static_cast<size_t>(head) * tokens_ + query) * tokens_ + key;
  }
  int reasons_to_hide(int query, int key, int window) const {
    return (key > query ? abi::kFutureKeys : 0) |
           (index_.ends[key] <= query ? abi::kEndedKeys : 0) |
           (index_.depths[query] - index_.depths[key] >= window ? abi::kDistantKeys : 0);
  }

  void count(const abi::Step& step, bool keys, int window, std::vector<char>& counts) const {
    // On the keys' side each warp finds the tree's edges for itself.
    const int masks = step.flags | (keys ? abi::kFutureKeys | abi::kEndedKeys : 0);
    int pairs = 0;
    for (int i = step.query; i < std::min(step.query + (keys ? 64 : 128), tokens_); ++i) {
      for (int j = step.key; j < std::min(step.key + (keys ? 128 : 64), tokens_); ++j, ++pairs) {
        if ((reasons_to_hide(i, j, window) & masks) == 0) ++counts[place(step.head, i, j)];
      }
    }
    EXPECT_GT(pairs, 0);
  }

  int tokens_;
  std::vector<int> words_;
  abi::TreeIndex index_;
};

TEST(HopperWorkList, CoversEachVisiblePairOnce) {
  unsigned seed = 0;
  int split = 0;
  for (const int tokens : {1, 128, 193, 700, 1151}) {
    for (const double leaves : {0.0, 0.004, 0.03, 0.5}) {
      WalkedTree tree(random_tree(tokens, leaves, ++seed));
      for (const int window : {INT32_MAX, static_cast<int>(1 + seed * 37 % 200)}) {
        SCOPED_TRACE(concat(tokens, " tokens, seed ", seed, ", window ", window));
        tree.expect_each_pair_once(abi::kQuerySide, window, 0);
        split += tree.expect_each_pair_once(abi::kKeySide, window, seed % 2 == 0 ? 20 : 99);
      }
    }
  }
  EXPECT_GT(split, 100);
}

TreeAttentionBackwardArgs backward_without_data(int64_t tokens, int64_t size = 128) {
  const Tensor q{nullptr, DType::kBFloat16, {tokens, 32, size}};
  const Tensor k{nullptr, DType::kBFloat16, {tokens, 8, size}};
  return {.attention = {q, k, k, {nullptr, DType::kInt32, {tree_index_size(tokens)}}},
          .output = q,
          .log_sum_exp = {nullptr, DType::kFloat32, {32, tokens}},
          .grad_output = q,
          .grad_q = q,
          .grad_k = k,
          .grad_v = k};
}

absl::StatusOr<op::Plan> plan_for(const char* arch, ArgsRef args, op::Constraints limits = {}) {
  return registry::plan_call(args, {.target = must(parse_target(arch)), .multiprocessors = 132},
                             limits);
}

TEST(HopperPlan, IsTakenOnlyWhereItServesAndSaysWhyNot) {
  TreeAttentionBackwardArgs args = backward_without_data(1000);
  EXPECT_EQ(must(plan_for("sm_90", args)).route, Route::kFused);
  const auto expect_refusal = [&](const char* arch, const char* cause) {
    EXPECT_EQ(must(plan_for(arch, args)).route, Route::kPortable);
    EXPECT_THAT(message_of(plan_for(arch, args, {.route = Route::kFused}).status()),
                HasSubstr(cause));
  };
  expect_refusal("sm_100", "Hopper");
  args.attention.k.strides[0] += 4;
  expect_refusal("sm_90", "aligned to 16 bytes");
  args = backward_without_data(1000, 96);
  expect_refusal("sm_90", "heads of 64");
}

TEST(HopperPlan, NeedsLinearMemoryAndLessIfDeterministicOrShortOfIt) {
  constexpr size_t kSlotBytes = size_t{132} << 20;
  for (const int64_t tokens : {1 << 14, 1 << 22}) {
    TreeAttentionBackwardArgs args = backward_without_data(tokens);
    const size_t fast = must(plan_for("sm_90", args)).bytes[op::kWorkspace];
    EXPECT_LE(fast, tokens * 32 * 131 * sizeof(float) + kSlotBytes);
    const op::Plan lean = must(plan_for("sm_90", args, {.limit = fast - 1}));
    EXPECT_LE(lean.bytes[op::kWorkspace], tokens * 32 * 3 * sizeof(float) + kSlotBytes);
    args.attention.deterministic = true;
    EXPECT_EQ(must(plan_for("sm_90", args)).problem.text, lean.problem.text);
  }
}

TEST(HopperPrewarm, AConfigGivesTheHeadsTheWindowAndTheSoftcap) {
  const auto read = [](const char* fields) {
    const std::string text = concat(R"({"vocab_size": 9, "hidden_size": 896, )", fields, "}");
    const PrewarmProblem model = must(decode_model_config(text, {})).problem;
    return std::tuple(model.head_size, model.value_size, model.windowed, model.capped_attention);
  };
  EXPECT_EQ(read(R"("num_attention_heads": 14, "sliding_window": 9, "use_sliding_window": false)"),
            std::tuple(64, 0, false, false));
  EXPECT_EQ(read(R"("head_dim": 256, "sliding_window": 9, "attn_logit_softcapping": 50.0)"),
            std::tuple(256, 0, true, true));
  EXPECT_EQ(read(R"("qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128)"),
            std::tuple(192, 128, false, false));
}

TEST(HopperPrewarm, ACallsOwnProblemCoversItsKernelsAndNoneOfTheHeads) {
  TreeAttentionBackwardArgs args = backward_without_data(1000);
  args.attention.window = 100;
  const op::Plan plan = must(plan_for("sm_90", args));
  const Manifest manifest = must(
      decode_manifest(R"({"arch": "sm_90", "problems": [{"head_size": 128, "windowed": true}]})"));
  std::set<std::string> sources;
  for (const TargetModule& each : must(modules_of(manifest))) {
    sources.insert(each.source.text);
    EXPECT_THAT(each.source.label, ::testing::Not(HasSubstr("Vocab")));
  }
  const Target target = must(parse_target("sm_90"));
  for (const op::Family family : plan.families) {
    const op::Config config = family->configs(plan.problem, target).front();
    EXPECT_TRUE(sources.contains(specialise(family, plan.problem, target, config).source.text));
  }
}

TEST(HopperPrewarm, TheGoldenManifestIsReadWhole) {
  const Manifest manifest = must(from_public(read_manifest("tests/golden/manifest-v2.json")));
  ASSERT_EQ(manifest.problems.size(), 2);
  EXPECT_EQ(format_json(manifest_entry(manifest.problems[1])),
            R"({"capped_attention":true,"dtype":"fp16","head_size":192,"value_size":128,)"
            R"("windowed":true})");
}

class HopperAttention : public VenueTest {
 protected:
  static absl::StatusOr<Arrays> attend(const Arrays& inputs, const Attention& settings,
                                       const tools::Layout& layout = {.guard = 64}) {
    Stage stage(device(), [&](const std::string& /*name*/) { return layout; });
    return run_attention(shared_engine(), inputs, settings, options(), stage);
  }
};

TEST_P(HopperAttention, MatchesFloat64WithinGuardBands) {
  for (const auto& [head_size, value_size] :
       {std::pair{64, 64}, {128, 128}, {192, 128}, {256, 256}}) {
    for (const int tokens : {0, 131, 700}) {
      SCOPED_TRACE(concat(tokens, " tokens of ", head_size));
      const Arrays inputs = random_attention(random_tree(tokens, 0.004, 3),
                                             {2, 1, head_size, value_size, DType::kBFloat16}, 1);
      expect_close(must(attend(inputs, {})), reference::attention(inputs, {}), DType::kBFloat16);
    }
  }
}

TEST_P(HopperAttention, LongPathsTakeOnePassWithinGuardBands) {
  const Arrays inputs =
      random_attention(std::vector<int64_t>(2200, 2200), {1, 1, 64, 64, DType::kBFloat16}, 1);
  const Arrays results = must(attend(inputs, {}));
  const Arrays in_two_passes = must(attend(inputs, {.deterministic = true}));
  expect_close(results, in_two_passes, DType::kBFloat16);
  EXPECT_NE(results.at("grad_q").bytes, in_two_passes.at("grad_q").bytes);
}

TEST_P(HopperAttention, WhenDeterministicNeitherARunNorStridesChangeABit) {
  const Arrays inputs = random_attention(random_tree(3000, 0.001, 2), kHeadsOf128, 1);
  const Attention settings{.deterministic = true};
  expect_same_bits(must(attend(inputs, settings, {.guard = 8, .row_padding = 24, .extra_rows = 1})),
                   must(attend(inputs, settings)));
}

TEST_P(HopperAttention, ABadTreeGivesNan) {
  std::vector<int64_t> ends = random_tree(300, 0.01, 1);
  ends[200] = 1 << 30;
  reference::AttentionShape shape = kHeadsOf128;
  shape.sinks = true;
  for (const bool deterministic : {false, true}) {
    Stage stage(device());
    const auto refusal = run_attention(shared_engine(), random_attention(ends, shape, 1),
                                       {.deterministic = deterministic}, options(), stage);
    EXPECT_THAT(message_of(refusal.status()), HasSubstr("subtree_ends[200]"));
    for (const auto& [name, array] : must(stage.download())) {
      for (int64_t i = 0; name != "status" && i < array.size(); ++i)
        ASSERT_TRUE(std::isnan(array.get(i))) << name;
    }
  }
}

TEST_P(HopperAttention, OnePlanServesSmallerTreesAndNoTreeOrHeadCountCompiles) {
  Stage large_stage(device());
  const tools::StagedAttention large(random_attention(random_tree(600, 0.1, 1), kHeadsOf128, 1), {},
                                     large_stage);
  const Plan plan = must(shared_engine().plan(large.backward, options(), device()));
  Stage stage(device());
  const Arrays inputs = random_attention(random_tree(333, 0.01, 2), kHeadsOf128, 2);
  const tools::StagedAttention staged(inputs, {}, stage);
  ASSERT_OK(shared_engine().run(staged.index, {}, {}, device()));
  ASSERT_OK(shared_engine().run(staged.forward, {}, {}, device()));
  ASSERT_OK(from_public(plan.run(
      staged.backward, {.workspace = stage.scratch("workspace", plan.workspace_bytes())})));
  expect_close(must(collect_results(stage)), reference::attention(inputs, {}), DType::kBFloat16);

  const int64_t compiles = shared_engine().counters().compiles;
  must(attend(random_attention(random_tree(77, 0.2, 3), {10, 2, 128, 128, DType::kBFloat16}, 1),
              {}));
  EXPECT_EQ(shared_engine().counters().compiles, compiles);
}

GRPOJIT_TEST_ON(HopperAttention, (std::vector<Venue>{{DeviceKind::kCuda, Route::kFused}}));

}  // namespace
}  // namespace grpojit::test
