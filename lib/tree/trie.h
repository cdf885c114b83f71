// The trie of a batch's sequences, and its depth-first orders.
#pragma once

#include "grpojit/prefix_tree.h"
#include "lib/base/errors.h"

namespace grpojit::tree {

// A sequence, as one of a sorted list.
struct SortedSequence {
  uint32_t tree_size;  // Of the tree of this sequence and all those before it.
  uint32_t index;
  uint32_t length;
};

class Trie {
 public:
  static absl::StatusOr<Trie> of(const TokenBatch& batch);

  size_t size() const { return nodes_.size() - 1; }
  size_t slots() const { return node_of_slot_.size(); }

  // Fills the arrays of a `PrefixTree`, except those that are null.
  void write(int64_t* tokens, int64_t* positions, int32_t* subtree_ends, int64_t* rows) const;

  // In the lexicographic order of their (id, position) pairs.
  std::vector<SortedSequence> sorted_sequences() const;

 private:
  // The root stands for no token, so it is also the node of padding.
  static constexpr uint32_t kRoot = 0;

  struct Node {
    int64_t id;
    int64_t position;
    uint32_t parent;
    uint32_t subtree_size;
  };
  struct Path {
    uint32_t last_node;
    uint32_t length;
  };

  // Each node's place in a depth-first walk, in which the root's is 0. Siblings go by `key`.
  template <typename Key>
  std::vector<uint32_t> depth_first(Key key) const;

  std::vector<Node> nodes_;  // In the order of their first tokens, so parents come first.
  std::vector<uint32_t> node_of_slot_;
  std::vector<Path> paths_;
};

}  // namespace grpojit::tree
