// The modules of Hopper's route, and what is compiled into them.
#pragma once

#include "lib/op/descriptor.h"
#include "templates/attention/sm90/args.h"

namespace grpojit::attention {

struct HopperProblem {
  DType dtype = DType::kBFloat16;
  int head_size = 0;
  int value_size = 0;
  bool windowed = false;
  bool capped = false;
  // Whether the backward may take one pass, which sums the queries' gradient in any order.
  bool one_pass = false;

  bool has_kernels() const;
  // Registers then hold only one gradient at a time.
  bool is_wide() const { return head_size > 128; }
  std::vector<op::Family> families(bool backward) const;
  op::Problem erased(std::string_view call) const;

  bool operator==(const HopperProblem&) const = default;
};

namespace hopper {

extern const op::FamilyInfo kForward, kEnds, kAll, kKeys, kValues, kQueries;

using Kernel = op::Kernel<abi::HopperAttentionArgs>;
inline constexpr Kernel kAttend{kForward};
inline constexpr Kernel kPrepareBackward{kEnds, 0};
inline constexpr Kernel kFinishBackward{kEnds, 1};
inline constexpr Kernel kDifferentiateAll{kAll};
inline constexpr Kernel kDifferentiateKeys{kKeys};
inline constexpr Kernel kDifferentiateValues{kValues};
inline constexpr Kernel kDifferentiateQueries{kQueries};

}  // namespace hopper

void prewarm_hopper(const PrewarmProblem& model, op::AddModule add);

}  // namespace grpojit::attention
