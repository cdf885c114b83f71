#include "grpojit/prefix_tree.h"

#include "lib/tree/cutter.h"

namespace grpojit {

Result<PrefixTree> prefix_tree(const TokenBatch& batch) {
  return at_boundary([&]() -> Result<PrefixTree> {
    const absl::StatusOr<tree::Trie> trie = tree::Trie::of(batch);
    if (!trie.ok()) return to_public(trie.status());
    PrefixTree result{.tokens = std::vector<int64_t>(trie->size()),
                      .positions = std::vector<int64_t>(trie->size()),
                      .subtree_ends = std::vector<int32_t>(trie->size()),
                      .rows = std::vector<int64_t>(trie->slots())};
    trie->write(result.tokens.data(), result.positions.data(), result.subtree_ends.data(),
                result.rows.data());
    return result;
  });
}

Result<MicroBatches> micro_batches(const TokenBatch& batch, const MicroBatchLimits& limits) {
  return at_boundary([&]() -> Result<MicroBatches> {
    const absl::StatusOr<tree::Trie> trie = tree::Trie::of(batch);
    if (!trie.ok()) return to_public(trie.status());
    return to_public(tree::cut(*trie, limits));
  });
}

}  // namespace grpojit
