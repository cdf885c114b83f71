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
  void differentiate_packed(const abi::RowList& active) override {
    fused_.differentiate_packed(active);
  }

 private:
  WgmmaProducts fused_;
};

}  // namespace grpojit::head
