#include "lib/op/resources.h"

#include <absl/strings/numbers.h>
#include <absl/strings/str_split.h>

#include <string_view>

namespace grpojit::op {
namespace {

// The number just before `unit` in `line`, or 0.
int number_before(const std::string& line, std::string_view unit) {
  const size_t end = line.find(unit);
  if (end == std::string::npos || end == 0) return 0;
  const size_t begin = line.find_last_not_of("0123456789", end - 1) + 1;
  int value = 0;
  return absl::SimpleAtoi(line.substr(begin, end - begin), &value) ? value : 0;
}

}  // namespace

std::vector<KernelResources> parse_resources(const std::string& log) {
  std::vector<KernelResources> kernels;
  for (const std::string& line : std::vector<std::string>(absl::StrSplit(log, '\n'))) {
    if (line.find("Compiling entry function '") != std::string::npos) {
      kernels.push_back({std::vector<std::string>(absl::StrSplit(line, '\'')).at(1)});
    }
    if (kernels.empty()) continue;
    KernelResources& kernel = kernels.back();
    kernel.registers += number_before(line, " registers");
    kernel.spill_bytes +=
        number_before(line, " bytes spill stores") + number_before(line, " bytes spill loads");
    kernel.stack_bytes += number_before(line, " bytes stack frame");
    kernel.static_shared_bytes += number_before(line, " bytes smem");
  }
  return kernels;
}

}  // namespace grpojit::op
