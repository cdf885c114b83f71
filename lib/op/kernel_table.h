// For an operation with many kernels: one table gives each its constant, and each family its list.
#pragma once

#include <algorithm>

#include "lib/op/family.h"

namespace grpojit::op {

struct KernelRow {
  std::string_view family;
  const char* name;
};

// A family's module lists its kernels in the table's order.
constexpr int index_in_module(std::span<const KernelRow> table, std::string_view family,
                              std::string_view name = "") {
  int index = 0;
  for (const KernelRow& row : table) {
    if (row.family == family && row.name == name) break;
    index += row.family == family ? 1 : 0;
  }
  return index;
}

template <const auto& kTable, size_t kFirstRow>
inline constexpr auto kKernelsLike = [] {
  std::array<const char*, index_in_module(kTable, kTable[kFirstRow].family)> names{};
  for (size_t i = 0; const KernelRow& row : kTable) {
    if (row.family == kTable[kFirstRow].family) names[i++] = row.name;
  }
  return names;
}();

}  // namespace grpojit::op

// A table's row is X(the kernel's constant, its name in the templates, its family, its arguments).
#define GRPOJIT_KERNEL_ROW(constant, name, its_family, Args) {#its_family, #name},
#define GRPOJIT_KERNEL_CONSTANT(constant, name, its_family, Args) \
  inline constexpr op::Kernel<abi::Args> constant{                \
      family::its_family, op::index_in_module(kTable, #its_family, #name)};
#define GRPOJIT_KERNEL_TABLE(ROWS)                                      \
  inline constexpr op::KernelRow kTable[] = {ROWS(GRPOJIT_KERNEL_ROW)}; \
  ROWS(GRPOJIT_KERNEL_CONSTANT)
// The `kernels` of a family of that table.
#define GRPOJIT_KERNELS_OF(its_family)                                               \
  op::kKernelsLike<kernels::kTable,                                                  \
                   std::ranges::find(kernels::kTable, std::string_view(#its_family), \
                                     &op::KernelRow::family) -                       \
                       kernels::kTable>
