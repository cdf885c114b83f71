#include <cmath>
#include <numeric>

#include "templates/attention/args.h"
#include "tests/support/venue.h"
#include "tools/case/staged_attention.h"
#include "tools/reference/attention.h"

namespace grpojit::test {
namespace {

using reference::AttentionShape;
using reference::random_attention;
using reference::random_tree;
using tools::StagedAttention;
using SubtreeEnds = std::vector<int64_t>;

SubtreeEnds siblings_tree(int64_t prefix, int64_t count) {
  SubtreeEnds ends(prefix + count, prefix + count);
  std::iota(ends.begin() + prefix, ends.end(), prefix + 1);
  return ends;
}

// Each token of the spine has a leaf, which comes before the rest of the spine.
SubtreeEnds comb_tree(int64_t teeth) {
  SubtreeEnds ends(2 * teeth, 2 * teeth);
  for (int64_t leaf = 1; leaf < 2 * teeth; leaf += 2) ends[leaf] = leaf + 1;
  return ends;
}

class TreeAttention : public VenueTest {
 protected:
  static absl::StatusOr<Arrays> attend(const Arrays& inputs, const Attention& settings = {},
                                       const tools::Layout& layout = {.guard = 64}) {
    Stage stage(device(), [&](const std::string& /*name*/) { return layout; });
    return run_attention(shared_engine(), inputs, settings, options(), stage);
  }
  static void check(const SubtreeEnds& ends, const AttentionShape& shape,
                    const Attention& settings = {}) {
    const Arrays inputs = random_attention(ends, shape, 1);
    expect_close(must(attend(inputs, settings)), reference::attention(inputs, settings),
                 shape.dtype);
  }
  static absl::Status run(ArgsRef args) { return shared_engine().run(args, {}, {}, device()); }
};

TEST_P(TreeAttention, MatchesFloat64InEachDtypeWithEachSetting) {
  const SubtreeEnds ends = random_tree(90, 0.1, 1);
  for (const DType dtype : {DType::kFloat32, DType::kBFloat16, DType::kFloat16}) {
    SCOPED_TRACE(name_of(dtype));
    check(ends, {.dtype = dtype});
    check(ends, {.heads = 6, .head_size = 21, .value_size = 3, .dtype = dtype, .sinks = true},
          {.scale = 0.4, .window = 7, .softcap = 2});
  }
}

TEST_P(TreeAttention, TakesAnyTree) {
  const SubtreeEnds trees[] = {{},
                               {1},
                               siblings_tree(0, 9),
                               siblings_tree(30, 1000),
                               siblings_tree(60, 0),
                               comb_tree(300),
                               random_tree(1100, 0.3, 2),
                               random_tree(1100, 0.02, 3)};
  const AttentionShape small{.heads = 1, .kv_heads = 1, .head_size = 2, .value_size = 2};
  for (const SubtreeEnds& ends : trees) {
    SCOPED_TRACE(ends.size());
    check(ends, small);
    check(ends, small, {.window = 3});
  }
  check({}, {.sinks = true});
}

TEST_P(TreeAttention, TakesTheLargestHeadsAndScoresFarFromZero) {
  check(random_tree(9, 0.2, 4), {.head_size = abi::kMaxHeadSize, .value_size = 300});
  check(random_tree(40, 0.1, 5), {.sinks = true}, {.scale = 9, .window = int64_t{1} << 40});
}

TEST_P(TreeAttention, AWindowOfOneGivesEachTokenItsOwnValue) {
  const Arrays inputs = random_attention(random_tree(20, 0.2, 6), {.kv_heads = 4}, 1);
  EXPECT_EQ(must(attend(inputs, {.window = 1})).at("output"), inputs.at("v"));
}

TEST_P(TreeAttention, NeitherStridesNorASinkOfMinusInfinityChangeABit) {
  Arrays inputs = random_attention(random_tree(50, 0.1, 7), {.dtype = DType::kBFloat16}, 1);
  const Arrays plain = must(attend(inputs));
  expect_same_bits(must(attend(inputs, {}, {.guard = 3, .row_padding = 5, .extra_rows = 1})),
                   plain);
  Array& sinks = inputs["sinks"] = {DType::kFloat32, {4}};
  for (int head = 0; head < 4; ++head) sinks.set(head, -INFINITY);
  Arrays with_sinks = must(attend(inputs));
  EXPECT_EQ(with_sinks.extract("grad_sinks").mapped(), Array(DType::kFloat32, {4}));
  expect_same_bits(with_sinks, plain);
}

TEST_P(TreeAttention, ABadTreeIsNamedAndGivesNan) {
  const auto with_end = [](int64_t token, int64_t end) {
    SubtreeEnds ends = comb_tree(400);
    ends[token] = end;
    return ends;
  };
  const std::pair<SubtreeEnds, const char*> faults[] = {
      {{0}, "subtree_ends[0] is not above 0"},
      {{3, 4, 3}, "subtree_ends[1] is not above 1 and at most"},
      {with_end(700, -5), "subtree_ends[700] is not above 700"},
      {{2, 3, 3}, "subtree_ends[1] lies past the end of its parent's subtree"},
      {with_end(510, 600), "subtree_ends[512] lies past"}};
  for (const auto& [ends, message] : faults) {
    Stage stage(device());
    const Arrays inputs =
        random_attention(ends, {.head_size = 1, .value_size = 1, .sinks = true}, 1);
    const auto refusal = run_attention(shared_engine(), inputs, {}, options(), stage);
    EXPECT_THAT(message_of(refusal.status()), HasSubstr(message));
    for (const auto& [name, array] : must(stage.download())) {
      for (int64_t i = 0; name != "status" && i < array.size(); ++i)
        ASSERT_TRUE(std::isnan(array.get(i))) << name;
    }
  }
}

TEST_P(TreeAttention, TheIndexOfAnotherTreeOrOfNoneGivesNan) {
  for (const bool indexes : {false, true}) {
    Stage stage(device());
    StagedAttention staged(random_attention(siblings_tree(0, 8), {}, 1), {}, stage);
    staged.index.subtree_ends.shape[0] = 7;
    if (indexes) {
      ASSERT_OK(run(staged.index));
    }
    stage.input("output", random_attention(siblings_tree(0, 8), {}, 1).at("q"));
    ASSERT_OK(run(staged.forward));
    EXPECT_TRUE(std::isnan(must(stage.fetch("output")).get(0)));
  }
}

TEST_P(TreeAttention, OnePlanServesSmallerTreesAndOneCompileEveryShape) {
  Stage stage(device());
  const StagedAttention large(random_attention(comb_tree(50), {}, 1), {}, stage);
  const Plan plan = must(shared_engine().plan(large.backward, options(), device()));
  ASSERT_OK(run(large.index));
  const int64_t compiles = shared_engine().counters().compiles;
  check(comb_tree(3), {.heads = 5, .kv_heads = 5, .head_size = 40, .dtype = DType::kFloat16});
  EXPECT_EQ(shared_engine().counters().compiles, compiles);

  for (const int64_t teeth : {20, 51}) {
    Stage own(device());
    const Arrays inputs = random_attention(comb_tree(teeth), {}, 2);
    const StagedAttention staged(inputs, {}, own);
    ASSERT_OK(run(staged.index));
    ASSERT_OK(run(staged.forward));
    const absl::Status status = from_public(
        plan.run(staged.backward, {.workspace = own.scratch("workspace", plan.workspace_bytes())}));
    if (teeth > 50) {
      EXPECT_THAT(message_of(status), HasSubstr("up to 100 tokens"));
    } else {
      expect_close(must(collect_results(own)), reference::attention(inputs, {}), DType::kFloat32);
    }
  }
}

TEST_P(TreeAttention, ABadArgumentIsNamed) {
  Stage stage(device());
  const StagedAttention staged(random_attention(comb_tree(4), {}, 1), {}, stage);
  using Args = TreeAttentionBackwardArgs;
  const std::pair<void (*)(Args&), const char*> mistakes[] = {
      {[](Args& args) { args.attention.q.rank = 2; }, "q has shape [8, 4]"},
      {[](Args& args) { args.attention.q.shape[2] = 1025; }, "D from 1 to 1024"},
      {[](Args& args) { args.attention.k.shape[1] = 3; }, "does not divide q's 4"},
      {[](Args& args) { args.attention.k.shape[1] = 0; }, "k has shape"},
      {[](Args& args) { args.attention.k.shape[2] = 8; }, "wanted [8, 2, 16]"},
      {[](Args& args) { args.attention.v.shape[0] = 7; }, "v has shape [7, 2, 16]"},
      {[](Args& args) { args.attention.v.dtype = DType::kFloat16; }, "v has dtype fp16"},
      {[](Args& args) { args.attention.v.strides[2] = 2; }, "v has stride 2"},
      {[](Args& args) { args.attention.tree_index = {}; }, "tree_index is missing"},
      {[](Args& args) { --args.attention.tree_index.shape[0]; }, "tree_index has shape"},
      {[](Args& args) { args.attention.scale = NAN; }, "attention_scale is nan"},
      {[](Args& args) { args.attention.window = 0; }, "attention_window is 0"},
      {[](Args& args) { args.attention.softcap = -1; }, "attention_softcap is -1"},
      {[](Args& args) { args.log_sum_exp.shape[1] = 4; }, "log_sum_exp has shape"},
      {[](Args& args) { args.grad_v = {}; }, "grad_v is missing"},
      {[](Args& args) { args.grad_q.data = const_cast<void*>(args.output.data); },
       "grad_q overlaps output"},
      {[](Args& args) { args.grad_sinks = {args.grad_q.data, DType::kFloat32, {4}}; },
       "sinks is missing"}};
  for (const auto& [spoil, message] : mistakes) {
    Args args = staged.backward;
    spoil(args);
    EXPECT_THAT(message_of(run(args)), HasSubstr(message));
  }
  EXPECT_THAT(
      message_of(shared_engine().run(staged.backward, {.workspace_limit = 8}, {}, device())),
      HasSubstr("needs at least"));
  EXPECT_THAT(
      message_of(shared_engine().run(staged.forward, {.route = Route::kLean}, {}, device())),
      HasSubstr("has no lean route"));
}

GRPOJIT_TEST_ON(TreeAttention, (std::vector<Venue>{{DeviceKind::kCpu, Route::kPortable},
                                                   {DeviceKind::kCuda, Route::kPortable}}));

}  // namespace
}  // namespace grpojit::test
