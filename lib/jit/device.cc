#include "lib/jit/device.h"

#include "lib/base/errors.h"

namespace grpojit::jit {

absl::StatusOr<double> Device::time(Stream stream, absl::FunctionRef<absl::Status()> body) {
  const std::unique_ptr<Stopwatch> watch = stopwatch(stream);
  GRPOJIT_RETURN_IF_ERROR(watch->mark());
  GRPOJIT_RETURN_IF_ERROR(body());
  GRPOJIT_RETURN_IF_ERROR(watch->mark());
  GRPOJIT_ASSIGN_OR_RETURN(const std::vector<double> laps, watch->laps());
  return laps.front();
}

}  // namespace grpojit::jit
