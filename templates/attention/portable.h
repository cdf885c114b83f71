// Attention over a tree on any device, one pair of tokens at a time. A team takes one head of one
// token: a query walks up its path, and a key down its subtree. So every sum has one writer and one
// order. Sizes, dtypes and settings are all launch arguments, so this compiles once.
#pragma once

#include "templates/attention/float_row.h"

namespace grpojit::kernel {

GRPOJIT_INLINE bool has_good_tree(const AttentionArgs& args) {
  return *args.index.seal == TreeIndex::seal_of(args.tokens);
}

// Both walks stay in bounds and end even if the caller has overwritten the index.
template <typename Visit>
GRPOJIT_INLINE void for_each_key(const AttentionArgs& args, int query, Visit visit) {
#pragma unroll 1
  for (int key = query, seen = 0; key >= 0 && seen < args.window; ++seen) {
    visit(key);
    key = smaller(args.index.parents[key], key - 1);
  }
}

template <typename Visit>
GRPOJIT_INLINE void for_each_query(const AttentionArgs& args, int key, Visit visit) {
  const TreeIndex& index = args.index;
  const int end = smaller(index.ends[key], args.tokens);
  const i64 last_depth = i64{index.depths[key]} + args.window - 1;
#pragma unroll 1
  for (int query = key; query < end;) {
    visit(query);
    query = index.depths[query] < last_depth ? query + 1 : larger(index.ends[query], query + 1);
  }
}

struct Score {
  float value;
  float slope;  // By the dot product.
};

GRPOJIT_INLINE Score score_of(const AttentionArgs& args, float dot) {
  if (args.softcap == 0) return {dot * args.scale, args.scale};
  const float squashed = tanh(dot * args.scale / args.softcap);
  return {squashed * args.softcap, (1 - squashed * squashed) * args.scale};
}

GRPOJIT_KERNEL(attend_to_path, AttentionArgs) {
  const int token = team.block() % args.tokens;
  const int head = team.block() / args.tokens;
  const int kv_head = head / (args.heads / args.kv_heads);
  GRPOJIT_TEAM_SHARED RowStorage storage[2];
  const FloatRow q{storage[0], args.head_size, args.element, team};
  const FloatRow output{storage[1], args.value_size, args.element, team};
  q.load(args.q.at(token, head));
  output.fill(0);
  // The running softmax, which starts from the sink.
  const float sink = args.sinks != nullptr ? args.sinks[head] : -infinity();
  float highest = larger(sink, -kLargestFloat);
  float mass = exp(sink - highest);
  if (has_good_tree(args)) {
    for_each_key(args, token, [&](int key) {
      const float score = score_of(args, q.dot(args.k.at(key, kv_head))).value;
      if (score > highest) {
        const float decay = exp(highest - score);
        output.multiply(decay);
        mass *= decay;
        highest = score;
      }
      const float weight = exp(score - highest);
      mass += weight;
      output.add(weight, args.v.at(key, kv_head));
    });
  } else {
    mass = not_a_number();
  }
  output.multiply(1 / mass);
  output.store(args.output.at(token, head));
  if (team.rank() == 0) args.log_sum_exp.at(token, head) = highest + log(mass);
}

// Also writes the deltas, which the next two kernels read.
GRPOJIT_KERNEL(sum_query_gradient, AttentionArgs) {
  const int token = team.block() % args.tokens;
  const int head = team.block() / args.tokens;
  const int kv_head = head / (args.heads / args.kv_heads);
  GRPOJIT_TEAM_SHARED RowStorage storage[3];
  const FloatRow q{storage[0], args.head_size, args.element, team};
  const FloatRow grad_q{storage[1], args.head_size, args.element, team};
  const FloatRow grad_output{storage[2], args.value_size, args.element, team};
  q.load(args.q.at(token, head));
  grad_output.load(args.grad_output.at(token, head));
  const float delta = grad_output.dot(args.output.at(token, head));
  if (team.rank() == 0) args.deltas.at(token, head) = delta;
  const float log_sum_exp = args.log_sum_exp.at(token, head);
  const bool is_good = has_good_tree(args);
  grad_q.fill(is_good ? 0 : not_a_number());
  if (is_good) {
    for_each_key(args, token, [&](int key) {
      const Score score = score_of(args, q.dot(args.k.at(key, kv_head)));
      const float weight = exp(score.value - log_sum_exp);
      const float grad_weight = grad_output.dot(args.v.at(key, kv_head));
      grad_q.add(weight * (grad_weight - delta) * score.slope, args.k.at(key, kv_head));
    });
  }
  grad_q.store(args.grad_q.at(token, head));
}

GRPOJIT_KERNEL(sum_key_gradients, AttentionArgs) {
  const int token = team.block() % args.tokens;
  const int kv_head = team.block() / args.tokens;
  const int group = args.heads / args.kv_heads;
  GRPOJIT_TEAM_SHARED RowStorage storage[4];
  const FloatRow k{storage[0], args.head_size, args.element, team};
  const FloatRow grad_k{storage[1], args.head_size, args.element, team};
  const FloatRow v{storage[2], args.value_size, args.element, team};
  const FloatRow grad_v{storage[3], args.value_size, args.element, team};
  k.load(args.k.at(token, kv_head));
  v.load(args.v.at(token, kv_head));
  const bool is_good = has_good_tree(args);
  grad_k.fill(is_good ? 0 : not_a_number());
  grad_v.fill(is_good ? 0 : not_a_number());
  if (is_good) {
    for_each_query(args, token, [&](int query) {
#pragma unroll 1
      for (int head = kv_head * group; head < (kv_head + 1) * group; ++head) {
        const Score score = score_of(args, k.dot(args.q.at(query, head)));
        const float weight = exp(score.value - args.log_sum_exp.at(query, head));
        const float grad_weight = v.dot(args.grad_output.at(query, head));
        grad_k.add(weight * (grad_weight - args.deltas.at(query, head)) * score.slope,
                   args.q.at(query, head));
        grad_v.add(weight, args.grad_output.at(query, head));
      }
    });
  }
  grad_k.store(args.grad_k.at(token, kv_head));
  grad_v.store(args.grad_v.at(token, kv_head));
}

GRPOJIT_KERNEL(sum_sink_gradient, AttentionArgs) {
  const int head = team.block();
  double total = 0;
  for (int token = team.rank(); token < args.tokens; token += Team::kSize)
    total -= exp(args.sinks[head] - args.log_sum_exp.at(token, head)) * args.deltas.at(token, head);
  total = team.sum(total);
  if (team.rank() == 0)
    args.grad_sinks[head] = has_good_tree(args) ? static_cast<float>(total) : not_a_number();
}

}  // namespace grpojit::kernel
