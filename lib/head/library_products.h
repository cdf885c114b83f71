#pragma once

#include <vector>

#include "lib/head/products.h"
#include "lib/head/term_product.h"

namespace grpojit::head {

// The portable routes: cuBLASLt or the CPU's BLAS writes fp32 logits, and row kernels do the rest.
class LibraryProducts : public Products {
 public:
  using Products::Products;

  abi::RowList narrow(const abi::RowList& rows) override;
  void forward(const abi::RowList& rows) override;
  bool forward_to_coefficients(const abi::RowList& rows) override;
  void differentiate_in_place(const abi::RowList& rows) override;
  void pack_gradient(const abi::RowList& active, const abi::RowList& chunk, Turn turn) override;
  void recompute_gradient(const abi::RowList& rows, Slab slab) override;
  void hidden_product(const abi::RowList& rows, Slab slab, Turn turn) override;
  void weight_product(const WeightShare& share) override;
  // These are in library_stairs.cc.
  void hidden_stairs(const abi::StairArgs& stairs, const abi::RowList& sorted) override;
  void weight_probe(const abi::StairArgs& stairs, const abi::RowList& sorted) override;
  void weight_stairs(const abi::StairArgs& stairs, const WeightShare& share) override;
  void logits_product(const abi::Field& inputs, const abi::Field& logits, int rows, Slab slab);

 private:
  // `hidden_states` names the operand that holds them unscaled, and so is exact if they are bf16.
  void multiply(jit::Product product, ExactOperand hidden_states = ExactOperand::kNeither);
  abi::RowArgs row_args(const abi::RowList& rows, const abi::Field& logits) const;
  void scatter_hidden_sums(const abi::RowList& rows, const float* scales);
  // Calls `write(out, the GEMM's scalars)`, and rounds the sums after the last turn.
  using WeightWriter = absl::FunctionRef<void(const abi::Field&, const float*)>;
  void write_weight_gradient(const WeightShare& share, WeightWriter write);
  // Some sorted columns' weight gradient from their first `rows` rows, into the room's `band`.
  void multiply_band(const abi::StairArgs& stairs, Slab band, int rows, const float* scalars);
  std::vector<int> read_back(const int* numbers, int count);
};

}  // namespace grpojit::head
