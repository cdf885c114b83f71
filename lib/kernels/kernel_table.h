// Every kernel, as a constant that knows its family and the type of its arguments.
#pragma once

#include <string_view>

#include "lib/kernels/family.h"
#include "templates/abi/entries.h"
#include "templates/abi/matrix.h"
#include "templates/abi/product.h"
#include "templates/abi/sampler.h"
#include "templates/abi/scratch.h"
#include "templates/abi/shards.h"
#include "templates/abi/staircase.h"
#include "templates/abi/terms.h"

// A row has the kernel's constant, its name in the templates, its family and its arguments.
#define GRPOJIT_KERNELS(X)                                                           \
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
  X(kScaleByFactor, scale_gradient, kMatrix, ScaleArgs)                              \
  X(kShareStatistics, share_statistics, kShards, ShardArgs)                          \
  X(kMergeStatistics, merge_statistics, kShards, ShardArgs)                          \
  X(kApplyObjective, apply_objective, kObjective, ObjectiveArgs)                     \
  X(kChunkObjective, chunk_objective, kChunkObjective, ChunkObjectiveArgs)           \
  X(kRewardsToAdvantages, group_advantages, kAdvantages, AdvantagesArgs)             \
  X(kFillScratch, fill_scratch, kScratch, FillArgs)                                  \
  X(kHashScratch, hash_scratch, kScratch, HashArgs)                                  \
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
  X(kSplitTerms, split_terms, kTerms, TermArgs)                                      \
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
  X(kStageHead, stage_head, kSamplerMasses, DrawArgs)                                \
  X(kWeighBlocks, weigh_blocks, kSamplerMasses, DrawArgs)                            \
  X(kPlanSweeps, plan_sweeps, kSamplerSweeps, DrawArgs)                              \
  X(kSweepHistogram, sweep_histogram, kSamplerSweeps, DrawArgs)                      \
  X(kSweepSums, sweep_sums, kSamplerSweeps, DrawArgs)                                \
  X(kDrawTokens, draw_tokens, kSampler, DrawArgs)                                    \
  X(kDotSupports, dot_supports, kSampledSupports, DrawArgs)                          \
  X(kScoreByDots, score_by_dots, kSampledSupports, DrawArgs)                         \
  X(kSamplerLogits, product, kSamplerLogits, ProductArgs)                            \
  X(kScoreBySums, score_by_sums, kSamplerScores, ScoreDrawArgs)                      \
  X(kRowStatistics, row_statistics, kRowStatistics, RowArgs)                         \
  X(kRowOnePass, row_one_pass, kRowOnePass, RowArgs)                                 \
  X(kRowBackward, row_backward, kRowBackward, RowArgs)                               \
  X(kAnchorRows, anchor_rows, kScoreRows, ScoreRowArgs)                              \
  X(kFinishRows, finish_rows, kScoreRows, ScoreRowArgs)                              \
  X(kSumBlockExtras, sum_block_extras, kScoreRows, ScoreRowArgs)                     \
  X(kPackRows, pack_rows, kScoreRows, ScoreRowArgs)                                  \
  X(kDescribeRows, describe_rows, kScoreRows, ScoreRowArgs)                          \
  X(kScores, product, kScores, ProductArgs)                                          \
  X(kSlabGradient, product, kSlabGradient, ProductArgs)                              \
  X(kHiddenStairs, product, kHiddenStairs, ProductArgs)                              \
  X(kWeightStairs, product, kWeightStairs, ProductArgs)                              \
  X(kHiddenGradient, product, kHiddenGradient, ProductArgs)                          \
  X(kWeightGradient, product, kWeightGradient, ProductArgs)

namespace grpojit::kernels {

struct KernelName {
  Family family;
  std::string_view name;  // It ends in a null.
};

inline constexpr KernelName kKernelNames[] = {
#define GRPOJIT_NAME(constant, its_name, its_family, Args) \
  {.family = Family::its_family, .name = #its_name},
    GRPOJIT_KERNELS(GRPOJIT_NAME)
#undef GRPOJIT_NAME
};

// A family's module lists its kernels in the table's order.
constexpr int index_in_module(Family family, std::string_view name) {
  int index = 0;
  for (const KernelName& kernel : kKernelNames) {
    if (kernel.family != family) continue;
    if (kernel.name == name) break;
    ++index;
  }
  return index;
}

template <typename Args>
struct Kernel {
  Family family;
  int index;
};

#define GRPOJIT_DEFINE(constant, name, its_family, Args) \
  inline constexpr Kernel<abi::Args> constant{           \
      .family = Family::its_family, .index = index_in_module(Family::its_family, #name)};
GRPOJIT_KERNELS(GRPOJIT_DEFINE)
#undef GRPOJIT_DEFINE

}  // namespace grpojit::kernels
