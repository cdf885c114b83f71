// A checked call of a divergence. Its student is a call of the head's.
#pragma once

#include "lib/head/call.h"
#include "templates/distill/args.h"

namespace grpojit::distill {

// What a saved state holds. It always has each row's results.
enum class Held : uint8_t { kNothing, kResults, kGradient };

// All of a call that its plan depends on.
struct Request {
  head::Problem problem;  // The student's.
  head::Shape shape;
  int teacher_hidden = 0;
  DType teacher_dtype = DType::kFloat32;
  bool teacher_bias = false;
  bool has_targets = false;
  Held held = Held::kNothing;  // By a backward's state.

  bool operator==(const Request&) const = default;
};

struct Call final : op::Call {
  absl::StatusOr<op::Plan> plan(const jit::DeviceInfo& device,
                                const op::Constraints& constraints) const override;
  bool is_like(const op::Plan& plan) const override;
  absl::StatusOr<op::Plan> fit(const op::Plan& larger,
                               const jit::DeviceInfo& device) const override;
  int tokens() const override { return request.shape.tokens; }
  absl::Status walk(const op::Run& run) const override;
  const Buffer* saved_state() const override { return student.saved_state(); }
  absl::StatusOr<op::SavedBound> bound_saved_state(
      const jit::DeviceInfo& device, const op::Constraints& constraints) const override;

  // Ties a saved state to the calls that it serves.
  uint64_t fingerprint() const;

  head::Call student;  // It has the teacher's tensors too.
  Request request;
  abi::Divergence divergence{};
  abi::SideLogits sides[abi::kSides]{};
};

// The words of `SavedState::contents`. The head's first word is never this large.
enum SavedWord : uint8_t { kHeldWord, kFingerprintWord };
inline constexpr uint64_t kHeldMark = 0x100;

}  // namespace grpojit::distill
