// Explicit plans: pay for compiling and planning once, then only launch.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <type_traits>

#include "grpojit/export.h"
#include "grpojit/operations.h"
#include "grpojit/status.h"
#include "grpojit/tensor.h"

namespace grpojit {

// How a call is computed. docs/architecture.md describes each.
enum class Route : int32_t {
  kAuto = 0,          // The fastest that fits `workspace_limit`.
  kDirect = 1,        // The operations that have no matrix product.
  kFused = 2,         // Three products with fused epilogues; Hopper, bf16.
  kLean = 3,          // Four or five such products, in little memory.
  kPortable = 4,      // Three products by cuBLASLt or the CPU's BLAS.
  kPortableLean = 5,  // Four or five of those, in little memory.
  kSparse = 6,        // Under a support: only its rows of the weight are read.
};

GRPOJIT_API std::string_view route_name(Route route);

// Where a call's kernel configs come from. No choice of config changes a bit of any result.
enum class Autotune : int32_t {
  // The cache's record; without one, they are timed now and recorded. If `workspace_limit` has no
  // room for that, they are timed as under `kBackground`.
  kOn = 0,
  kCached = 1,  // The cache's record; without one, the best guess.
  kOff = 2,     // The best guess.
  // The cache's record; without one, the best guess runs at once, and the one-call forms try the
  // others over later calls. A `Plan` keeps the best that were known when it was made.
  kBackground = 3,
};

struct PlanOptions {
  Device device;
  // Bounds the workspace plus the saved state, in bytes. The default is a tenth of a GPU's
  // memory, and 1 GiB on the CPU.
  std::optional<size_t> workspace_limit;
  Route route = Route::kAuto;        // Only the linear operations have a choice.
  bool allow_tf32 = false;           // Lets a GPU round fp32 operands to TF32.
  std::optional<Autotune> autotune;  // Overrides the runtime's.
  // For `Runtime::plan` alone: a tuning first waits for this stream, and none starts while it is
  // being captured.
  void* stream = nullptr;
};

struct Launch {
  void* stream = nullptr;  // A CUstream or cudaStream_t. CPU calls finish before they return.
  Buffer workspace;        // Needed until the call's work on `stream` is done.
};

// A reference to the arguments of any operation.
class ArgsRef {
 public:
  template <typename Args>
    requires std::is_same_v<decltype(Args::kOperation), const Operation>
  ArgsRef(const Args& args) : operation_(Args::kOperation), address_(&args) {}

  Operation operation() const { return operation_; }
  const void* address() const { return address_; }  // Of the operation's struct.

 private:
  Operation operation_;
  const void* address_;
};

// Loaded kernels and a workspace size, for calls like the one that was planned with up to as many
// tokens. Immutable, thread-safe and cheap to copy. It may outlive its `Runtime`.
class GRPOJIT_API Plan {
 public:
  // Compiles and tunes nothing, and allocates no device memory. Calls that overlap in time need
  // separate workspaces.
  Status run(ArgsRef args, const Launch& launch) const;

  size_t workspace_bytes() const;
  size_t saved_bytes() const;      // The size of `SavedState::buffer`; 0 if none is used.
  size_t workspace_limit() const;  // The one that it was planned under.
  int64_t max_tokens() const;
  Route route() const;
  std::string explain() const;  // The route and its chunk sizes, and why they were chosen.

  struct State;
  explicit Plan(std::shared_ptr<const State> state) : state_(std::move(state)) {}

 private:
  std::shared_ptr<const State> state_;
};

}  // namespace grpojit
