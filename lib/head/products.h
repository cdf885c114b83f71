// The matrix products of a linear operation, and the work that is fused with them. The order of
// the steps is in linear_pipeline.cc, and is the same for each implementation.
#pragma once

#include "lib/head/steps.h"

namespace grpojit::head {

// Columns of the vocabulary.
struct Slab {
  int first = 0;
  int columns = 0;
};

// Where a product stands among those that add up to one gradient.
struct Turn {
  bool first = true;
  bool last = true;
};

// One product's share of a slab of the weight gradient.
struct WeightShare {
  abi::RowList rows;
  abi::RowList chunk;  // What `rows` were taken from.
  Slab slab;
  Turn turn;
  abi::Field destination;
  abi::Field sums;  // In fp32. It is the destination, if that is fp32.
  bool add = false;
};

class Products {
 public:
  explicit Products(Steps& steps) : steps_(steps) {}
  virtual ~Products() = default;
  Products(const Products&) = delete;
  Products& operator=(const Products&) = delete;

  // The same rows, with a limit as near their count as the products need it.
  virtual abi::RowList narrow(const abi::RowList& rows) = 0;

  // From the hidden states to the rows' statistics, keeping the scores if they have a buffer.
  virtual void forward(const abi::RowList& rows) = 0;

  // The same, and on to the coefficients. Returns whether the scores are already the gradient.
  virtual bool forward_to_coefficients(const abi::RowList& rows) = 0;

  // Together these make each row of scores, times its row scale, the gradient of its logits. The
  // second also packs the `active` rows of `chunk` to its front, and gathers the scaled hidden
  // states for the weight gradient.
  virtual void differentiate_in_place(const abi::RowList& /*rows*/) {}
  virtual void pack_gradient(const abi::RowList& active, const abi::RowList& chunk, Turn turn) = 0;

  // The lean backward calls the first for each gathered set of rows, and the second for each slab.
  virtual void begin_slabs(const abi::RowList& /*rows*/) {}
  virtual void recompute_gradient(const abi::RowList& rows, Slab slab) = 0;

  virtual void hidden_product(const abi::RowList& rows, Slab slab, Turn turn) = 0;
  virtual void weight_product(const WeightShare& share) = 0;

  // Under `gradient_tolerance`: the same two GEMMs over the sorted operands, each as far as its
  // cuts. The probe is the first columns' whole weight gradient, into the room's `band`.
  virtual void hidden_stairs(const abi::StairArgs& stairs, const abi::RowList& sorted) = 0;
  virtual void weight_probe(const abi::StairArgs& stairs, const abi::RowList& sorted) = 0;
  virtual void weight_stairs(const abi::StairArgs& stairs, const WeightShare& share) = 0;
  // From now on, the two exact GEMMs run only if this number on the device is above 0. Only
  // products that never wait for the device need it.
  virtual void enable_exact_by(const int* /*flag*/) {}

 protected:
  Steps& steps_;
};

inline jit::Matrix matrix_of(const abi::Field& field, int rows, int columns) {
  return {.data = field.data,
          .element = field.element,
          .rows = rows,
          .columns = columns,
          .pitch = field.position_stride / abi::element_bytes(field.element)};
}

inline abi::Field from_row(abi::Field field, int row) {
  field.data = field.row(row);
  return field;
}

// Whether TMA or vector stores can write it.
inline bool holds_whole_packs(const abi::Field& field, abi::Element element) {
  return field.data != nullptr && field.element == element &&
         (reinterpret_cast<intptr_t>(field.data) | field.position_stride) % abi::kPackBytes == 0;
}

inline jit::Matrix weight_slab(const Call& call, Slab slab) {
  return matrix_of(from_row(call[tensor::kWeight], slab.first), slab.columns, call.problem.hidden);
}

inline abi::Field from_column(abi::Field field, int column) {
  field.data += int64_t{column} * abi::element_bytes(field.element);
  return field;
}

// On the portable routes the gradient replaces the start of each row of fp32 logits.
inline abi::Field logit_gradient(const Buffers& buffers) {
  abi::Field gradient = buffers.backward_scores;
  gradient.element = buffers.backward_inputs.element;
  return gradient;
}

}  // namespace grpojit::head
