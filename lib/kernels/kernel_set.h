// The loaded kernels of a plan, and typed names for them.
#pragma once

#include <array>
#include <vector>

#include "lib/kernels/family.h"
#include "templates/abi/matrix.h"
#include "templates/abi/product.h"
#include "templates/abi/scratch.h"
#include "templates/abi/shards.h"

namespace grpojit::kernels {

struct LoadedFamily {
  std::vector<jit::KernelHandle> kernels;
  Config config;
  int threads = 0;
  int shared_bytes = 0;
};

struct KernelSet {
  std::array<LoadedFamily, kFamilyCount> families;

  LoadedFamily& operator[](Family family) { return families[static_cast<size_t>(family)]; }
  const LoadedFamily& operator[](Family family) const {
    return families[static_cast<size_t>(family)];
  }
};

// Call it inside the device's `enter`.
absl::StatusOr<LoadedFamily> load_family(Family family, const Problem& problem,
                                         const Config& config, jit::KernelCache& cache,
                                         jit::Device& device);

// `index` is the kernel's place in its family's module.
template <typename Args>
struct Kernel {
  Family family;
  int index;
  const char* name;
};

inline constexpr Kernel<abi::PrepareArgs> kPrepareBatch{Family::kBatch, 0, "prepare_batch"};
inline constexpr Kernel<abi::UpstreamArgs> kLoadUpstream{Family::kBatch, 1, "load_upstream"};
inline constexpr Kernel<abi::PublishArgs> kPublishLoss{Family::kBatch, 2, "publish_loss"};

inline constexpr Kernel<abi::EntropyThresholdArgs> kFindEntropyThreshold{Family::kSelection, 0,
                                                                         "find_entropy_threshold"};
inline constexpr Kernel<abi::SelectArgs> kSelectRows{Family::kSelection, 1, "select_rows"};
inline constexpr Kernel<abi::CutChunksArgs> kCutChunks{Family::kSelection, 2, "cut_chunks"};

inline constexpr Kernel<abi::MatrixArgs> kGatherRows{Family::kMatrix, 0, "gather_rows"};
inline constexpr Kernel<abi::MatrixArgs> kScatterRows{Family::kMatrix, 1, "scatter_rows"};
inline constexpr Kernel<abi::MatrixArgs> kConvertRows{Family::kMatrix, 2, "convert_rows"};
inline constexpr Kernel<abi::MatrixArgs> kClearPaddingRows{Family::kMatrix, 3,
                                                           "clear_padding_rows"};
inline constexpr Kernel<abi::MatrixArgs> kClearInactiveRows{Family::kMatrix, 4,
                                                            "clear_inactive_rows"};
inline constexpr Kernel<abi::MatrixArgs> kMoveRows{Family::kMatrix, 5, "move_rows"};
inline constexpr Kernel<abi::MatrixArgs> kSumColumns{Family::kMatrix, 6, "sum_columns"};

inline constexpr Kernel<abi::MatrixArgs> kSpreadRows{Family::kMatrix, 7, "spread_rows"};
inline constexpr Kernel<abi::ScaleArgs> kScaleGradient{Family::kMatrix, 8, "scale_gradient"};
inline constexpr Kernel<abi::ShardArgs> kShareStatistics{Family::kShards, 0, "share_statistics"};
inline constexpr Kernel<abi::ShardArgs> kMergeStatistics{Family::kShards, 1, "merge_statistics"};
inline constexpr Kernel<abi::ObjectiveArgs> kApplyObjective{Family::kObjective, 0,
                                                            "apply_objective"};
inline constexpr Kernel<abi::AdvantagesArgs> kGroupAdvantages{Family::kAdvantages, 0,
                                                              "group_advantages"};

inline constexpr Kernel<abi::FillArgs> kFillScratch{Family::kScratch, 0, "fill_scratch"};
inline constexpr Kernel<abi::HashArgs> kHashScratch{Family::kScratch, 1, "hash_scratch"};
inline constexpr Kernel<abi::RowArgs> kRowStatistics{Family::kRowStatistics, 0, "row_statistics"};
inline constexpr Kernel<abi::RowArgs> kRowOnePass{Family::kRowOnePass, 0, "row_one_pass"};
inline constexpr Kernel<abi::RowArgs> kRowBackward{Family::kRowBackward, 0, "row_backward"};

inline constexpr Kernel<abi::ScoreRowArgs> kAnchorRows{Family::kScoreRows, 0, "anchor_rows"};
inline constexpr Kernel<abi::ScoreRowArgs> kFinishRows{Family::kScoreRows, 1, "finish_rows"};
inline constexpr Kernel<abi::ScoreRowArgs> kScaleRows{Family::kScoreRows, 2, "scale_rows"};
inline constexpr Kernel<abi::ScoreRowArgs> kDescribeRows{Family::kScoreRows, 3, "describe_rows"};

inline constexpr Kernel<abi::ProductArgs> kScores{Family::kScores, 0, "product"};
inline constexpr Kernel<abi::ProductArgs> kSlabGradient{Family::kSlabGradient, 0, "product"};
inline constexpr Kernel<abi::ProductArgs> kHiddenGradient{Family::kHiddenGradient, 0, "product"};
inline constexpr Kernel<abi::ProductArgs> kWeightGradient{Family::kWeightGradient, 0, "product"};

}  // namespace grpojit::kernels
