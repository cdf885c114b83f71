// The extra statistics of a row: log_sum_sq_probs, mean_logits and is_top1.
#pragma once

#include "templates/head/abi/rows.h"

namespace grpojit::abi {

// Over a rank's columns of one row, with y a capped logit and v its exponent from the row's anchor.
struct alignas(16) RowExtras {
  float squares;  // The sum of 4^v.
  float mean;     // The sum of y, over the size of the whole vocabulary.
  // The least y with which the target would be first. A tie goes to the lower id, so this is just
  // above the y of a column before the target.
  float to_beat;
  float target;  // Its y, or -inf if it is in another shard.
};

// The same sums over one block of a row's scores. `squares` leaves out the target.
struct alignas(8) BlockExtras {
  float squares;
  float sum;
};

struct ExtraArgs {
  Batch batch;
  RowList rows;
  Field logits;  // As in `RowArgs`.
  Field token_ids;
  RowExtras* extras;
  RowExtras* shares;  // [ranks, tokens].
  Field log_sum_sq_probs;
  Field mean_logits;
  Field is_top1;
  Transform transform;
  int vocab;  // Of the whole.
  int first_id;
  int columns;
  int ranks;  // 0 if the vocabulary is whole.
  int rank;
  bool softcap;
};

}  // namespace grpojit::abi
