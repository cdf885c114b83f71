// For the kernels in which each team reads one slice of a row.
#pragma once

#include "templates/sampler/row.h"

namespace grpojit::kernel {

inline constexpr int kSlices = slice_count(spec::kVocab);
inline constexpr int kBlocksPerGroup = kBlocksPerSlice / kGroups;

GRPOJIT_INLINE int row_of_slice(Team team) { return static_cast<u32>(team.block()) / kSlices; }
GRPOJIT_INLINE int slice_of(Team team) { return static_cast<u32>(team.block()) % kSlices; }
GRPOJIT_INLINE int first_block_of_group(Team team) {
  return slice_of(team) * kBlocksPerSlice + group_of(team) * kBlocksPerGroup;
}

// A group's blocks of its team's slice. All their loads start at once.
class SliceShare {
 public:
  GRPOJIT_INLINE explicit SliceShare(const SampledRow& row) {
#pragma unroll(kGroupSize > 1 ? kBlocksPerGroup : 1)
    for (int i = 0; i < kBlocksPerGroup; ++i)
      blocks_[i] = row.load(first_block_of_group(row.team) + i);
  }

  // Calls `visit(block, logits)`. A block past the row's end has only -inf.
  template <typename Visit>
  GRPOJIT_INLINE void for_each(const SampledRow& row, Visit visit) const {
#pragma unroll(kGroupSize > 1 ? kBlocksPerGroup : 1)
    for (const SampledRow::Loaded& loaded : blocks_) visit(loaded.block, row.unpack(loaded));
  }

 private:
  SampledRow::Loaded blocks_[kBlocksPerGroup];
};

}  // namespace grpojit::kernel
