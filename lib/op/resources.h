#pragma once

#include <string>
#include <vector>

namespace grpojit::op {

struct KernelResources {
  std::string name;
  int registers = 0;
  int spill_bytes = 0;  // Stored and loaded.
  int stack_bytes = 0;
  int static_shared_bytes = 0;
};

// From the log of a compile with a listing.
std::vector<KernelResources> parse_resources(const std::string& log);

}  // namespace grpojit::op
