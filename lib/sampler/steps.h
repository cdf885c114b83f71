// The steps of `sample` and `linear_sample`.
#pragma once

#include "lib/head/call.h"
#include "templates/sampler/args.h"

namespace grpojit::sampler {

struct Call : head::Call {
  abi::Filters filters{};
  abi::SampleOutputs samples{};
};

extern const head::OperationKind kSampleKind, kLinearSampleKind;

std::vector<op::Family> families(const head::Problem& problem, const Target& target, Route route);
void list_steps(head::StepList& list);
int64_t room_bytes(const head::Problem& problem, const head::Shape& shape,
                   const head::Schedule& schedule);

}  // namespace grpojit::sampler
