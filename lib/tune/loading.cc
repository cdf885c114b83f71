#include "lib/tune/loading.h"

#include "lib/jit/parallel.h"
#include "lib/op/scratch.h"

namespace grpojit::tune {

FamilyConfigs configs_to_tune(const Request& request, const std::vector<op::Family>& families) {
  FamilyConfigs wanted;
  for (const op::Family family : families) {
    for (const op::Config& config : configs_for(request, family))
      wanted.emplace_back(family, config);
  }
  wanted.emplace_back(op::kScratchFamily, configs_for(request, op::kScratchFamily).front());
  return wanted;
}

std::vector<absl::StatusOr<op::LoadedFamily>> load_all(const Request& request,
                                                       const FamilyConfigs& wanted,
                                                       jit::KernelCache& cache) {
  jit::Device& device = request.device;
  std::vector<absl::StatusOr<op::LoadedFamily>> loaded(wanted.size());
  jit::run_jobs(wanted.size(), jit::available_processors(), [&](size_t i) {
    const absl::Status entered = device.enter(request.launch.stream, [&] {
      loaded[i] =
          load_family(wanted[i].first, request.plan.problem, wanted[i].second, cache, device);
      return absl::OkStatus();
    });
    if (!entered.ok()) loaded[i] = entered;
  });
  // Only the caller's thread can ask this, since a default stream is that of its current context.
  for (size_t i = 0; i < wanted.size(); ++i) {
    if (!loaded[i].ok()) continue;
    const int cluster = wanted[i].second.cluster;
    const jit::LaunchShape one{cluster, loaded[i]->threads, loaded[i]->shared_bytes, cluster};
    if (device.clusters_at_once(loaded[i]->kernels.front(), one, request.launch.stream) > 0)
      continue;
    loaded[i] =
        absl::FailedPreconditionError(concat("the stream's share of the GPU cannot run ",
                                             wanted[i].first->name, " in clusters of ", cluster));
  }
  return loaded;
}

absl::StatusOr<op::LoadedFamily> or_another_config(absl::StatusOr<op::LoadedFamily> first_choice,
                                                   const Request& request, op::Family family,
                                                   jit::KernelCache& cache) {
  const auto is_final = [](const absl::Status& status) {
    return !absl::IsNotFound(status) && !absl::IsFailedPrecondition(status);
  };
  if (is_final(first_choice.status())) return first_choice;
  for (const op::Config& config : configs_for(request, family)) {
    auto other = load_all(request, {{family, config}}, cache).front();
    if (is_final(other.status())) return other;
  }
  return first_choice;
}

std::vector<Contest> load_contests(const Request& request, const std::vector<op::Family>& families,
                                   jit::KernelCache& cache) {
  const FamilyConfigs wanted = configs_to_tune(request, families);
  const auto loaded = load_all(request, wanted, cache);
  std::vector<Contest> contests;
  for (size_t i = 0; i < wanted.size(); ++i) {
    if (contests.empty() || contests.back().family != wanted[i].first)
      contests.push_back({wanted[i].first});
    if (loaded[i].ok()) contests.back().candidates.push_back({*loaded[i]});
  }
  std::erase_if(contests, [](const Contest& contest) { return contest.candidates.size() < 2; });
  return contests;
}

}  // namespace grpojit::tune
