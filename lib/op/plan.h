// A plan is data: the values that a call keeps in memory, and the steps that read and write them.
// An operation's planner makes every choice, and running the plan only walks its steps.
#pragma once

#include "lib/jit/device.h"
#include "lib/op/family.h"

namespace grpojit::op {

enum Space : uint8_t {
  kWorkspace,
  kSavedState,
  kLentOutput,  // An output of the caller's, which is free memory until it is written.
  kSpaces
};

// A matrix in one of the spaces. Without a pitch it is absent.
struct Region {
  Space space = kWorkspace;
  int64_t offset = 0;
  int64_t rows = 0;
  int64_t columns = 0;
  int64_t pitch = 0;  // In bytes.
  abi::Element element = abi::Element::kF32;

  int64_t bytes() const { return rows * pitch; }
};

// Whether a value is there before the first step, and must still be after the last.
enum Lifetime : uint8_t { kTemporary = 0, kInput = 1, kOutput = 2, kThroughout = kInput | kOutput };

// One content of a region. Memory that is used again gets a new value.
struct Value {
  std::string_view name;
  Region region;
  Lifetime lifetime = kTemporary;
};

inline constexpr int kNoValue = -1;

enum class Access : uint8_t {
  kRead,
  kWrite,
  kUpdate,  // Reads and writes.
  kBuild,   // Each such step adds to it or fills a part, over all the loops around them.
};

inline constexpr int kMostRoles = 16;

// A step can reach only the values that it lists, each under a role that its operation defines.
struct Use {
  uint8_t role;
  Access access;
  int value;
  // The most of it that the step touches.
  int64_t rows = 0;
  int64_t columns = 0;
};

class Queue;

struct Action {
  const char* name;
  void (*run)(Queue& queue);
};

struct Step {
  Action action;
  std::vector<Use> uses;
  // A range, and the size of its parts. The action says what of.
  int first = 0;
  int count = 0;
  int part = 0;
  int body = 0;  // Above 0 it is a loop, whose action repeats this many steps that follow it.
};

struct Plan {
  const char* operation = "";
  Route route = Route::kDirect;
  std::array<size_t, kSpaces> bytes{};
  std::vector<Value> values;
  std::vector<Step> steps;

  Problem problem;
  std::vector<Family> families;  // That any call of this problem may launch on this route.
  bool uses_library = false;     // For GEMMs.
  int tokens = 0;
  int tokens_at_once = 0;  // That go through the heavy kernels together.

  std::any choices;  // The operation's own record of what it planned.
  std::string (*explain)(const Plan& plan, const jit::DeviceInfo& device) = nullptr;
};

// Proves that every value fits its space and is written before it is read, that no two share memory
// while both are needed, and that all of a lent output is written. It needs no device.
absl::Status check_plan(const Plan& plan);

}  // namespace grpojit::op
