#pragma once

#include "templates/device/portability.h"

// Defines the kernel `name`, whose body sees `args` and `team`.
#define GRPOJIT_KERNEL(name, Args)                             \
  static void name##_body(const Args& args, Team team);        \
  extern "C" void name(const void* args, i64 block) {          \
    name##_body(*static_cast<const Args*>(args), Team{block}); \
  }                                                            \
  static void name##_body(const Args& args, [[maybe_unused]] Team team)

#define GRPOJIT_TEAM_SHARED

namespace grpojit::kernel {

struct Team {
  static constexpr int kSize = 1;

  i64 block_index;

  int block() const { return static_cast<int>(block_index); }
  int rank() const { return 0; }
  void sync() const {}

  template <typename T, typename Combine>
  T reduce(T value, Combine /*combine*/) const {
    return value;
  }
  template <typename T>
  T sum(T value) const {
    return value;
  }
  template <typename T>
  T minimum(T value) const {
    return value;
  }
  int exclusive_sum(int value, int& total) const {
    total = value;
    return 0;
  }
};

}  // namespace grpojit::kernel
