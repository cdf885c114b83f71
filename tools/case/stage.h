// Puts arrays on a device, and brings results back.
#pragma once

#include <functional>

#include "lib/jit/memory.h"
#include "tools/case/array.h"

namespace grpojit::tools {

// Makes a tensor a slice of a larger one.
struct Layout {
  int64_t guard = 0;        // Spare elements before it and after it.
  int64_t row_padding = 0;  // After each run of the last axis.
  int64_t extra_rows = 0;   // After each run of the axis before that.
};

using LayoutFor = std::function<Layout(const std::string& name)>;

// Outputs and all spare bytes start as NaN. It keeps the first error, for `download`.
class Stage {
 public:
  explicit Stage(jit::Device& device, LayoutFor layout_for = nullptr)
      : device_(device), layout_for_(std::move(layout_for)) {}

  jit::Device& device() const { return device_; }
  const absl::Status& status() const { return status_; }

  // Placing a name again, with the same shape, keeps its address.
  Tensor input(const std::string& name, const Array& array);
  Tensor output(const std::string& name, DType dtype, const std::vector<int64_t>& shape);
  // Has `download` return a tensor that was placed as an input, in place of any such output.
  void fetch_as(const std::string& input_name, const std::string& output_name);
  // With a guard band after it.
  Buffer scratch(const std::string& name, size_t bytes);

  // These fail if a spare byte was written.
  absl::StatusOr<Array> fetch(const std::string& name) const;
  // All the outputs.
  absl::StatusOr<Arrays> download() const;

 private:
  struct Placed {
    jit::Memory memory;
    Tensor view;
    std::string fetched_as;
    bool is_scratch = false;
  };

  Placed& place(const std::string& name, DType dtype, const std::vector<int64_t>& shape,
                const Layout& layout);
  Layout layout_of(const std::string& name) const {
    return layout_for_ ? layout_for_(name) : Layout{};
  }

  jit::Device& device_;
  LayoutFor layout_for_;
  std::map<std::string, Placed> placed_;
  absl::Status status_;
};

}  // namespace grpojit::tools
