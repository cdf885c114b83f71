// All of a call that its plan depends on.
#pragma once

#include "lib/head/problem.h"

namespace grpojit::head {

struct Shape {
  int tokens = 0;
  int sequences = 0;
  int longest = 0;  // No sequence has more positions.
  int ranks = 0;    // That share the vocabulary.
  // In all, with any padding.
  int support_ids = 0;
  int score_ids = 0;
  int listed_ids = 0;  // How many of each row's best ids a sampler puts in order.

  bool operator==(const Shape&) const = default;
};

// What a saved state holds.
enum class Saved : uint8_t { kNothing, kStatistics, kScores, kHiddenGradient };

// Of the caller's memory.
struct Facts {
  // Whether the weight gradient is free until it is written, and how far past an aligned address it
  // starts.
  bool lends_weight_gradient = false;
  int weight_gradient_offset = 0;
  bool is_all_padding = false;  // Whether the shard has no column of the vocabulary.
  bool frozen_head = false;
  bool has_backward = false;  // Whether a forward was given a state, even one that it leaves empty.
  bool has_entropy_gradient = false;
  // What a backward's state holds, and how its forward ran.
  Saved held = Saved::kNothing;
  Route saved_route = Route::kAuto;
  int kept_columns = 0;

  bool operator==(const Facts&) const = default;
};

struct Request {
  Problem problem;
  Shape shape;
  Facts facts;

  bool operator==(const Request&) const = default;
};

}  // namespace grpojit::head
