/* The C ABI of prefix_tree.h, which documents each argument. All memory is the host's. */
#pragma once

#include "grpojit/grpojit_c.h"

/* NOLINTBEGIN(readability-identifier-naming): these are C's names. */
#ifdef __cplusplus
extern "C" {
#endif

/* It keeps no pointer to its inputs. Calls on many threads may read one. */
typedef struct grpojit_prefix_tree grpojit_prefix_tree;

/* An optional tensor may be NULL. */
GRPOJIT_API grpojit_error* grpojit_prefix_tree_create(const grpojit_tensor* input_ids,
                                                      const grpojit_tensor* attention_mask,
                                                      const grpojit_tensor* position_ids,
                                                      const grpojit_tensor* cu_seqlens,
                                                      grpojit_prefix_tree** tree);
GRPOJIT_API void grpojit_prefix_tree_destroy(grpojit_prefix_tree* tree);

/* Its number of rows, or 0 for NULL. */
GRPOJIT_API int64_t grpojit_prefix_tree_size(const grpojit_prefix_tree* tree);

/* Writes an element for each row to the first three arrays, and one for each of `input_ids` to
 * `rows`. An array that is not wanted may be NULL. */
GRPOJIT_API grpojit_error* grpojit_prefix_tree_read(const grpojit_prefix_tree* tree,
                                                    int64_t* tokens, int64_t* positions,
                                                    int32_t* subtree_ends, int64_t* rows);

/* Writes each sequence's micro-batch to `of_sequence`, and how many there are to `count`. */
GRPOJIT_API grpojit_error* grpojit_prefix_tree_micro_batches(const grpojit_prefix_tree* tree,
                                                             int64_t max_tokens, int64_t at_least,
                                                             const grpojit_tensor* loads,
                                                             int64_t max_load, int32_t* of_sequence,
                                                             int32_t* count);

#ifdef __cplusplus
}
#endif
/* NOLINTEND(readability-identifier-naming) */
