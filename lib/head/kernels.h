// The head's kernels, each as a constant that knows its family and the type of its arguments.
#pragma once

#include "lib/op/kernel_table.h"
#include "templates/head/abi/entries.h"
#include "templates/head/abi/matrix.h"
#include "templates/head/abi/product.h"
#include "templates/head/abi/shards.h"
#include "templates/head/abi/staircase.h"

#define GRPOJIT_HEAD_KERNELS(X)                                                      \
  X(kPrepareBatch, prepare_batch, kBatch, PrepareArgs)                               \
  X(kCountLiveSequences, count_live_sequences, kBatch, Batch)                        \
  X(kLoadUpstream, load_upstream, kBatch, UpstreamArgs)                              \
  X(kPublishLoss, publish_loss, kBatch, PublishArgs)                                 \
  X(kSpoilGradients, spoil_gradients, kBatch, SpoilArgs)                             \
  X(kListDenseRows, list_dense_rows, kBatch, DenseRowArgs)                           \
  X(kPublishWork, publish_work, kBatch, WorkArgs)                                    \
  X(kFindEntropyThreshold, find_entropy_threshold, kSelection, EntropyThresholdArgs) \
  X(kSelectRows, select_rows, kSelection, SelectArgs)                                \
  X(kCutChunks, cut_chunks, kSelection, CutChunksArgs)                               \
  X(kGatherRows, gather_rows, kMatrix, MatrixArgs)                                   \
  X(kScatterRows, scatter_rows, kMatrix, MatrixArgs)                                 \
  X(kConvertRows, convert_rows, kMatrix, MatrixArgs)                                 \
  X(kClearPaddingRows, clear_padding_rows, kMatrix, MatrixArgs)                      \
  X(kClearInactiveRows, clear_inactive_rows, kMatrix, MatrixArgs)                    \
  X(kMoveRows, move_rows, kMatrix, MatrixArgs)                                       \
  X(kSumColumns, sum_columns, kMatrix, MatrixArgs)                                   \
  X(kSpreadRows, spread_rows, kMatrix, MatrixArgs)                                   \
  X(kScaleByUpstream, scale_by_upstream, kMatrix, MatrixArgs)                        \
  X(kShareStatistics, share_statistics, kShards, ShardArgs)                          \
  X(kMergeStatistics, merge_statistics, kShards, ShardArgs)                          \
  X(kApplyObjective, apply_objective, kObjective, ObjectiveArgs)                     \
  X(kChunkObjective, chunk_objective, kChunkObjective, ChunkObjectiveArgs)           \
  X(kCheckListOffsets, check_list_offsets, kEntries, EntryArgs)                      \
  X(kListEntries, list_entries, kEntries, EntryArgs)                                 \
  X(kReadEntryLogits, read_entry_logits, kEntries, EntryArgs)                        \
  X(kSumSupports, sum_supports, kEntries, EntryArgs)                                 \
  X(kPublishSupports, publish_supports, kEntries, EntryArgs)                         \
  X(kScoreEntries, score_entries, kEntries, EntryArgs)                               \
  X(kSpreadScores, spread_scores, kEntries, EntryArgs)                               \
  X(kDifferentiateEntries, differentiate_entries, kEntries, EntryArgs)               \
  X(kPatchEntries, patch_entries, kEntries, EntryArgs)                               \
  X(kDotEntryLogits, dot_entry_logits, kSparseProducts, EntryArgs)                   \
  X(kSparseHiddenGradient, sparse_hidden_gradient, kSparseProducts, EntryArgs)       \
  X(kReserveColumns, reserve_columns, kSparseProducts, EntryArgs)                    \
  X(kPlaceByColumn, place_by_column, kSparseProducts, EntryArgs)                     \
  X(kSortColumns, sort_columns, kSparseProducts, EntryArgs)                          \
  X(kSparseWeightGradient, sparse_weight_gradient, kSparseProducts, EntryArgs)       \
  X(kSumRowExtras, sum_row_extras, kExtras, ExtraArgs)                               \
  X(kShareExtras, share_extras, kExtras, ExtraArgs)                                  \
  X(kPublishExtras, publish_extras, kExtras, ExtraArgs)                              \
  X(kMeasureRows, measure_rows, kStairOrder, StairArgs)                              \
  X(kWeighColumns, weigh_columns, kStairOrder, StairArgs)                            \
  X(kKeyColumns, key_columns, kStairOrder, StairArgs)                                \
  X(kSortSegments, sort_segments, kStairOrder, StairArgs)                            \
  X(kOrderRows, order_rows, kStairOrder, StairArgs)                                  \
  X(kOrderGroups, order_groups, kStairOrder, StairArgs)                              \
  X(kAverageWeight, average_weight, kStairCopies, StairArgs)                         \
  X(kSortWeight, sort_weight, kStairCopies, StairArgs)                               \
  X(kSortGradient, sort_gradient, kStairCopies, StairArgs)                           \
  X(kScatterBand, scatter_band, kStairCopies, BandArgs)                              \
  X(kSumLevels, sum_levels, kStairCuts, StairArgs)                                   \
  X(kCutProbe, cut_probe, kStairCuts, StairArgs)                                     \
  X(kMeasureHiddenProbe, measure_hidden_probe, kStairCuts, StairArgs)                \
  X(kCutHidden, cut_hidden, kStairCuts, StairArgs)                                   \
  X(kMeasureWeightProbe, measure_weight_probe, kStairCuts, StairArgs)                \
  X(kCutWeight, cut_weight, kStairCuts, StairArgs)                                   \
  X(kTallyWork, tally_work, kStairCuts, StairArgs)                                   \
  X(kRowStatistics, row_statistics, kRowStatistics, RowArgs)                         \
  X(kRowOnePass, row_one_pass, kRowOnePass, RowArgs)                                 \
  X(kRowBackward, row_backward, kRowBackward, RowArgs)                               \
  X(kAnchorRows, anchor_rows, kScoreRows, ScoreRowArgs)                              \
  X(kFinishRows, finish_rows, kScoreRows, ScoreRowArgs)                              \
  X(kSumBlockExtras, sum_block_extras, kScoreRows, ScoreRowArgs)                     \
  X(kPackRows, pack_rows, kScoreRows, ScoreRowArgs)                                  \
  X(kDescribeRows, describe_rows, kScoreRows, ScoreRowArgs)                          \
  X(kScores, scores_gemm, kScores, ProductArgs)                                      \
  X(kSlabGradient, slab_gradient_gemm, kSlabGradient, ProductArgs)                   \
  X(kHiddenStairs, hidden_stairs_gemm, kHiddenStairs, ProductArgs)                   \
  X(kWeightStairs, weight_stairs_gemm, kWeightStairs, ProductArgs)                   \
  X(kHiddenGradient, hidden_gradient_gemm, kHiddenGradient, ProductArgs)             \
  X(kWeightGradient, weight_gradient_gemm, kWeightGradient, ProductArgs)

namespace grpojit::head {

namespace family {
extern const op::FamilyInfo kBatch, kSelection, kMatrix, kShards, kObjective, kChunkObjective,
    kEntries, kSparseProducts, kExtras, kStairOrder, kStairCopies, kStairCuts, kRowStatistics,
    kRowOnePass, kRowBackward, kScoreRows, kScores, kSlabGradient, kHiddenStairs, kWeightStairs,
    kHiddenGradient, kWeightGradient;
}

namespace kernels {
GRPOJIT_KERNEL_TABLE(GRPOJIT_HEAD_KERNELS)
}

}  // namespace grpojit::head
