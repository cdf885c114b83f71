// Cuts a batch's sorted sequences into micro-batches.
#pragma once

#include "lib/tree/trie.h"

namespace grpojit::tree {

absl::StatusOr<MicroBatches> cut(const Trie& trie, const MicroBatchLimits& limits);

}  // namespace grpojit::tree
