// The prefix tree against a naive trie, and the micro-batches against every possible cut.

#include "grpojit/prefix_tree.h"

#include <gmock/gmock.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <map>
#include <numeric>
#include <random>
#include <set>

namespace grpojit::test {
namespace {

using Integers = std::vector<int64_t>;
// Each token's id and position.
using TokenPath = std::vector<std::pair<int64_t, int64_t>>;

ConstTensor list_of(const Integers& values) {
  return {values.data(), DType::kInt64, {std::ssize(values)}};
}

struct PackedIds {
  Integers ids, mask, positions, offsets{0};

  void add(const Integers& sequence) {
    ids.insert(ids.end(), sequence.begin(), sequence.end());
    offsets.push_back(std::ssize(ids));
  }

  TokenBatch batch() const {
    return {.input_ids = list_of(ids),
            .attention_mask = mask.empty() ? ConstTensor() : list_of(mask),
            .position_ids = positions.empty() ? ConstTensor() : list_of(positions),
            .cu_seqlens = list_of(offsets)};
  }

  // What each slot sees, which is nothing for padding, and each whole sequence.
  std::pair<std::vector<TokenPath>, std::vector<TokenPath>> paths() const {
    std::vector<TokenPath> of_slots(ids.size()), of_sequences(offsets.size() - 1);
    for (size_t sequence = 0; sequence < of_sequences.size(); ++sequence) {
      for (int64_t slot = offsets[sequence]; slot < offsets[sequence + 1]; ++slot) {
        if (!mask.empty() && mask[slot] == 0) continue;
        of_sequences[sequence].emplace_back(
            ids[slot], positions.empty() ? slot - offsets[sequence] : positions[slot]);
        of_slots[slot] = of_sequences[sequence];
      }
    }
    return {of_slots, of_sequences};
  }
};

// So few ids give many equal sequences, prefixes of others, and single tokens.
PackedIds random_ids(std::mt19937_64& random, bool equal_lengths = false) {
  PackedIds packed;
  const bool masked = random() % 2 == 0;
  const bool placed = random() % 2 == 0;
  const uint64_t longest = random() % 8;
  for (uint64_t sequences = random() % 10; sequences > 0; --sequences) {
    Integers ids(equal_lengths ? longest : random() % (longest + 1));
    for (int64_t& id : ids) {
      const bool live = !masked || random() % 4 != 0;
      // The large ids and positions differ only in their high bits.
      id = static_cast<int64_t>(live ? (random() % 5 / 3) << 40 : random());
      if (masked) packed.mask.push_back(live ? 1 : 0);
      if (placed) packed.positions.push_back(live ? (random() % 8 / 7) << 40 : random());
    }
    packed.add(ids);
  }
  return packed;
}

int64_t distinct_prefixes(std::span<const TokenPath> sequences) {
  std::set<TokenPath> prefixes;
  for (TokenPath path : sequences) {
    for (; !path.empty(); path.pop_back()) prefixes.insert(path);
  }
  return std::ssize(prefixes);
}

void expect_naive_trie(const Result<PrefixTree>& tree, const PackedIds& packed) {
  ASSERT_TRUE(tree.ok()) << tree.status().message();
  const auto [of_slots, of_sequences] = packed.paths();
  const int size = distinct_prefixes(of_sequences);
  ASSERT_EQ(tree->tokens.size(), size);
  ASSERT_EQ(tree->rows.size(), of_slots.size());
  for (size_t slot = 0; slot < of_slots.size(); ++slot) {
    const int64_t row = tree->rows[slot];
    ASSERT_TRUE(row >= -1 && row < size && (row == -1) == of_slots[slot].empty());
    TokenPath seen;
    for (int key = 0; key <= row; ++key) {
      if (row < tree->subtree_ends[key]) seen.emplace_back(tree->tokens[key], tree->positions[key]);
    }
    ASSERT_EQ(seen, of_slots[slot]);
  }
  const std::vector<int32_t>& ends = tree->subtree_ends;
  for (int row = 0; row < size; ++row) {
    ASSERT_TRUE(ends[row] > row && ends[row] <= size);
    const int next = ends[row];
    if (next < size && std::count(ends.begin(), ends.begin() + row, next) == 0) {
      EXPECT_GE(next - row, ends[next] - next) << "a larger sibling comes later";
    }
  }
}

TEST(PrefixTree, IsTheNaiveTrieOfPackedAndPaddedBatches) {
  std::mt19937_64 random(1);
  for (int trial = 0; trial < 1000; ++trial) {
    SCOPED_TRACE(trial);
    const bool padded = trial % 2 == 0;
    const PackedIds packed = random_ids(random, padded);
    TokenBatch batch = packed.batch();
    if (padded) {
      const int64_t rows = std::ssize(packed.offsets) - 1;
      for (ConstTensor* each : {&batch.input_ids, &batch.attention_mask, &batch.position_ids}) {
        if (each->present())
          *each = {each->data, each->dtype, {rows, rows > 0 ? packed.offsets[1] : 3}};
      }
      batch.cu_seqlens = {};
    }
    ASSERT_NO_FATAL_FAILURE(expect_naive_trie(prefix_tree(batch), packed));
  }
}

TEST(PrefixTree, KeepsTheOrderOfABatchWithNothingToShare) {
  const int16_t columns_first[] = {9, 1, 5, 2, 2, 2};
  const auto tree = prefix_tree({.input_ids = {columns_first, DType::kInt16, {3, 2}, {1, 3}}});
  EXPECT_EQ(tree->tokens, (Integers{9, 2, 1, 2, 5, 2}));
  EXPECT_EQ(tree->rows, (Integers{0, 1, 2, 3, 4, 5}));
}

// Recursion on depth would overflow the stack here, and quadratic work would time out.
TEST(PrefixTree, TakesVeryDeepAndVeryWideBatches) {
  constexpr int64_t kTokens = 1 << 19;
  Integers ids(kTokens);
  std::iota(ids.rbegin(), ids.rend(), 0);
  const auto expect = [&](const TokenBatch& batch, int64_t size, int64_t limit, int32_t count) {
    EXPECT_EQ(prefix_tree(batch)->tokens.size(), size);
    EXPECT_EQ(micro_batches(batch, {.max_tokens = limit, .at_least = 1000})->count, count);
  };
  expect({.input_ids = {ids.data(), DType::kInt64, {1, kTokens}}}, kTokens, kTokens, 1000);
  expect({.input_ids = {ids.data(), DType::kInt64, {kTokens, 1}}}, kTokens, 64, kTokens / 64);
  expect({.input_ids = {ids.data(), DType::kInt64, {kTokens / 2, 2}, {0, 1}}}, 2, 2, 1000);
  PackedIds comb;
  for (int length = 1; length <= 1024; ++length) comb.add({ids.begin(), ids.begin() + length});
  expect(comb.batch(), 1024, 1024, 1000);
}

TEST(PrefixTree, NamesWhatIsWrongWithABatch) {
  const Integers four{1, 1, 2, 1};
  const auto shaped = [&](std::initializer_list<int64_t> shape, DType dtype = DType::kInt64) {
    return ConstTensor(four.data(), dtype, shape);
  };
  const auto expect = [](const TokenBatch& batch, const char* cause) {
    const Status status = prefix_tree(batch).status();
    EXPECT_EQ(status.code(), StatusCode::kInvalidArgument);
    EXPECT_THAT(status.message(), testing::HasSubstr(cause));
  };
  const ConstTensor ids = shaped({2, 2});
  expect({}, "input_ids is missing");
  expect({shaped({4})}, "input_ids has shape [4]; wanted [B, T]");
  expect({shaped({1, 1, 2, 2})}, "input_ids has more than 3 axes");
  expect({shaped({-2, -2})}, "input_ids has shape [-2, -2]");
  expect({shaped({1 << 16, 1 << 15})}, "from 0 to 2147483647 tokens");
  expect({shaped({int64_t{1} << 32, int64_t{1} << 32})}, "from 0 to 2147483647 tokens");
  expect({shaped({2, 2}, DType::kBool)}, "input_ids has dtype bool");
  expect({{nullptr, DType::kInt64, {2, 2}}}, "input_ids has a null data pointer");
  expect({ids, shaped({1, 2})}, "attention_mask has shape [1, 2]");
  expect({ids, shaped({2, 2}, DType{77})}, "attention_mask has dtype unknown");
  expect({ids, ids}, "attention_mask is 2 at token 0 of sequence 1");
  expect({ids, {}, shaped({4})}, "position_ids has shape [4]");
  expect({ids, {}, shaped({2, 2}, DType::kFloat64)}, "position_ids has dtype fp64");
  expect({ids, {}, {}, list_of({0, 4})}, "as cu_seqlens is given");
  expect({shaped({4}), {}, {}, list_of({})}, "cu_seqlens has shape [0]");
  expect({shaped({4}), {}, {}, list_of({1, 4})}, "cu_seqlens starts at 1");
  expect({shaped({4}), {}, {}, list_of({0, 9, 4})}, "cu_seqlens falls from 9 to 4");
  expect({shaped({4}), {}, {}, list_of({0, 5})}, "cu_seqlens ends at 5, but input_ids has 4");
}

TEST(MicroBatches, AreTheFewestAndThenTheCheapestRunsOfTheSortedSequences) {
  std::mt19937_64 random(2);
  for (int trial = 0; trial < 300; ++trial) {
    SCOPED_TRACE(trial);
    const PackedIds packed = random_ids(random);
    std::vector<TokenPath> sequences = packed.paths().second;
    const int size = std::ssize(sequences);
    Integers loads(size), order(size);
    for (int64_t& load : loads) load = random() % 4;
    const MicroBatchLimits limits{.max_tokens = static_cast<int64_t>(7 + random() % 8),
                                  .at_least = static_cast<int64_t>(random() % 6),
                                  .loads = list_of(loads),
                                  .max_load = static_cast<int64_t>(3 + random() % 12)};
    const auto batches = micro_batches(packed.batch(), limits);
    ASSERT_TRUE(batches.ok()) << batches.status().message();
    std::iota(order.begin(), order.end(), 0);
    std::ranges::sort(order, {}, [&](int64_t index) { return std::pair(sequences[index], index); });
    std::ranges::sort(sequences);
    std::map<std::pair<int, int>, int64_t> known;
    const auto tokens_of = [&](int begin, int end) {
      const auto [entry, is_new] = known.try_emplace({begin, end});
      if (is_new) entry->second = distinct_prefixes({&sequences[begin], size_t(end - begin)});
      return entry->second;
    };

    // Bit i of `cuts` ends a run with sequence i. Runs that break a limit cost infinity.
    const auto cost_of = [&](unsigned cuts) {
      const double share = std::max(1.0, 1.0 * tokens_of(0, size) / std::popcount(cuts));
      double cost = 0;
      for (int64_t begin = 0, end = 1, load = 0; end <= size; ++end) {
        load += loads[order[end - 1]];
        if ((cuts >> (end - 1) & 1) == 0) continue;
        const double tokens = tokens_of(begin, end);
        if (tokens > limits.max_tokens || load > limits.max_load) return HUGE_VAL;
        cost += tokens + (tokens - share) * (tokens - share) / (8 * share);
        begin = end;
        load = 0;
      }
      return cost;
    };
    if (size == 0) {
      EXPECT_EQ(batches->count, limits.at_least);
      continue;
    }
    std::pair<int, double> best{size + 1, 0};
    for (unsigned cuts = 1U << (size - 1); cuts < 1U << size; ++cuts) {
      if (std::popcount(cuts) >= std::min<int>(limits.at_least, size) && cost_of(cuts) < HUGE_VAL)
        best = std::min(best, {std::popcount(cuts), cost_of(cuts)});
    }
    unsigned made = 1U << (size - 1);
    for (int place = 0, run = 0; place < size; ++place) {
      if (place > 0 && batches->of_sequence[order[place]] != run) {
        made |= 1U << (place - 1);
        ++run;
      }
      ASSERT_EQ(batches->of_sequence[order[place]], run);
    }
    EXPECT_EQ(std::popcount(made), best.first);
    EXPECT_EQ(batches->count, std::max<int64_t>(best.first, limits.at_least));
    EXPECT_NEAR(cost_of(made), best.second, 1e-9);
  }
}

TEST(MicroBatches, CutBetweenGroupsRatherThanEvenly) {
  PackedIds packed;
  for (int64_t sequence = 0; sequence < 24; ++sequence) {
    Integers ids(130, sequence % 3);
    ids.resize(390, sequence + 3);
    packed.add(ids);
  }
  const auto batches = micro_batches(packed.batch(), {.max_tokens = 6000});
  EXPECT_EQ(batches->count, 2);
  for (int sequence = 3; sequence < 24; ++sequence)
    EXPECT_EQ(batches->of_sequence[sequence], batches->of_sequence[sequence - 3]);
}

// In so large a batch each cut is sought only near a greedy one.
TEST(MicroBatches, OfManyUnrelatedSequencesAreEvenAndWithinTheirLimit) {
  std::mt19937_64 random(3);
  PackedIds packed;
  for (int64_t sequence = 0; sequence < 40000; ++sequence)
    packed.add(Integers(1 + random() % 9, sequence));
  for (const MicroBatchLimits& limits :
       {MicroBatchLimits{.max_tokens = 9000}, {.max_tokens = 9000, .at_least = 300}}) {
    const auto batches = micro_batches(packed.batch(), limits);
    Integers sizes(batches->count);
    for (size_t sequence = 0; sequence < batches->of_sequence.size(); ++sequence)
      sizes.at(batches->of_sequence[sequence]) +=
          packed.offsets[sequence + 1] - packed.offsets[sequence];
    const auto [smallest, largest] = std::ranges::minmax(sizes);
    EXPECT_EQ(batches->count, std::max(std::ssize(packed.ids) / 9000 + 1, limits.at_least));
    EXPECT_LE(largest, 9000);
    EXPECT_LE(largest - smallest, 18) << "two of the longest sequences";
  }
}

TEST(MicroBatches, NameTheLimitThatCannotBeMet) {
  PackedIds packed;
  packed.add({7});
  packed.add({1, 2, 3});
  const auto expect = [&](const MicroBatchLimits& limits, const char* cause) {
    EXPECT_THAT(micro_batches(packed.batch(), limits).status().message(),
                testing::HasSubstr(cause));
  };
  expect({}, "max_tokens is 0");
  expect({2}, "sequence 1 has 3 tokens, which is more than max_tokens, 2");
  expect({3, -1}, "at_least is -1");
  expect({3, 1, {}, 5}, "loads is missing");
  expect({3, 1, list_of({1}), 5}, "loads has shape [1]; wanted [2]");
  expect({3, 1, list_of({6, 1}), 5}, "sequence 0 has a load of 6");
  expect({3, 1, list_of({1, -1}), 5}, "sequence 1 has a load of -1");
  expect({3, 1, list_of({INT64_MAX, 1}), INT64_MAX}, "does not fit in 64 bits");
}

}  // namespace
}  // namespace grpojit::test
