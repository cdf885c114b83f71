// The kernels before and after the backward's main loops. Their teams are kAttentionWarps warps.
#pragma once

#include "templates/attention/sm90/epilogue.h"

namespace grpojit::kernel {

struct alignas(16) EightInputs {
  spec::Input values[8];
};

// A team for each tile of each head's queries.
GRPOJIT_KERNEL(prepare_backward, HopperAttentionArgs) {
  const AttentionArgs& call = args.call;
  const int head = team.block() % call.heads;
  const int query = team.block() / call.heads * kQueryTile;
  const int tile_number = args.tile_number(query, head);
  if (team.block() == 0 && team.rank() < kPasses) args.tickets_drawn[team.rank()] = 0;

  constexpr int kLanes = Team::kSize / kQueryTile;
  const int row = team.rank() / kLanes;
  const int token = query + row;
  float delta = 0;
  float log2_sum = infinity();
  if (token < call.tokens) {
    log2_sum = call.log_sum_exp.at(token, head) * kLog2OfE;
    const auto* outputs = reinterpret_cast<const EightInputs*>(call.output.at(token, head));
    const auto* gradients = reinterpret_cast<const EightInputs*>(call.grad_output.at(token, head));
#pragma unroll
    for (int run = 0; run < kValueSize / 8; run += kLanes) {
      const EightInputs output = outputs[run + team.rank() % kLanes];
      const EightInputs gradient = gradients[run + team.rank() % kLanes];
#pragma unroll
      for (int i = 0; i < 8; ++i)
        delta = fma(to_float(output.values[i]), to_float(gradient.values[i]), delta);
    }
  }
  delta = warp_sum<kLanes>(delta);
  if (team.rank() % kLanes == 0) {
    args.statistics[tile_number].log2_sums[row] = log2_sum;
    args.statistics[tile_number].deltas[row] = delta;
  }
  if (!args.takes_one_pass()) return;
  Sums<kHeadSize / 2> zeros{};
  store_runs(zeros, query_runs(args, tile_number, warp_index()));
}

// Adds 64 columns of the pieces of a split block in their order, if the slot is its first.
GRPOJIT_INLINE void join_pieces(const HopperAttentionArgs& args, int slot, int column) {
  const AttentionArgs& call = args.call;
  Tickets tickets(args.list(), kKeySide, call.kv_heads, 1, args.splitting);
  WorkItem item{};
  if (!tickets.find(slot, item) || item.pieces == 1 || item.piece > 0) return;
  const int tiles =
      end_query_tile(args.list().summaries()[item.block]) - first_query_tile(item.block);
  Sums<kBoxSide> sums{};
  for (int piece = 0; piece < ceil_div(tiles, tickets.piece_tiles()); ++piece) {
    add_runs(sums, slot_runs(args, slot + piece * item.piece_stride, warp_index()) +
                       column / kBoxSide * kWarpRuns<kBoxSide>);
  }
  const bool keys = column < kHeadSize;
  const float factor = keys ? call.scale : 1;
  store_rows(keys ? call.grad_k : call.grad_v, call.tokens,
             item.block * kBlockTokens + warp_index() * kStoreBoxRows, item.head,
             keys ? column : column - kHeadSize, sums, {factor, factor});
}

GRPOJIT_INLINE void differentiate_sink(const HopperAttentionArgs& args, int head, Team team) {
  const float sink = args.call.sinks[head] * kLog2OfE;
  float sum = 0;
  for (int token = team.rank(); token < args.call.tokens; token += Team::kSize) {
    const TileStatistics& tile = args.statistics[args.tile_number(token, head)];
    sum -= exp2(sink - tile.log2_sums[token % kQueryTile]) * tile.deltas[token % kQueryTile];
  }
  sum = team.sum(sum);
  if (team.rank() == 0) args.call.grad_sinks[head] = args.tree_is_good() ? sum : not_a_number();
}

GRPOJIT_INLINE void round_queries(const HopperAttentionArgs& args, int query, int head) {
  const AttentionArgs& call = args.call;
  Sums<kHeadSize / 2> sums{};
  add_runs(sums, query_runs(args, args.tile_number(query, head), warp_index()));
  store_rows(call.grad_q, call.tokens, query + warp_index() % 4 * kStoreBoxRows, head,
             warp_index() / 4 * (kHeadSize / 2), sums, {call.scale, call.scale});
}

// A team for each head, then for each 64 columns of each slot, then for each tile of `query_sums`.
GRPOJIT_KERNEL(finish_backward, HopperAttentionArgs) {
  const AttentionArgs& call = args.call;
  constexpr int kPanels = (kHeadSize + kValueSize) / kBoxSide;
  const int panel = team.block() - call.heads;
  const int tile = panel - args.splitting.slots * kPanels;
  if (panel < 0 && call.grad_sinks != nullptr) differentiate_sink(args, team.block(), team);
  if (!args.tree_is_good()) {
    fill_with_nan(call.grad_q, call.tokens, call.heads, kHeadSize);
    fill_with_nan(call.grad_k, call.tokens, call.kv_heads, kHeadSize);
    fill_with_nan(call.grad_v, call.tokens, call.kv_heads, kValueSize);
  } else if (tile >= 0) {
    if constexpr (kHeadSize <= 128) {
      if (args.takes_one_pass())
        round_queries(args, tile / call.heads * kQueryTile, tile % call.heads);
    }
  } else if (panel >= 0) {
    join_pieces(args, panel / kPanels, panel % kPanels * kBoxSide);
  }
}

}  // namespace grpojit::kernel
