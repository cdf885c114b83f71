#pragma once

#include "templates/device/basics.h"

namespace grpojit::abi {

inline constexpr int kMaxHeadSize = 1024;

// What is derived once from a tree, as parts of the caller's int32 tensor. Each part is aligned to
// 16 bytes, and only the seal is written for a bad tree.
struct TreeIndex {
  int* seal;     // `seal_of(tokens)` if the tree is good.
  int* ends;     // [tokens]
  int* parents;  // [tokens], -1 at a root.
  int* depths;   // [tokens], 0 at a root.
  int* path;     // [tokens], scratch for making the index.
  int* work;     // [`work_words(tokens)`], for a route that lists its tiles.

  // Memory that was never an index, or is that of a tree of another size, has another seal.
  static constexpr int seal_of(int tokens) { return tokens ^ 0x74726565; }
  static constexpr i64 work_words(i64 tokens) { return 128 + 16 * ceil_div<i64>(tokens, 128); }
  static constexpr i64 part_words(i64 tokens) { return round_up<i64>(tokens, 4); }
  static constexpr i64 words(i64 tokens) { return 4 + 4 * part_words(tokens) + work_words(tokens); }

  static constexpr TreeIndex at(int* memory, int tokens) {
    int* parts = memory + 4;
    const i64 part = part_words(tokens);
    return {memory, parts, parts + part, parts + 2 * part, parts + 3 * part, parts + 4 * part};
  }
};

struct IndexTreeArgs {
  Field subtree_ends;
  TreeIndex index;
  i64* status;
  int tokens;
};

// [tokens, heads, size], with a contiguous last axis.
struct HeadRows {
  char* data;
  i64 token_stride;  // In bytes, and 0 for an axis of one element.
  i64 head_stride;

  constexpr char* at(int token, int head) const {
    return data + token * token_stride + head * head_stride;
  }
};

// [heads, tokens], with a contiguous last axis.
struct HeadScalars {
  float* data;
  i64 head_stride;  // In elements.

  constexpr float& at(int token, int head) const { return data[head * head_stride + token]; }
};

// Of the forward and the backward. What a call does not have is null.
struct AttentionArgs {
  HeadRows q, k, v, output;
  HeadRows grad_q, grad_k, grad_v, grad_output;
  HeadScalars log_sum_exp;
  HeadScalars deltas;  // The dot product of each row of `output` with its gradient.
  const float* sinks;
  float* grad_sinks;
  TreeIndex index;
  Element element;
  int tokens;
  int heads;
  int kv_heads;
  int head_size;
  int value_size;
  int window;  // The largest int if there is none.
  float scale;
  float softcap;  // 0 if there is none.
};

}  // namespace grpojit::abi
