// Reads and writes of per-token tensors.
#pragma once

#include "templates/device/fields.h"
#include "templates/head/abi/batch.h"

namespace grpojit::kernel {

GRPOJIT_INLINE float read_or(const Field& field, const Token& token, float absent) {
  if (field.data == nullptr) return absent;
  return read_float(field.at(token.sequence, token.position), field.element);
}

GRPOJIT_INLINE float read_operand(const Operand& operand, const Token& token) {
  return read_or(operand.field, token, operand.otherwise);
}

GRPOJIT_INLINE void write(const Field& field, const Token& token, float value) {
  if (field.data == nullptr) return;
  *reinterpret_cast<float*>(field.at(token.sequence, token.position)) = value;
}

GRPOJIT_INLINE void publish_statistics(const Batch& batch, const TokenOutputs& outputs, int index,
                                       const Token& token, const RowStatistics& statistics) {
  batch.statistics[index] = statistics;
  write(outputs.logprobs, token, statistics.logprob);
  write(outputs.entropy, token, statistics.entropy);
}

}  // namespace grpojit::kernel
