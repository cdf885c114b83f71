// A call as a model would make it: on contiguous tensors with no data, and with every gradient.
#pragma once

#include "lib/registry/operations.h"

namespace grpojit::tools {

class ModelCall {
 public:
  ModelCall(const op::Descriptor& operation, const PrewarmProblem& model, int64_t tokens);
  ModelCall(const ModelCall&) = delete;
  ModelCall& operator=(const ModelCall&) = delete;

  SettingSet settings;
  Arguments arguments;  // It points into this object.

 private:
  VocabShard whole_;
};

inline bool takes(const op::Descriptor& operation, tensor::Id id) {
  return operation.signature.tensors.all.contains(id);
}

}  // namespace grpojit::tools
