// Where the fused route has never run on hardware of ours, it stays closed until a self-test has
// passed it on that device model. It is then taken if asked for, or if it wins a timing.
#pragma once

#include "lib/tune/tuner.h"

namespace grpojit {

// Whether the fused route passed or won. Empty if the record cannot be read.
std::optional<bool> decode_gate_record(std::string_view payload);

// Thread-safe.
class FusedGate {
 public:
  FusedGate(Tuner& tuner, cache::Store& store, Telemetry& telemetry, bool trusts_all)
      : tuner_(tuner), store_(store), telemetry_(telemetry), trusts_all_(trusts_all) {}

  struct Verdict {
    bool may_fuse;
    bool settled = true;  // Whether the same question will always get it.
  };

  // Call it inside the device's `enter`.
  Verdict decide(const op::Call& call, const op::Constraints& constraints, Autotune autotune,
                 jit::Device& device, jit::Stream stream);

  // It holds for these very kernels, so a new release must be tested again.
  absl::Status record_self_test(const jit::Device& device, bool passed);

 private:
  std::optional<bool> stored(const std::string& subject);
  absl::Status store(const std::string& subject, bool fused);
  absl::StatusOr<bool> is_faster(const op::Call& trial, op::Constraints constraints,
                                 jit::Device& device, jit::Stream stream);

  Tuner& tuner_;
  cache::Store& store_;
  Telemetry& telemetry_;
  bool trusts_all_;
  jit::OnceMap<std::string, bool> answers_;  // By subject.
};

}  // namespace grpojit
