#include "tools/case/stage.h"

#include <algorithm>
#include <cstring>

#include "lib/base/errors.h"

namespace grpojit::tools {
namespace {

// All ones is a NaN in every float format.
constexpr char kPoison = '\xff';

// Calls `visit(offset in the allocation, offset in the array, bytes)` for each run of the last
// axis.
template <typename Visit>
void for_each_run(const Tensor& view, const char* base, Visit visit) {
  std::array<int64_t, kMaxRank> shape{1, 1, 1};
  std::array<int64_t, kMaxRank> strides{};
  std::copy_n(view.shape.begin(), view.rank, shape.end() - view.rank);
  std::copy_n(view.strides.begin(), view.rank, strides.end() - view.rank);
  if (std::ranges::count(shape, 0) != 0) return;
  const int64_t size = size_of(view.dtype);
  const int64_t start = static_cast<const char*>(view.data) - base;
  for (int64_t i = 0; i < shape[0]; ++i) {
    for (int64_t j = 0; j < shape[1]; ++j) {
      visit(start + (i * strides[0] + j * strides[1]) * size, (i * shape[1] + j) * shape[2] * size,
            shape[2] * size);
    }
  }
}

}  // namespace

Stage::Placed& Stage::place(const std::string& name, DType dtype, const std::vector<int64_t>& shape,
                            const Layout& layout) {
  Placed& placed = placed_[name];
  if (shape.size() > kMaxRank)
    status_.Update(invalid(name, " has ", shape.size(), " axes; wanted at most ", kMaxRank));
  if (!status_.ok()) return placed = Placed{};

  std::vector<int64_t> strides(shape.size());
  int64_t count = 1;
  for (size_t axis = shape.size(); axis-- > 0;) {
    strides[axis] = count;
    const size_t from_last = shape.size() - 1 - axis;
    count *= shape[axis] + (from_last == 0 ? layout.row_padding : 0) +
             (from_last == 1 ? layout.extra_rows : 0);
  }
  const size_t bytes = (count + 2 * layout.guard) * size_of(dtype);
  if (placed.memory.bytes() != bytes) {
    absl::StatusOr<jit::Memory> memory = jit::Memory::allocate(device_, bytes);
    status_.Update(memory.status());
    if (!memory.ok()) return placed = Placed{};
    placed.memory = *std::move(memory);
  }
  placed.view = Tensor(placed.memory.data() + layout.guard * size_of(dtype), dtype, shape, strides);
  return placed;
}

Tensor Stage::input(const std::string& name, const Array& array) {
  const Placed& placed = place(name, array.dtype, array.shape, layout_of(name));
  if (!status_.ok()) return {};
  std::string image(placed.memory.bytes(), kPoison);
  for_each_run(placed.view, placed.memory.data(), [&](int64_t to, int64_t from, int64_t bytes) {
    std::memcpy(&image[to], &array.bytes[from], bytes);
  });
  status_.Update(placed.memory.upload(image.data()));
  return placed.view;
}

Tensor Stage::output(const std::string& name, DType dtype, const std::vector<int64_t>& shape) {
  Placed& placed = place(name, dtype, shape, layout_of(name));
  placed.fetched_as = name;
  status_.Update(placed.memory.fill(kPoison));
  return placed.view;
}

void Stage::fetch_as(const std::string& input_name, const std::string& output_name) {
  if (input_name != output_name) placed_.erase(output_name);
  placed_.at(input_name).fetched_as = output_name;
}

Buffer Stage::scratch(const std::string& name, size_t bytes) {
  Placed& placed =
      place(name, DType::kUInt8, {static_cast<int64_t>(bytes)}, {.guard = kBufferAlignment});
  placed.is_scratch = true;
  status_.Update(placed.memory.fill(kPoison));
  return {placed.view.data, bytes};
}

absl::StatusOr<Array> Stage::fetch(const std::string& name) const {
  GRPOJIT_RETURN_IF_ERROR(status_);
  const auto& [memory, view, fetched_as, is_scratch] = placed_.at(name);
  std::string image(memory.bytes(), '\0');
  GRPOJIT_RETURN_IF_ERROR(memory.download(image.data()));
  Array array;
  if (!is_scratch) array = Array(view.dtype, {view.shape.begin(), view.shape.begin() + view.rank});
  for_each_run(view, memory.data(), [&](int64_t from, int64_t to, int64_t bytes) {
    if (!array.bytes.empty()) std::memcpy(&array.bytes[to], &image[from], bytes);
    std::memset(&image[from], kPoison, bytes);
  });
  if (image.find_first_not_of(kPoison) == std::string::npos) return array;
  return absl::InternalError(concat("a byte outside ", name, " was written"));
}

absl::StatusOr<Arrays> Stage::download() const {
  GRPOJIT_RETURN_IF_ERROR(status_);
  Arrays results;
  for (const auto& [name, placed] : placed_) {
    if (placed.is_scratch) GRPOJIT_RETURN_IF_ERROR(fetch(name).status());
    if (placed.fetched_as.empty()) continue;
    GRPOJIT_ASSIGN_OR_RETURN(results[placed.fetched_as], fetch(name));
  }
  return results;
}

}  // namespace grpojit::tools
