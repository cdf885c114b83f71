// The divergences in float64, written straight from docs/distillation.md.
#pragma once

#include "tools/case/staged_distillation.h"

namespace grpojit::reference {

struct DistillationShape {
  int64_t sequences = 3;
  int64_t positions = 7;
  int64_t hidden = 24;          // 0 for logits.
  int64_t teacher_hidden = 40;  // No less than the student's.
  int64_t vocab = 301;
  DType dtype = DType::kFloat32;
  bool bias = false;
  bool token_ids = false;  // With an upstream gradient for their log-probs.
  double noise = 0.5;      // The teacher is the student, and about this much more on each logit.
};

// A fifth of the tokens are masked.
tools::DistillationCase random_distillation(const DistillationShape& shape, unsigned seed);

// Each token's results, and every gradient.
tools::Arrays divergence(const tools::DistillationCase& source);

}  // namespace grpojit::reference
