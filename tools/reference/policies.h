// Seeded heads whose ids are as unevenly likely as a language model's, for `gradient_tolerance`.
#pragma once

#include "tools/case/case_file.h"

namespace grpojit::reference {

enum class Policy : uint8_t {
  kPeaked,
  kFlat,
  kMixed,  // Every fourth token is flat.
  // The rest are peaked, and each defeats a careless bound.
  kLargeMeanRow,
  kAlignedTails,      // The rare ids' weight rows are long, and all point one way.
  kAlikeCandidates,   // The likely ids' rows nearly agree, so the hidden gradient is small.
  kCancellingTokens,  // Pairs of tokens nearly cancel, so the weight gradient is small.
};

struct PolicyShape {
  int64_t positions = 0;  // Of each of four sequences. It is even.
  int64_t vocab = 4500;
  DType dtype = DType::kFloat32;
};

// With sampled tokens, a mask, and advantages for each token, of which some are 0.
tools::Case policy_case(Policy policy, const PolicyShape& shape, unsigned seed);

// The same tokens for the log-probs' backward, with `scale` times the advantages upstream.
tools::Case with_upstream(tools::Case source, double scale = 1);

}  // namespace grpojit::reference
