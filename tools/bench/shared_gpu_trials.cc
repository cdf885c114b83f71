// Trials on a GPU that the call does not have to itself.

#include "lib/cuda/green_context.h"
#include "tools/bench/trials.h"
#include "tools/case/crowding.h"

namespace grpojit::tools {
namespace {

Prepare crowded(const Prepare& prepare, int held) {
  return [=](Workload& workload, Engine& engine, jit::Device& device) -> absl::StatusOr<Prepared> {
    GRPOJIT_ASSIGN_OR_RETURN(Prepared prepared, prepare(workload, engine, device));
    // The matrix library loads its kernels on their first use.
    GRPOJIT_RETURN_IF_ERROR(prepared.run());
    prepared.run = [run = prepared.run, held, &engine, &device] {
      return while_crowded(engine.kernel_cache(), device, held, run);
    };
    return prepared;
  };
}

Prepare in_green_context(const Prepare& prepare) {
  return [=](Workload& workload, Engine& engine, jit::Device& device) -> absl::StatusOr<Prepared> {
    GRPOJIT_ASSIGN_OR_RETURN(Prepared prepared, prepare(workload, engine, device));
    GRPOJIT_ASSIGN_OR_RETURN(const cuda::GreenContext green,
                             cuda::make_green_context(device.info(), cuda::Share::kMost));
    // The clock runs on the whole card's default stream, which is not the green context's.
    prepared.run = [run = prepared.run, green, &device] {
      GRPOJIT_RETURN_IF_ERROR(device.synchronize(nullptr));
      return device.enter(green.stream, [&] {
        GRPOJIT_RETURN_IF_ERROR(run());
        return device.synchronize(nullptr);
      });
    };
    return prepared;
  };
}

}  // namespace

std::vector<Trial> shared_gpu_trials(const Trial& alone) {
  std::vector<Trial> trials;
  for (const int held : {1, 8, 16}) {
    const Floor floor{alone.floor.name, crowded(alone.floor.prepare, held)};
    trials.push_back({concat("crowded-", held), crowded(alone.prepare, held), floor, 1.10});
  }
  const Floor whole{"whole card", alone.prepare};
  if (cuda::has_green_contexts())
    trials.push_back({"green-context", in_green_context(alone.prepare), whole, 1.20});
  return trials;
}

}  // namespace grpojit::tools
