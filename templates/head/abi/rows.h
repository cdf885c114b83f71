// The arguments and sizes of the kernels that work on rows of logits.
#pragma once

#include "templates/objective/args.h"

namespace grpojit::abi {

// A raw logit x is capped to y = tanh(x * cap_scale) under a softcap, and is y = x otherwise.
struct Transform {
  float exponent;  // Takes y to a base-2 exponent.
  float cap_scale;
  float slope;  // logit_scale / temperature.
};

inline constexpr float kLeastTemperature = 1e-4F;
inline constexpr float kMostTemperature = 1e4F;

// A sampler takes the best id at any temperature too low to compute with.
constexpr bool is_greedy(float temperature) {
  return temperature >= 0 && temperature < kLeastTemperature;
}

constexpr Transform row_transform(const Transform& transform, const Token& token) {
  return {transform.exponent * token.inverse_temperature, transform.cap_scale,
          transform.slope * token.inverse_temperature};
}

struct RowArgs {
  Batch batch;
  // With tokens, row i of `logits` and `gradient` is the list's i-th token. Without, both are
  // laid out like the batch.
  RowList rows;
  const bool* wanted;  // If given, the tokens whose statistics are needed.
  Field logits;
  Field gradient;
  Transform transform;
  TokenOutputs outputs;
  int first_column;  // The backward kernel may be given a slab of the vocabulary.
  int columns;
  int segment_columns;  // How much of a row each of its blocks takes.
  int row_count;
  int rows_ahead;   // Each cluster asks L2 for the row this far on; 0 for none.
  bool normalised;  // Leave each row's scale out of the gradient, to keep it in fp16's range.
  Loss loss;
};

// A GPU sums a row in fixed spans, one warp to a span, so that the bits depend on nothing else.
inline constexpr int kPackBytes = 16;
inline constexpr int kPacksPerLane = 8;
inline constexpr int kStepBytes = 32 * kPacksPerLane * kPackBytes;
inline constexpr int kMaxSpans = 1024;

constexpr int steps_per_span(i64 row_bytes) {
  return static_cast<int>(ceil_div<i64>(ceil_div<i64>(row_bytes, kStepBytes), kMaxSpans));
}

constexpr int span_count(i64 row_bytes) {
  return static_cast<int>(ceil_div<i64>(row_bytes, i64{kStepBytes} * steps_per_span(row_bytes)));
}

constexpr i64 slice_bytes(i64 row_bytes, int cluster) {
  return i64{ceil_div(span_count(row_bytes), cluster)} * steps_per_span(row_bytes) * kStepBytes;
}

// A slice keeps its global address's offset within 16 bytes, and shifted reads pass its end.
constexpr i64 slice_shared_bytes(i64 row_bytes, int cluster) {
  return slice_bytes(row_bytes, cluster) + i64{2} * kPackBytes;
}

// An upper bound on what the row kernels declare statically.
constexpr int row_static_shared_bytes(i64 row_bytes) { return span_count(row_bytes) * 16 + 512; }

}  // namespace grpojit::abi
