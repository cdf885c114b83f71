#include "lib/tune/kernel_chooser.h"

#include <absl/strings/str_format.h>

#include "lib/jit/parallel.h"
#include "lib/tune/record.h"
#include "lib/tune/scratch_call.h"

namespace grpojit {
namespace {

using kernels::Config;
using kernels::Family;
using Request = KernelChooser::Request;
using Clock = std::chrono::steady_clock;

int bucket_for(const Request& request) {
  return tune::bucket_of(tune::rows_at_once(request.call, request.schedule));
}

std::string subject_for(const Request& request, Family family) {
  return tune::subject_of(family, request.call.problem, request.schedule.route, bucket_for(request),
                          request.device.info());
}

std::vector<Config> configs_for(const Request& request, Family family) {
  return configs_of(family, request.call.problem, request.device.info().target);
}

// Fails with FailedPrecondition if the stream's partition is too small for the config's clusters.
// Only the caller's thread can ask, since a default stream is that of its current context.
absl::StatusOr<kernels::LoadedFamily> if_launchable(const Request& request, Family family,
                                                    absl::StatusOr<kernels::LoadedFamily> found) {
  GRPOJIT_ASSIGN_OR_RETURN(kernels::LoadedFamily loaded, std::move(found));
  const Config& config = loaded.config;
  const jit::LaunchShape one{config.cluster, loaded.threads, loaded.shared_bytes, config.cluster};
  if (request.device.can_launch(loaded.kernels.front(), one, request.stream)) return loaded;
  return absl::FailedPreconditionError(concat("the stream's share of the GPU cannot run ",
                                              name_of(family), " in clusters of ", config.cluster));
}

// A record may have outlived its winner's binary, or be for a larger share of the GPU.
bool another_config_may_do(const absl::Status& failure) {
  return absl::IsNotFound(failure) || absl::IsFailedPrecondition(failure);
}

// Compiles and loads them in parallel.
std::vector<absl::StatusOr<kernels::LoadedFamily>> load_all(
    const Request& request, jit::KernelCache& cache,
    const std::vector<std::pair<Family, Config>>& wanted) {
  std::vector<absl::StatusOr<kernels::LoadedFamily>> loaded(wanted.size());
  jit::run_jobs(wanted.size(), jit::available_processors(), [&](size_t i) {
    const absl::Status entered = request.device.enter(request.stream, [&] {
      loaded[i] = load_family(wanted[i].first, request.call.problem, wanted[i].second, cache,
                              request.device);
      return absl::OkStatus();
    });
    if (!entered.ok()) loaded[i] = entered;
  });
  for (size_t i = 0; i < wanted.size(); ++i)
    loaded[i] = if_launchable(request, wanted[i].first, std::move(loaded[i]));
  return loaded;
}

// Two tunings on one device would time each other.
std::mutex& tuning_lock(const jit::Device& device) {
  static auto* const kLocks = new jit::OnceMap<const jit::Device*, std::unique_ptr<std::mutex>>;
  return ***kLocks->get(&device, [] { return std::make_unique<std::mutex>(); });
}

}  // namespace

absl::StatusOr<KernelChooser::Choice> KernelChooser::choose(const Request& request) {
  const jit::Partition partition = request.device.partition(request.stream);
  // Records are of the whole card, so a partition reads them and makes none.
  const Autotune wanted = request.autotune == Autotune::kOn && !partition.is_whole()
                              ? Autotune::kCached
                              : request.autotune;
  const auto key_for = [&](Autotune autotune) {
    return Key{request.call.problem,
               request.schedule.route,
               autotune == Autotune::kOff ? 0 : bucket_for(request),
               autotune,
               &request.device,
               partition};
  };
  Request taken = request;
  taken.autotune = wanted;
  if (wanted != Autotune::kOff && sets_.find(key_for(Autotune::kOn)) != nullptr) {
    taken.autotune = Autotune::kOn;
  } else if (wanted == Autotune::kOn &&
             (request.call.shape.tokens == 0 || request.device.is_capturing(request.stream))) {
    taken.autotune = Autotune::kCached;
  }
  bool was_loaded = true;
  GRPOJIT_ASSIGN_OR_RETURN(const SharedKernels* kernels, sets_.get(key_for(taken.autotune), [&] {
    was_loaded = false;
    return load(taken);
  }));
  if (was_loaded) ++telemetry_.calls()->memory_hits;
  return Choice{kernels, wanted != Autotune::kOn || taken.autotune == Autotune::kOn};
}

std::optional<Config> KernelChooser::find_record(const Request& request, Family family) {
  const std::string subject = subject_for(request, family);
  std::optional<Config> config;
  if (const Config* won = winners_.find(subject)) {
    config = *won;
  } else if (!hooks_.ignore_stored_records) {
    store_.find(tune::record_key(subject), [&](const cache::Entry& entry) {
      // A record of other kernels is better than none, but worth replacing.
      if (request.autotune != Autotune::kCached && entry.producer != jit::templates_digest())
        return false;
      const absl::StatusOr<Config> stored = tune::decode_record(entry.payload);
      if (stored.ok() && std::ranges::count(configs_for(request, family), *stored) > 0)
        config = *stored;
      return config.has_value();
    });
  }
  return config;
}

std::optional<Config> KernelChooser::recorded_config(const Request& request, Family family) {
  const std::optional<Config> config = find_record(request, family);
  if (!config) return config;
  telemetry_.count([](Counters& counters) { ++counters.tuning_hits; });
  telemetry_.log(LogLevel::kInfo,
                 concat(subject_for(request, family), ": the record says ", config->text()));
  return config;
}

std::vector<Family> KernelChooser::untuned_families(const Request& request) {
  std::vector<Family> families =
      ops::families_for(request.call.problem, request.device.info().target, request.schedule.route);
  std::erase_if(families, [&](Family family) {
    return hooks_.forced.contains(family) || configs_for(request, family).size() == 1 ||
           find_record(request, family).has_value();
  });
  return families;
}

// The best guess among those that can be had and launched; else why the first cannot.
absl::StatusOr<kernels::LoadedFamily> KernelChooser::load_any_config(const Request& request,
                                                                     Family family) {
  absl::Status first_failure;
  for (const Config& config : configs_for(request, family)) {
    auto loaded = if_launchable(
        request, family,
        load_family(family, request.call.problem, config, kernel_cache_, request.device));
    if (!another_config_may_do(loaded.status())) return loaded;
    first_failure.Update(loaded.status());
  }
  return first_failure;
}

absl::StatusOr<SharedKernels> KernelChooser::load(const Request& request) {
  const Problem& problem = request.call.problem;
  const Route route = request.schedule.route;
  std::vector<std::pair<Family, Config>> wanted;
  std::vector<Family> untuned;
  for (const Family family : ops::families_for(problem, request.device.info().target, route)) {
    const std::vector<Config> configs = configs_for(request, family);
    std::optional<Config> config;
    if (const auto forced = hooks_.forced.find(family); forced != hooks_.forced.end()) {
      config = forced->second;
    } else if (configs.size() > 1 && request.autotune != Autotune::kOff) {
      config = recorded_config(request, family);
      if (!config) untuned.push_back(family);
    }
    wanted.emplace_back(family, config.value_or(configs.front()));
  }

  auto set = std::make_shared<kernels::KernelSet>();
  auto loaded = load_all(request, kernel_cache_, wanted);
  for (size_t i = 0; i < wanted.size(); ++i) {
    const Family family = wanted[i].first;
    if (another_config_may_do(loaded[i].status()) && !hooks_.forced.contains(family))
      loaded[i] = load_any_config(request, family);
    GRPOJIT_ASSIGN_OR_RETURN((*set)[family], std::move(loaded[i]));
  }
  if (const Target& target = request.device.info().target;
      kernels::uses_library(target, kernels::dense_route(problem, target, route)))
    GRPOJIT_RETURN_IF_ERROR(request.device.prepare_products());
  if (request.autotune == Autotune::kOn && !untuned.empty()) tune(request, untuned, *set);
  telemetry_.log(LogLevel::kInfo,
                 concat("loaded the ", name_of(route), " route for ", problem.text()));
  return set;
}

// A config that does not load, as when nothing may be compiled, is left out.
std::vector<tune::Contest> KernelChooser::load_contests(const Request& request,
                                                        const std::vector<Family>& families) {
  std::vector<std::pair<Family, Config>> wanted;
  for (const Family family : families) {
    for (const Config& config : configs_for(request, family)) wanted.emplace_back(family, config);
  }
  // It is wanted next, and can compile meanwhile.
  wanted.emplace_back(Family::kScratch, configs_for(request, Family::kScratch).front());
  const auto loaded = load_all(request, kernel_cache_, wanted);
  std::vector<tune::Contest> contests;
  for (size_t i = 0; i < wanted.size(); ++i) {
    if (contests.empty() || contests.back().family != wanted[i].first)
      contests.push_back({wanted[i].first});
    if (loaded[i].ok()) contests.back().candidates.push_back({*loaded[i]});
  }
  std::erase_if(contests,
                [](const tune::Contest& contest) { return contest.candidates.size() < 2; });
  return contests;
}

absl::Status KernelChooser::with_trial(
    const Request& request, kernels::KernelSet kernels,
    absl::FunctionRef<absl::Status(tune::Trial&, const kernels::KernelSet&)> use) {
  jit::Device& device = request.device;
  GRPOJIT_ASSIGN_OR_RETURN(
      kernels[Family::kScratch],
      load_family(Family::kScratch, request.call.problem,
                  configs_for(request, Family::kScratch).front(), kernel_cache_, device));
  const std::lock_guard alone(tuning_lock(device));
  return device.aside([&](jit::Stream stream) -> absl::Status {
    // The caller's own work would be timed too.
    GRPOJIT_RETURN_IF_ERROR(device.synchronize(request.stream));
    GRPOJIT_ASSIGN_OR_RETURN(
        const auto trial,
        tune::make_scratch_call(request.call, request.schedule, kernels, device, stream));
    return use(*trial, kernels);
  });
}

absl::Status KernelChooser::run_contests(const Request& request, const kernels::KernelSet& kernels,
                                         std::vector<tune::Contest>& contests) {
  return with_trial(request, kernels, [&](tune::Trial& trial, const kernels::KernelSet& defaults) {
    const std::chrono::microseconds budget(static_cast<int64_t>(budget_seconds_ * 1e6));
    return tune::search(trial, defaults, contests, Clock::now() + budget);
  });
}

absl::StatusOr<double> KernelChooser::time(const Request& request) {
  GRPOJIT_ASSIGN_OR_RETURN(const Choice choice, choose(request));
  double seconds = 0;
  GRPOJIT_RETURN_IF_ERROR(with_trial(
      request, **choice.kernels, [&](tune::Trial& trial, const kernels::KernelSet& kernels) {
        GRPOJIT_ASSIGN_OR_RETURN(seconds, tune::settled_seconds(trial, kernels));
        return absl::OkStatus();
      }));
  return seconds;
}

void KernelChooser::keep_result(const Request& request, const tune::Contest& contest,
                                bool conclusive) {
  const std::string subject = subject_for(request, contest.family);
  if (hooks_.on_tuned) hooks_.on_tuned(subject, contest);
  bool complete = contest.candidates.size() == configs_for(request, contest.family).size();
  for (const tune::Candidate& candidate : contest.candidates) {
    complete = complete && (candidate.wrong || candidate.seconds > 0);
    if (!candidate.wrong) continue;
    telemetry_.log(LogLevel::kWarning,
                   concat(subject, ": ", candidate.loaded.config.text(),
                          " does not give the default's results, and is not used"));
  }
  if (!contest.decided())
    return telemetry_.log(LogLevel::kInfo,
                          concat(subject, ": out of time, so the best guess runs"));
  const tune::Candidate& winner = contest.winner();
  telemetry_.log(LogLevel::kInfo,
                 absl::StrFormat("%s: %s wins, in %.3f ms against the default's %.3f", subject,
                                 winner.loaded.config.text(), winner.seconds * 1e3,
                                 contest.candidates.front().seconds * 1e3));
  if (!conclusive) return;
  winners_.get(subject, [&] { return winner.loaded.config; }).IgnoreError();
  if (complete) store_.put(tune::encode_record(subject, contest)).IgnoreError();
}

// No failure of a tuning fails the call.
void KernelChooser::tune(const Request& request, const std::vector<Family>& families,
                         kernels::KernelSet& kernels) {
  const auto start = Clock::now();
  std::vector<tune::Contest> contests = load_contests(request, families);
  if (contests.empty()) return;
  if (const absl::Status status = run_contests(request, kernels, contests); !status.ok()) {
    return telemetry_.log(LogLevel::kWarning,
                          concat("cannot tune ", request.call.problem.text(),
                                 ", so the best guess runs: ", status.message()));
  }
  for (const tune::Contest& contest : contests) {
    keep_result(request, contest);
    kernels[contest.family] = contest.winner().loaded;
  }
  telemetry_.count([&](Counters& counters) {
    ++counters.tunings;
    counters.tuning_seconds += std::chrono::duration<double>(Clock::now() - start).count();
  });
}

}  // namespace grpojit
