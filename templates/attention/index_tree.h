// Checks a tree, and finds each token's parent and depth. One team takes the tokens in batches, and
// keeps the path to the batch's start: the earlier tokens whose subtrees are still open.
#pragma once

#include "templates/attention/args.h"
#include "templates/device/fields.h"
#include "templates/device/team.h"

namespace grpojit::kernel {

// Returns the status word.
GRPOJIT_INLINE i64 fill_index(const IndexTreeArgs& args, Team team) {
  const TreeIndex& index = args.index;
  GRPOJIT_TEAM_SHARED int batch_ends[Team::kSize];
  int path_length = 0;
  // Ends never rise along a path, so the subtrees that hold a token come first.
  const auto ancestors_on_path = [&](int token) {
    return partition_point(path_length, [&](int i) { return index.ends[index.path[i]] <= token; });
  };
  for (int first = 0; first < args.tokens; first += Team::kSize) {
    const int token = first + team.rank();
    const int next = first + Team::kSize;
    const bool is_live = token < args.tokens;
    const i64 given =
        is_live ? read_index(args.subtree_ends.row(token), args.subtree_ends.element) : 0;
    const bool in_range = given > token && given <= args.tokens;
    const int end = in_range ? static_cast<int>(given) : 0;
    batch_ends[team.rank()] = end;
    if (is_live) index.ends[token] = end;
    team.sync();

    int depth = ancestors_on_path(token);
    int parent = depth > 0 ? index.path[depth - 1] : -1;
    for (int i = 0; i < team.rank(); ++i) {
      if (batch_ends[i] <= token) continue;
      parent = first + i;
      ++depth;
    }
    const bool nests = parent < 0 || end <= index.ends[parent];
    const int kept = ancestors_on_path(next);
    // The lowest bit tells the two faults apart.
    const int fault = team.minimum(is_live && !(in_range && nests) ? 2 * token + (in_range ? 1 : 0)
                                                                   : kNoPosition);
    if (fault != kNoPosition)
      return status_word(fault % 2 == 0 ? Fault::kSubtreeEnd : Fault::kSubtreeNesting, fault / 2);

    if (is_live) {
      index.parents[token] = parent;
      index.depths[token] = depth;
    }
    if (end > next) index.path[depth] = token;
    path_length = kept + team.sum(end > next ? 1 : 0);
  }
  return 0;
}

GRPOJIT_KERNEL(index_tree, IndexTreeArgs) {
  const i64 status = fill_index(args, team);
  if (team.rank() != 0) return;
  *args.index.seal = status == 0 ? TreeIndex::seal_of(args.tokens) : 0;
  if (args.status != nullptr) *args.status = status;
}

}  // namespace grpojit::kernel
