// Finds the row that a block of a row kernel works on.
#pragma once

#include "templates/head/abi/rows.h"
#include "templates/head/softmax.h"
#include "templates/head/tokens.h"

namespace grpojit::kernel {

using Logit = spec::Logit;
using Gradient = spec::Gradient;

struct RowJob {
  int index;  // Of the token.
  Token token;
  const Logit* logits;
  Gradient* gradient;
  // Rows of a list that have no gradient are dropped later, so they need no zeros.
  bool needs_zeros;

  Transform transform(const RowArgs& args) const { return row_transform(args.transform, token); }
  bool live() const { return token.target != kMasked; }
};

GRPOJIT_INLINE RowJob find_row(const RowArgs& args, int row) {
  const bool listed = args.rows.tokens != nullptr;
  const bool exists = !listed || row < args.rows.count();
  const int index = listed && exists ? args.rows.token(row) : row;
  const Token token = exists ? args.batch.tokens[index] : Token{kMasked, 0, 0};
  const int sequence = listed ? 0 : token.sequence;
  const int position = listed ? row : token.position;
  return {index, token, reinterpret_cast<const Logit*>(args.logits.at(sequence, position)),
          reinterpret_cast<Gradient*>(args.gradient.at(sequence, position)), !listed || !exists};
}

}  // namespace grpojit::kernel
