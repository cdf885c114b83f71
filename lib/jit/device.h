// What runs kernels and products, and holds their memory: a GPU, or the CPU.
#pragma once

#include <absl/functional/function_ref.h>
#include <absl/status/statusor.h>

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "lib/jit/compiler.h"
#include "templates/device/tile_layout.h"

namespace grpojit::jit {

using Stream = void*;
using KernelHandle = void*;

struct LaunchShape {
  int64_t blocks = 0;
  int threads = 0;
  int shared_bytes = 0;
  int cluster = 1;
};

// Row-major, with contiguous rows.
struct Matrix {
  void* data = nullptr;
  abi::Element element = abi::Element::kF32;
  int64_t rows = 0;
  int64_t columns = 0;
  int64_t pitch = 0;  // In elements.
  // Only for a tensor map: above 0, it is a stack of this many matrices.
  int64_t layers = 0;
  int64_t layer_pitch = 0;

  bool operator==(const Matrix&) const = default;
};

// out = a b + bias, or out += a b, with sums in fp32 (fp64 for fp64 operands).
struct Product {
  Matrix a;
  bool transpose_a = false;
  Matrix b;
  bool transpose_b = false;
  Matrix out;
  bool add = false;
  const float* bias = nullptr;     // One for each column of `out`.
  const float* scalars = nullptr;  // If given, {a factor for a b, 0, 1} on the device.
  bool allow_tf32 = false;
  void* scratch = nullptr;
  size_t scratch_bytes = 0;
};

inline constexpr size_t kProductScratchBytes = size_t{3} << 20;
// The CPU multiplies by a transposed matrix this many rows at a time. So chunks of any multiple of
// it give the BLAS the same calls, and the logits the same bits.
inline constexpr int kHostLogitRows = 256;

struct DeviceInfo {
  std::string model;
  Target target;
  int multiprocessors = 1;
  size_t default_workspace_limit = 0;
  size_t cache_bytes = 0;  // Of a GPU's L2.
};

// Names the share of a GPU that a stream runs on: a green context, or by default the whole card.
struct Partition {
  const void* green_context = nullptr;
  uint64_t context_id = 0;  // A later green context may get the same address.

  bool is_whole() const { return green_context == nullptr; }
  bool operator==(const Partition&) const = default;

  template <typename Hash>
  friend Hash AbslHashValue(Hash hash, const Partition& self) {  // NOLINT(*-identifier-naming)
    return Hash::combine(std::move(hash), self.green_context, self.context_id);
  }
};

// Times the work on one stream, without waiting for it between marks.
class Stopwatch {
 public:
  virtual ~Stopwatch() = default;
  virtual absl::Status mark() = 0;
  // Whether the stream has passed the last mark.
  virtual bool finished() = 0;
  // The seconds from each mark to the next. Waits for the last.
  virtual absl::StatusOr<std::vector<double>> laps() = 0;
};

// Thread-safe, and lives as long as the process. Work is queued on `stream` in order; the CPU does
// it at once. Call everything but `info` and `compiler` from inside `enter`.
class Device {
 public:
  virtual ~Device() = default;

  virtual const DeviceInfo& info() const = 0;
  virtual const Compiler& compiler() const = 0;

  // Runs `body` in the stream's context, and leaves the caller's as it was.
  virtual absl::Status enter(Stream stream, absl::FunctionRef<absl::Status()> body) = 0;

  // Kernels are never unloaded, since a captured graph may hold them.
  virtual absl::StatusOr<std::vector<KernelHandle>> load(const std::string& binary,
                                                         std::span<const char* const> names,
                                                         int shared_bytes) = 0;
  virtual absl::Status launch(KernelHandle kernel, const LaunchShape& shape, const void* args,
                              Stream stream) = 0;

  virtual Partition partition(Stream stream) = 0;
  // How many clusters of this shape the stream's partition can run at once, which may be none. It
  // is 1 for a shape with no clusters.
  virtual int clusters_at_once(KernelHandle kernel, const LaunchShape& shape, Stream stream) = 0;

  // Loads the matrix library now, so that `multiply` need not.
  virtual absl::Status prepare_products() = 0;
  virtual absl::Status multiply(const Product& product, Stream stream) = 0;

  // For boxes of `box_rows` rows, abi::kBoxSide wide.
  virtual absl::Status encode_tensor_map(const Matrix& matrix, int box_rows,
                                         abi::TensorMap& map) = 0;

  virtual absl::StatusOr<void*> allocate(size_t bytes, Stream stream) = 0;
  virtual absl::Status release(void* memory, Stream stream) = 0;
  // Either side may be host memory.
  virtual absl::Status copy(void* destination, const void* source, size_t bytes, Stream stream) = 0;
  virtual absl::Status fill(void* destination, uint8_t byte, size_t bytes, Stream stream) = 0;
  virtual absl::Status synchronize(Stream stream) = 0;
  virtual bool is_capturing(Stream stream) = 0;

  virtual std::unique_ptr<Stopwatch> stopwatch(Stream stream) = 0;

  // Runs `body` with a stream of its own, on which it may wait without upsetting any capture.
  // Afterwards that work is done, and the memory that it released is the application's again.
  virtual absl::Status aside(absl::FunctionRef<absl::Status(Stream)> body) = 0;

  // The seconds that the work which `body` queues takes. Waits for it.
  absl::StatusOr<double> time(Stream stream, absl::FunctionRef<absl::Status()> body);
};

}  // namespace grpojit::jit
