#pragma once

#include "lib/head/library_products.h"
#include "lib/head/wgmma_products.h"

namespace grpojit::head {

// The fused route on a GPU for which it has only the first product: that one stores the
// exponentials, and cuBLASLt takes them to the gradients.
class MixedProducts final : public LibraryProducts {
 public:
  explicit MixedProducts(Steps& steps) : LibraryProducts(steps), fused_(steps) {}

  void forward(const abi::RowList& rows) override { fused_.forward(rows); }
  bool forward_to_coefficients(const abi::RowList& rows) override {
    return fused_.forward_to_coefficients(rows);
  }
  void differentiate_in_place(const abi::RowList& /*rows*/) override {}
  void pack_gradient(const abi::RowList& active, const abi::RowList& chunk, Turn turn) override {
    fused_.pack_gradient(active, chunk, turn);
  }

 private:
  WgmmaProducts fused_;
};

}  // namespace grpojit::head
