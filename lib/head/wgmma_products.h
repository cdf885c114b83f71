#pragma once

#include "lib/head/products.h"

namespace grpojit::head {

// The fused and lean routes. Their kernels read row counts on the device, so the host never waits.
class WgmmaProducts final : public Products {
 public:
  using Products::Products;

  abi::RowList narrow(const abi::RowList& rows) override { return rows; }
  void forward(const abi::RowList& rows) override;
  bool forward_to_coefficients(const abi::RowList& rows) override;
  void pack_gradient(const abi::RowList& active, const abi::RowList& chunk, Turn turn) override;
  void begin_slabs(const abi::RowList& rows) override;
  void recompute_gradient(const abi::RowList& rows, Slab slab) override;
  void hidden_product(const abi::RowList& rows, Slab slab, Turn turn) override;
  void weight_product(const WeightShare& share) override;
  // These are in wgmma_stairs.cc.
  void hidden_stairs(const abi::StairArgs& stairs, const abi::RowList& sorted) override;
  void weight_probe(const abi::StairArgs& stairs, const abi::RowList& sorted) override;
  void weight_stairs(const abi::StairArgs& stairs, const WeightShare& share) override;
  void enable_exact_by(const int* flag) override { exact_enabled_ = flag; }

  // The sampler launches a GEMM of its own with these.
  abi::ScoreRowArgs row_args(const abi::RowList& rows) const;
  abi::ProductArgs product_args(const abi::RowList& rows, Slab slab, const jit::Matrix& a,
                                const jit::Matrix& b);
  // The product's result has at most `m` rows, and `n` columns.
  void launch(const kernels::Kernel<abi::ProductArgs>& kernel, int m, int n,
              abi::ProductArgs& args);

 private:
  // Gives a gradient product its fp32 partial sums, once `args.finish` is set.
  void sum_into(const abi::Field& sums, int rows, abi::ProductArgs& args);
  void store_through_tma(const jit::Matrix& out, abi::ProductArgs& args);
  // Where and when the weight gradient's GEMM writes.
  static void aim_weight_product(const WeightShare& share, abi::ProductArgs& args);
  abi::ProductArgs sorted_weight_args(const abi::StairArgs& stairs, const abi::RowList& sorted,
                                      int columns);

  const int* exact_enabled_ = nullptr;
};

}  // namespace grpojit::head
