#include "lib/tree/trie.h"

#include <absl/container/flat_hash_map.h>

#include <algorithm>
#include <tuple>

#include "lib/tree/sequences.h"

namespace grpojit::tree {

absl::StatusOr<Trie> Trie::of(const TokenBatch& batch) {
  GRPOJIT_ASSIGN_OR_RETURN(const Sequences sequences, Sequences::of(batch));
  Trie trie;
  std::vector<Node>& nodes = trie.nodes_;
  nodes.reserve(sequences.slots + 1);
  nodes.push_back({.parent = kRoot});
  trie.node_of_slot_.resize(sequences.slots, kRoot);
  trie.paths_.reserve(sequences.count);

  // Once a sequence leaves the tree, its nodes follow one another. So nearly every child lies right
  // after its parent, and only the first new node of each sequence needs this table.
  absl::flat_hash_map<std::tuple<uint32_t, int64_t, int64_t>, uint32_t> distant_children;
  const auto child_of = [&](uint32_t parent, int64_t id, int64_t position) {
    const auto fresh = static_cast<uint32_t>(nodes.size());
    uint32_t child = parent + 1;
    if (child != fresh && (nodes[child].parent != parent || nodes[child].id != id ||
                           nodes[child].position != position))
      child = distant_children.try_emplace({parent, id, position}, fresh).first->second;
    if (child == fresh) nodes.push_back({id, position, parent, 1});
    return child;
  };

  for (int64_t sequence = 0; sequence < sequences.count; ++sequence) {
    const auto [row, begin, end] = sequences[sequence];
    Path path{kRoot, 0};
    for (int64_t column = begin; column < end; ++column) {
      const double live = sequences.mask.present() ? sequences.mask.number(row, column) : 1;
      if (live == 0) continue;
      if (live != 1) {
        return invalid("attention_mask is ", live, " at token ", column - begin, " of sequence ",
                       sequence, "; wanted 0 or 1");
      }
      const int64_t position =
          sequences.positions.present() ? sequences.positions.integer(row, column) : column - begin;
      path = {child_of(path.last_node, sequences.ids.integer(row, column), position),
              path.length + 1};
      trie.node_of_slot_[row * sequences.columns + column] = path.last_node;
    }
    trie.paths_.push_back(path);
  }
  for (size_t node = trie.size(); node != kRoot; --node)
    nodes[nodes[node].parent].subtree_size += nodes[node].subtree_size;
  return trie;
}

template <typename Key>
std::vector<uint32_t> Trie::depth_first(Key key) const {
  // Only the nodes that have siblings need sorting: at most two for each sequence.
  std::vector<std::tuple<uint32_t, decltype(key(nodes_[kRoot])), uint32_t>> siblings;
  for (uint32_t node = 1; node < nodes_.size(); ++node) {
    const Node& each = nodes_[node];
    if (each.parent == kRoot || nodes_[each.parent].subtree_size != each.subtree_size + 1)
      siblings.emplace_back(each.parent, key(each), node);
  }
  std::ranges::sort(siblings);

  // First each node's distance from the first child of its parent, and then its place.
  std::vector<uint32_t> places(nodes_.size());
  for (size_t index = 1; index < siblings.size(); ++index) {
    const uint32_t node = std::get<2>(siblings[index]);
    const uint32_t elder = std::get<2>(siblings[index - 1]);
    if (nodes_[elder].parent == nodes_[node].parent)
      places[node] = places[elder] + nodes_[elder].subtree_size;
  }
  for (size_t node = 1; node < nodes_.size(); ++node)
    places[node] += places[nodes_[node].parent] + 1;
  return places;
}

void Trie::write(int64_t* tokens, int64_t* positions, int32_t* subtree_ends, int64_t* rows) const {
  // With the largest subtree first, any token's past is at most log2(N) + 1 runs of rows, so
  // attention visits few tiles of keys.
  const std::vector<uint32_t> places =
      depth_first([](const Node& node) { return -static_cast<int32_t>(node.subtree_size); });
  for (size_t node = 1; node < nodes_.size(); ++node) {
    const uint32_t row = places[node] - 1;
    if (tokens != nullptr) tokens[row] = nodes_[node].id;
    if (positions != nullptr) positions[row] = nodes_[node].position;
    if (subtree_ends != nullptr) subtree_ends[row] = row + nodes_[node].subtree_size;
  }
  if (rows == nullptr) return;
  for (const uint32_t node : node_of_slot_) *rows++ = int64_t{places[node]} - 1;
}

std::vector<SortedSequence> Trie::sorted_sequences() const {
  const std::vector<uint32_t> places =
      depth_first([](const Node& node) { return std::pair(node.id, node.position); });
  std::vector<SortedSequence> sorted;
  sorted.reserve(paths_.size());
  for (uint32_t index = 0; index < paths_.size(); ++index)
    sorted.push_back({places[paths_[index].last_node], index, paths_[index].length});
  std::ranges::sort(sorted, {}, [](const SortedSequence& each) {
    return uint64_t{each.tree_size} << 32 | each.index;
  });
  return sorted;
}

}  // namespace grpojit::tree
