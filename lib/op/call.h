// All that the runtime, the tuner, prewarming and the C ABI know of an operation.
#pragma once

#include <memory>

#include "grpojit/prewarm.h"
#include "lib/op/queue.h"
#include "lib/op/stand_in.h"

namespace grpojit::op {

// What the caller and the runtime allow a plan.
struct Constraints {
  size_t limit = SIZE_MAX;  // On the workspace and the saved state together.
  // The sizes of the buffers that the caller has already made.
  size_t workspace = SIZE_MAX;
  size_t saved = SIZE_MAX;
  Route route = Route::kAuto;
  bool may_fuse = true;
  bool allow_tf32 = false;

  bool operator==(const Constraints&) const = default;
};

// A saved state of `fixed_bytes + bytes_per_token * tokens` serves what the planner chooses to
// save, for any number of tokens in the range.
struct SavedBound {
  int64_t min_tokens = 0;
  int64_t max_tokens = INT32_MAX;
  size_t fixed_bytes = 0;
  size_t bytes_per_token = 0;
};

// A call whose arguments have been checked.
class Call {
 public:
  virtual ~Call() = default;

  // Pure arithmetic: it reads no tensor, and needs no device.
  virtual absl::StatusOr<Plan> plan(const jit::DeviceInfo& device,
                                    const Constraints& constraints) const = 0;
  // Whether `plan` would come out the same for this call, under its constraints.
  virtual bool is_like(const Plan& plan) const = 0;
  // The steps of this call with the choices of a plan for a larger one, or why there are none.
  virtual absl::StatusOr<Plan> fit(const Plan& larger, const jit::DeviceInfo& device) const = 0;

  // The rest have defaults for an operation that keeps nothing, and has nothing to tune.
  virtual int tokens() const { return 0; }
  virtual absl::Status walk(const Run& run) const;
  virtual const Buffer* saved_state() const { return nullptr; }
  virtual absl::StatusOr<SavedBound> bound_saved_state(const jit::DeviceInfo& /*device*/,
                                                       const Constraints& /*constraints*/) const {
    return SavedBound{};
  }
  // What a manifest needs for a prewarm to cover this call, if not every prewarm does.
  virtual std::optional<PrewarmProblem> model() const { return std::nullopt; }
  virtual absl::StatusOr<std::unique_ptr<StandIn>> stand_in(
      const Plan& /*plan*/, Scale /*scale*/, const jit::DeviceInfo& /*device*/) const {
    return absl::UnimplementedError("the operation has no stand-in to tune on");
  }
  // If the call could take the fused route: one whose timings say whether it should.
  virtual std::unique_ptr<Call> fused_trial(const Target& /*target*/) const { return nullptr; }
};

// Queues a whole call. Call it inside the device's `enter`.
absl::Status execute(const Call& call, const Plan& plan, const KernelSet& kernels,
                     jit::Device& device, const Launch& launch);

}  // namespace grpojit::op
