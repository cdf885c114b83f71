// An operation's entry in the list of lib/registry.
#pragma once

#include "lib/op/call.h"
#include "lib/schema/arguments.h"
#include "lib/schema/settings.h"

namespace grpojit::op {

// What follows from an operation's public struct of arguments.
struct Signature {
  Operation id;
  TensorUse tensors;
  std::array<bool, 7> setting_groups;  // By `SettingGroup`.
  bool has_saved_state;
  void (*flatten)(const void* args, Arguments& flat);
};

template <typename Args>
constexpr Signature signature_of() {
  constexpr bool kTransform = requires { &Args::transform; };
  constexpr bool kObjective = requires { &Args::objective; };
  constexpr bool kSampling = requires { &Args::sampling; };
  constexpr bool kHead = requires { &Args::head; };
  constexpr bool kAttention = requires { &Args::attention; };
  constexpr bool kDistillation = requires { &Args::distillation; };
  constexpr bool kSaved = requires { &Args::saved; };
  return {.id = Args::kOperation,
          .tensors = tensors_of<Args>(),
          .setting_groups = {kTransform, kObjective, std::is_same_v<Args, GroupAdvantagesArgs>,
                             kSampling, kHead && !kSampling && !kDistillation, kAttention,
                             kDistillation},
          .has_saved_state = kSaved,
          .flatten = flatten<Args>};
}

template <typename Args>
inline constexpr Signature kSignatureOf = signature_of<Args>();

// A plan needs no data, so its tensors may have null pointers.
enum class Purpose : uint8_t { kPlan, kRun };

using CheckedCall = absl::StatusOr<std::unique_ptr<Call>>;
using AddModule = absl::FunctionRef<void(Family family, const Problem& problem)>;

struct Descriptor {
  const char* name;
  Signature signature;
  TensorSet required;
  CheckedCall (*check)(const Descriptor& self, const Arguments& args, Purpose purpose);
  // Adds every family that a call for one of these models may launch.
  void (*prewarm)(std::span<const PrewarmProblem> models, const Target& target, AddModule add);
};

}  // namespace grpojit::op
