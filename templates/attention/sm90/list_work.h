// The kernels that make a tree's work list. They also compile for the CPU, where the tests run
// them.
#pragma once

#include "templates/attention/sm90/work_list.h"
#include "templates/device/team.h"

namespace grpojit::kernel {

// A team for each block.
GRPOJIT_KERNEL(summarise_blocks, IndexTreeArgs) {
  const TreeIndex& index = args.index;
  if (*index.seal != TreeIndex::seal_of(args.tokens)) return;
  const int first = team.block() * kBlockTokens;
  const auto least = [&](auto value_of) {
    int value = args.tokens;
    for (int token = first + team.rank(); token < smaller(first + kBlockTokens, args.tokens);
         token += Team::kSize)
      value = smaller(value, value_of(token));
    return team.minimum(value);
  };
  const auto block_above = [&](int token) {
    return index.parents[token] < 0 ? -1 : index.parents[token] / kBlockTokens;
  };
  BlockSummary block{};
  block.min_end = least([&](int token) { return index.ends[token]; });
  block.max_end = -least([&](int token) { return -index.ends[token]; });
  block.min_depth = least([&](int token) { return index.depths[token]; });
  block.max_depth = -least([&](int token) { return -index.depths[token]; });
  block.parent = block_above(first);
  // Every path from a later block leaves this one at the first token that has the largest end.
  block.onward = block_above(
      least([&](int token) { return index.ends[token] == block.max_end ? token : args.tokens; }));
  block.cost_class[kQuerySide] = cost_class_of(ceil_div(index.depths[first], kBlockTokens) + 1);
  block.cost_class[kKeySide] =
      cost_class_of(end_query_tile(block) - first_query_tile(team.block()));
  if (team.rank() == 0) WorkList{index.work, args.tokens}.summaries()[team.block()] = block;
}

// A team for each class of each side.
GRPOJIT_KERNEL(sort_blocks, IndexTreeArgs) {
  if (*args.index.seal != TreeIndex::seal_of(args.tokens)) return;
  const WorkList list{args.index.work, args.tokens};
  const auto side = static_cast<Side>(team.block() / kCostClasses);
  const int own_class = team.block() % kCostClasses;
  int dearer = 0;
  i64 tiles = 0;
  for (int block = team.rank(); block < list.blocks(); block += Team::kSize) {
    dearer += list.summaries()[block].cost_class[side] > own_class ? 1 : 0;
    tiles += end_query_tile(list.summaries()[block]) - first_query_tile(block);
  }
  dearer = team.sum(dearer);
  tiles = team.sum(tiles);
  int size = 0;
  for (int first = 0; first < list.blocks(); first += Team::kSize) {
    const int block = first + team.rank();
    const bool own = block < list.blocks() && list.summaries()[block].cost_class[side] == own_class;
    int found = 0;
    const int before = team.exclusive_sum(own ? 1 : 0, found);
    if (own) list.sorted_blocks(side)[dearer + size + before] = block;
    size += found;
  }
  if (team.rank() != 0) return;
  list.order().class_sizes[side][own_class] = size;
  if (team.block() == 0) list.order().key_side_tiles = tiles;
}

}  // namespace grpojit::kernel
