// What the library knows of an operation. Each has a file of its own that defines one of these.
#pragma once

#include <vector>

#include "lib/head/pipeline.h"
#include "lib/head/planner.h"
#include "lib/schema/arguments.h"
#include "lib/schema/settings.h"

namespace grpojit::ops {

class CallChecker;

// What follows from an operation's public struct of arguments.
struct Signature {
  TensorUse tensors;
  std::array<bool, 5> setting_groups;  // By `SettingGroup`.
  bool has_saved_state;
  void (*flatten)(const void* args, Arguments& flat);
};

template <typename Args>
constexpr Signature signature_of() {
  constexpr bool kTransform = requires { &Args::transform; };
  constexpr bool kObjective = requires { &Args::objective; };
  constexpr bool kSampling = requires { &Args::sampling; };
  constexpr bool kHead = requires { &Args::head; };
  constexpr bool kSaved = requires { &Args::saved; };
  return {.tensors = tensors_of<Args>(),
          .setting_groups = {kTransform, kObjective, std::is_same_v<Args, GroupAdvantagesArgs>,
                             kSampling, kHead && !kSampling},
          .has_saved_state = kSaved,
          .flatten = flatten<Args>};
}

template <typename Args>
inline constexpr Signature kSignatureOf = signature_of<Args>();

struct Descriptor {
  OperationKind kind;
  Signature signature;
  TensorSet required;
  // Checks the arguments, and fills in the call.
  void (*check)(CallChecker& checker);
  decltype(head::plan_direct)* plan;
  decltype(head::token_families)* families;
  void (*run)(head::Steps& steps);
};

// The `families` of an operation that is one kernel.
template <kernels::Family kFamily>
std::vector<kernels::Family> only_family(const Problem& /*problem*/, const Target& /*target*/,
                                         Route /*route*/) {
  return {kFamily};
}

}  // namespace grpojit::ops
