// A libcuda.so.1 for machines with no GPU. It plays an H100 that runs no kernel, and notes what a
// real driver would refuse. $FAKE_DRIVER_VERSION (as in 12080), $FAKE_DRIVER_CAPABILITY (as in 100)
// and $FAKE_DRIVER_LACKS (a function's name) make it another.
#pragma once

#include <cuda.h>

#include <cstdint>
#include <functional>
#include <map>
#include <string>
#include <vector>

namespace grpojit::test {

struct FakeDriver {
  std::map<std::string, int> calls;
  std::vector<std::string> violations;
  size_t free_bytes = SIZE_MAX;
  size_t peak_bytes = 0;    // The most that was allocated at one time.
  size_t pooled_bytes = 0;  // Released, and not yet given back by a trim.
  CUstream capturing = nullptr;
  bool busy = false;  // While this is set, no event has been reached.
  // While this is set, new streams are those of a green context that has no larger clusters.
  int green_cluster = 0;
  // The seconds that a launch takes.
  std::function<double(const std::string& kernel, const CUlaunchConfig&)> on_launch;
};

}  // namespace grpojit::test

// Touch it only while no call is under way.
extern "C" __attribute__((visibility("default"))) grpojit::test::FakeDriver* fake_driver();
