#pragma once

#include "lib/head/problem.h"
#include "lib/op/source_builder.h"

namespace grpojit::head {

std::vector<op::Family> token_families(const Problem& problem, const Target& target, Route route);

// Parts of a source that the sampler's families need too.
void define_softcap(op::SourceBuilder& source);
void define_model(op::SourceBuilder& source);
// For a GEMM that gives logits.
void define_logits(op::SourceBuilder& source);

}  // namespace grpojit::head
