// What the kernels that keep a block of queries share: their keys' stages, and their steps.
#pragma once

#include "templates/attention/sm90/mask.h"
#include "templates/attention/sm90/pipeline.h"

namespace grpojit::kernel {

// What comes with a tile of keys.
template <int kKeys>
struct KeyNotes {
  Step step;
  int ends[kKeys];
  int depths[spec::kWindowed ? kKeys : 4];

  // Starts filling a stage that is empty.
  GRPOJIT_INLINE void load(const HopperAttentionArgs& args, const Step& next, int kv_head,
                           Tile<kKeys, kHeadSize>& keys, Barrier full) {
    const TreeIndex& index = args.call.index;
    const int bytes = index_bytes(args.call, next.key, kKeys);
    const bool with_ends = next.flags & kEndedKeys;
    const bool with_depths = spec::kWindowed && (next.flags & kDistantKeys);
    step = next;
    full.arrive_expecting(keys.kBytes + (with_ends + with_depths) * bytes);
    keys.load(args.k, next.key, kv_head, full);
    if (with_ends) bulk_load(shared_address(ends), index.ends + next.key, bytes, full);
    if (with_depths) bulk_load(shared_address(depths), index.depths + next.key, bytes, full);
  }

  GRPOJIT_INLINE void announce_end(Barrier full) {
    step.flags = kNoMoreSteps;
    full.arrive();
  }
};

// Calls `visit(step, kv_head)` for all that this thread block does.
template <int kKeys, typename Visit>
GRPOJIT_INLINE void for_each_query_step(const HopperAttentionArgs& args, Visit visit) {
  Tickets tickets(args.list(), kQuerySide, args.call.kv_heads, args.group());
  WorkItem item{};
  for (int ticket = static_cast<int>(blockIdx.x); tickets.find(ticket, item);) {
    // Drawn an item ahead, so that nothing waits for it.
    ticket = draw_ticket(args, kQueryPass);
    const int kv_head = item.head / args.group();
    for_each_key_tile<kKeys>(args.list(), item, spec::kWindowed ? args.call.window : 0x7fffffff,
                             [&](const Step& step) { visit(step, kv_head); });
  }
}

}  // namespace grpojit::kernel
