// A family is one module of kernels and the ways to build it. Its functions are pure, so the
// runtime, the tools and the tests all use them, with or without a device.
#pragma once

#include <any>
#include <array>
#include <span>
#include <vector>

#include "grpojit/plan.h"
#include "lib/base/errors.h"
#include "lib/jit/kernel_cache.h"
#include "lib/op/config.h"

namespace grpojit::op {

// The part of a call that is compiled in.
struct Problem {
  std::string text;    // It names all of it, so that two problems with one text are the same.
  std::string sizes;   // What of that bears on a kernel's speed. Tuning records are filed under it.
  std::any constants;  // The operation's own struct, which only its families read.
};

class SourceBuilder;

struct FamilyInfo {
  std::string_view name;
  std::span<const char* const> kernels;
  // The legal configs, best guess first.
  std::vector<Config> (*configs)(const Problem& problem, const Target& target);
  // The source is what this adds, and then the headers.
  void (*define)(SourceBuilder& source) = nullptr;
  std::array<const char*, 6> headers{};
  // Text that sets a tuning record apart, where the kernels work in more than one way.
  const char* (*variant)(const Problem& problem, Route route) = nullptr;
};

// Refers to a constant `FamilyInfo`.
class Family {
 public:
  constexpr Family() = default;
  constexpr Family(const FamilyInfo& info) : info_(&info) {}

  constexpr const FamilyInfo* operator->() const { return info_; }
  auto operator<=>(const Family&) const = default;

 private:
  const FamilyInfo* info_ = nullptr;
};

template <typename Args>
struct Kernel {
  Family family;
  int index = 0;  // Among the family's `kernels`.
};

// The `configs` of a family with nothing worth tuning.
template <int kThreads, int kBlocks = 1>
std::vector<Config> one_config(const Problem& /*problem*/, const Target& target) {
  return {target.is_gpu ? Config{.threads = kThreads, .blocks = kBlocks} : Config{}};
}

struct Specialisation {
  jit::ModuleSource source;
  int threads = 0;
};

// Fails, listing the choices, unless `config` is one of them.
absl::Status check_config(Family family, const Problem& problem, const Target& target,
                          const Config& config);

// The source holds only the parts of `problem` that the family uses.
Specialisation specialise(Family family, const Problem& problem, const Target& target,
                          const Config& config);

}  // namespace grpojit::op
