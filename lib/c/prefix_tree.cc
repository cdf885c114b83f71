#include "grpojit/prefix_tree_c.h"
#include "lib/c/arguments.h"
#include "lib/tree/cutter.h"

// NOLINTNEXTLINE(readability-identifier-naming): this is C's name.
struct grpojit_prefix_tree {
  grpojit::tree::Trie trie;
};

namespace {

grpojit::ConstTensor view_if_given(const grpojit_tensor* tensor) {
  if (tensor == nullptr || (tensor->data == nullptr && tensor->rank == 0)) return {};
  return grpojit::c::view(*tensor);
}

}  // namespace

grpojit_error* grpojit_prefix_tree_create(const grpojit_tensor* input_ids,
                                          const grpojit_tensor* attention_mask,
                                          const grpojit_tensor* position_ids,
                                          const grpojit_tensor* cu_seqlens,
                                          grpojit_prefix_tree** tree) {
  return grpojit::c::guarded([&] {
    GRPOJIT_RETURN_IF_ERROR(grpojit::c::require({{"tree", static_cast<void*>(tree)}}));
    const grpojit::TokenBatch batch{.input_ids = view_if_given(input_ids),
                                    .attention_mask = view_if_given(attention_mask),
                                    .position_ids = view_if_given(position_ids),
                                    .cu_seqlens = view_if_given(cu_seqlens)};
    GRPOJIT_ASSIGN_OR_RETURN(grpojit::tree::Trie trie, grpojit::tree::Trie::of(batch));
    *tree = new grpojit_prefix_tree{std::move(trie)};
    return absl::OkStatus();
  });
}

void grpojit_prefix_tree_destroy(grpojit_prefix_tree* tree) { delete tree; }

int64_t grpojit_prefix_tree_size(const grpojit_prefix_tree* tree) {
  return tree != nullptr ? static_cast<int64_t>(tree->trie.size()) : 0;
}

grpojit_error* grpojit_prefix_tree_read(const grpojit_prefix_tree* tree, int64_t* tokens,
                                        int64_t* positions, int32_t* subtree_ends, int64_t* rows) {
  return grpojit::c::guarded([&] {
    GRPOJIT_RETURN_IF_ERROR(grpojit::c::require({{"tree", tree}}));
    tree->trie.write(tokens, positions, subtree_ends, rows);
    return absl::OkStatus();
  });
}

grpojit_error* grpojit_prefix_tree_micro_batches(const grpojit_prefix_tree* tree,
                                                 int64_t max_tokens, int64_t at_least,
                                                 const grpojit_tensor* loads, int64_t max_load,
                                                 int32_t* of_sequence, int32_t* count) {
  return grpojit::c::guarded([&] {
    GRPOJIT_RETURN_IF_ERROR(grpojit::c::require({{"tree", tree}, {"count", count}}));
    const grpojit::MicroBatchLimits limits{.max_tokens = max_tokens,
                                           .at_least = at_least,
                                           .loads = view_if_given(loads),
                                           .max_load = max_load};
    GRPOJIT_ASSIGN_OR_RETURN(const grpojit::MicroBatches batches,
                             grpojit::tree::cut(tree->trie, limits));
    if (of_sequence == nullptr && !batches.of_sequence.empty())
      return grpojit::invalid("of_sequence is NULL");
    std::ranges::copy(batches.of_sequence, of_sequence);
    *count = batches.count;
    return absl::OkStatus();
  });
}
