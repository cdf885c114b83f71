// The sampler's kernels over rows of logits. Each block of columns gets a maximum and a mass. A
// draw picks a block by its mass and then an id within it, and the maxima spare the filters the
// blocks that cannot matter.
#pragma once

#include "templates/common/sampler/filters.h"
// The order matters: on the CPU, softmax.h must first see the vector overloads.
#include "templates/common/entries/exact_sums.h"
#include "templates/common/sampler/philox.h"
#include "templates/common/team_algorithms.h"

namespace grpojit::kernel {

// Kernels before the draw do this, so that it can report to the word.
GRPOJIT_INLINE void clear_status(const DrawArgs& args, Team team) {
  if (args.status != nullptr && args.first_row == 0 && team.block() == 0 && team.rank() == 0)
    *args.status = 0;
}

// Readies the GEMM's operands, and the batch that the fused route's kernels read. One block takes
// one row.
GRPOJIT_KERNEL(stage_head, DrawArgs) {
  clear_status(args, team);
  const int index = args.first_row + team.block();
  const bool is_padding = team.block() >= args.rows;
  const Token token = is_padding ? Token{} : token_at(args, index);
#pragma unroll 1
  for (int column = team.rank() * kRun; column < args.hidden_size; column += Team::kSize * kRun) {
    const int left = args.hidden_size - column;
    float values[kRun] = {};
    if (!is_padding)
      load_run(args.hidden.at(token.sequence, token.position), args.hidden.element, column, left,
               values);
    store_run(args.staged_hidden.row(team.block()), args.staged_hidden.element, column, left,
              values);
  }
  if (args.bias.data != nullptr && args.first_row == 0) {
#pragma unroll 1
    for (i64 id = i64{team.block()} * Team::kSize + team.rank(); id < spec::kVocab;
         id += i64{args.staged_rows} * Team::kSize)
      args.staged_bias[id] =
          read_float(args.bias.data + id * element_bytes(args.bias.element), args.bias.element);
  }
  if (team.rank() != 0 || is_padding) return;
  args.batch.tokens[index] = token;
  args.batch.live[index] = index;
  if (index == 0) *args.batch.summary = {.live_bounds = {0, args.batch.token_count}};
}

GRPOJIT_INLINE void weigh_block(const SampledRow& row, int block) {
  float logits[kRunsPerThread * kRun];
  float maximum = -kLargestFloat;
  for (int run = 0; run < kRunsPerThread; ++run) {
    const SampledRow::Loaded loaded = row.load(row.run_column(block, run));
#pragma unroll
    for (int i = 0; i < kRun; ++i) {
      logits[run * kRun + i] = row.value(loaded, i);
      maximum = at_least(logits[run * kRun + i], maximum);
    }
  }
  maximum = group_max(maximum);
  ThreadSum sum = 0;
  for (const float y : logits) sum += row.power(y, maximum);
  const float mass = group_sum(sum);
  if (row.leads_group()) row.masses[block] = {maximum, mass};
}

GRPOJIT_KERNEL(weigh_blocks, DrawArgs) {
  constexpr int kTeams = ceil_div(kColumnBlocks, kBlocksPerWeighing);
  clear_status(args, team);
  const SampledRow row(args, team, team.block() / kTeams);
  const int first = team.block() % kTeams * kBlocksPerWeighing;
#pragma unroll 1
  for (int block = first + row.group(); block < smaller(first + kBlocksPerWeighing, kColumnBlocks);
       block += kGroups) {
    // The fused GEMM's mass stands unless the mask changes it.
    const int column = row.run_column(block, 0);
    if (!args.fused || group_any(row.permitted(column) != row.existing(column)))
      weigh_block(row, block);
  }
}

GRPOJIT_INLINE bool forbids_any(const SampledRow& row) {
  if (row.allowed == nullptr) return false;
  int forbidden = 0;
#pragma unroll 8
  for (int column = row.team.rank() * kRun; column < spec::kVocab; column += Team::kSize * kRun)
    forbidden |= row.permitted(column) != row.existing(column) ? 1 : 0;
  return row.team.sum(forbidden) != 0;
}

// By the Gumbel-max trick, twice. Unlike a search of the cumulative sum, it keeps its choice when
// the logits change in their last bits.
GRPOJIT_INLINE int draw_id(const SampledRow& row, const Noise& noise, float best, Rank cut) {
  Rank winner = ~Rank{0};
  const auto enter = [&](Noise::Of what, int index, float y, float log2_mass) {
    const float score = (y - best) * row.transform.exponent + log2_mass + noise.gumbel(what, index);
    winner = smaller(winner, rank_of(score, index));
  };
  row.for_each_kept_block(cut, [&](int block, BlockMass of) {
    enter(Noise::kBlock, block, of.maximum, log2(of.mass));
  });
  const int block = id_of(row.team.minimum(winner));
  winner = ~Rank{0};
  best = row.masses[block].maximum;
  row.for_each_kept_in(block, cut, [&](int id, float y) { enter(Noise::kId, id, y, 0); });
  return id_of(row.team.minimum(winner));
}

// As `logprobs` computes them when it is given the ids up to the cut as the support.
GRPOJIT_INLINE RowStatistics support_statistics(const SampledRow& row, Rank cut, int target) {
  const int own_block = target / kScoreBlockColumns;
  const float maximum = highest_of(row.team, [&](auto visit) {
    row.for_each_kept_block(cut, [&](int block, BlockMass of) {
      if (block != own_block) visit(of.maximum);
    });
    row.for_each_kept_in(own_block, cut, [&](int id, float y) {
      if (id != target) visit(y);
    });
  });
  const PartialSums others = sum_exactly(row.team, maximum, row.transform, [&](auto visit) {
    row.for_each_kept(cut, [&](Rank rank, float y) {
      if (id_of(rank) != target) visit(y);
    });
  });
  return finish_statistics(others, row.at(target), row.transform);
}

// Puts the `count` ids up to the cut in order.
GRPOJIT_INLINE void list_ranks(const SampledRow& row, SelectRoom& room, Rank cut, int count,
                               Rank* ranks) {
  const Team team = row.team;
  Rank* sorted = count <= kBins ? room.bins : ranks;
  team.sync();
  if (team.rank() == 0) room.count = 0;
  team.sync();
  row.for_each_kept(cut,
                    [&](Rank rank, float /*y*/) { sorted[atomic_add(&room.count, 1)] = rank; });
  team.sync();
  sort(team, sorted, count);
  for (int i = team.rank(); i < count; i += Team::kSize) ranks[i] = sorted[i];
  team.sync();
}

// Writes the lists, which hold the first `drawn.listed` of `ranks`, and all else but the
// statistics.
GRPOJIT_INLINE void publish_ids(const DrawArgs& args, const SampledRow& row, DrawnRow drawn,
                                int size, const Rank* ranks, float log2_mass) {
  const Team team = row.team;
  const SampleOutputs& out = args.samples;
  const Token& token = row.token;
  const auto write_ids = [&](const ListOutput& list) {
#pragma unroll 1
    for (int i = team.rank(); i < list.width; i += Team::kSize)
      write_index(list_element(list, token, i), list.field.rows.element,
                  i < drawn.listed ? id_of(ranks[i]) : -1);
  };
  write_ids(out.support_ids);
  write_ids(out.top_ids);
#pragma unroll 1
  for (int i = team.rank(); i < out.top_logprobs.width; i += Team::kSize) {
    *reinterpret_cast<float*>(list_element(out.top_logprobs, token, i)) =
        i < drawn.listed
            ? ((logit_of(ranks[i]) - logit_of(ranks[0])) * row.transform.exponent - log2_mass) *
                  kLn2
            : -infinity();
  }
  team.sync();
  if (team.rank() != 0) return;
  write_index(out.token_ids.at(token.sequence, token.position), out.token_ids.element,
              token.target);
  if (out.support_sizes.data != nullptr)
    write_index(out.support_sizes.at(token.sequence, token.position), out.support_sizes.element,
                size);
  args.batch.tokens[args.first_row + team.block()] = token;
  args.room.draws[team.block()] = drawn;
  if (!args.has_head()) publish_draw(args, token, drawn.place, drawn.statistics);
}

// A faulty row gets the id 0, and NaN from whichever kernel computes its statistics.
GRPOJIT_INLINE void refuse_row(const DrawArgs& args, SampledRow row, Fault fault) {
  if (row.team.rank() == 0) report_fault(args.status, fault, args.first_row + row.team.block());
  row.token.inverse_temperature = not_a_number();
  publish_ids(args, row, {{not_a_number(), not_a_number()}, Scoring::kKnown, 0, -1}, 0, nullptr, 0);
}

// One block takes one row.
GRPOJIT_KERNEL(draw_tokens, DrawArgs) {
  GRPOJIT_TEAM_SHARED SelectRoom room;
  SampledRow row(args, team, team.block());
  Token& token = row.token;
  const RowFilters filters(args.filters, token);
  const Noise noise{
      read<u64>(args.seeds.at(token.sequence, token.position)),
      args.positions.data == nullptr
          ? 0
          : static_cast<u64>(read_index(args.positions.at(token.sequence, token.position),
                                        args.positions.element))};

  constexpr Rank kEveryRank = ~Rank{0};
  const float best = highest_of(team, [&](auto visit) {
    row.for_each_kept_block(kEveryRank, [&](int /*block*/, BlockMass of) { visit(of.maximum); });
  });
  double mass = kept_mass(row, best, kEveryRank);
  const Fault fault = !filters.valid       ? Fault::kSamplingSetting
                      : mass != mass       ? Fault::kLogitNotFinite
                      : best < kLeastLogit ? Fault::kNothingToDraw
                                           : Fault::kNone;
  if (fault != Fault::kNone) return refuse_row(args, row, fault);

  const Rank cut = apply_filters(row, room, filters, best, cut_at(kLeastLogit), mass);
  const bool needs_size =
      filters.any() || args.listed_ids > 0 || args.samples.support_sizes.data != nullptr;
  const int size = needs_size ? count_kept(row, cut, filters.any()) : spec::kVocab;
  token.target = draw_id(row, noise, best, cut);

  DrawnRow drawn{{}, Scoring::kKnown, smaller(size, args.listed_ids), -1};
  Rank* ranks = args.room.ranks + i64{team.block()} * args.listed_ids;
  if (drawn.listed > 0) {
    list_ranks(row, room,
               drawn.listed < size ? cut_to_count(row, room, best, cut, drawn.listed) : cut,
               drawn.listed, ranks);
    const Rank own = rank_of(row.at(token.target), token.target);
    const int place = partition_point(drawn.listed, [&](int i) { return ranks[i] >= own; });
    if (place < drawn.listed) drawn.place = place;
    mass = kept_mass(row, best, cut);
  }

  const bool returns_support = size <= args.samples.support_ids.width;
  if (returns_support && args.has_head()) {
    drawn.scoring = Scoring::kByDots;
  } else if (returns_support || filters.any() || forbids_any(row)) {
    drawn.statistics = support_statistics(row, cut, token.target);
  } else if (args.fused) {
    drawn.scoring = Scoring::kByScores;
  } else {
    drawn.statistics =
        sum_row({.transform = args.transform}, {.token = token, .logits = row.logits});
  }
  publish_ids(args, row, drawn, size, ranks, log2(static_cast<float>(mass)));
}

}  // namespace grpojit::kernel
