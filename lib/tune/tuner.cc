#include "lib/tune/tuner.h"

#include <absl/cleanup/cleanup.h>
#include <absl/strings/str_format.h>

#include "lib/schema/names.h"
#include "lib/tune/lap_device.h"
#include "lib/tune/loading.h"
#include "lib/tune/record.h"
#include "lib/tune/trial.h"

namespace grpojit {
namespace {

using op::Config;
using op::Family;
using tune::Clock;
using tune::Request;

std::string subject_for(const Request& request, Family family) {
  return tune::subject_of(family, request.plan, request.device.info());
}

// Counts the time until it is destroyed.
auto count_tuning_seconds(Telemetry& telemetry) {
  return absl::MakeCleanup([&telemetry, start = Clock::now()] {
    const std::chrono::duration<double> elapsed = Clock::now() - start;
    telemetry.count([&](Counters& counters) { counters.tuning_seconds += elapsed.count(); });
  });
}

}  // namespace

// Of one problem, route and bucket of tokens.
struct Tuner::Tuning {
  void end(SharedKernels kernels) {
    std::call_once(ended, [&] { winners = std::move(kernels); });
    over = true;
  }

  SharedKernels first;          // What runs until it is over.
  std::vector<Family> untuned;  // Those with no record of this release.
  std::once_flag raced_at_once;
  std::once_flag ended;
  std::atomic<bool> over = false;
  SharedKernels winners;  // Read it only once it is over.

  // The stages of a race in the application's calls. Each begins when its member is set.
  std::atomic_flag in_use;  // Guards them. A call that finds it set runs untimed.
  std::shared_future<void> compiled;
  std::optional<tune::Race> race;
  std::optional<tune::LapDevice> timed;  // A call whose timing has not been read yet.
  int common_tokens = 0;                 // What timings are scaled to.
  int timed_tokens = 0;
};

Tuner::Tuner(jit::KernelCache& kernel_cache, cache::Store& store, Telemetry& telemetry,
             double budget_seconds, TunerHooks hooks)
    : kernel_cache_(kernel_cache),
      store_(store),
      telemetry_(telemetry),
      budget_(static_cast<int64_t>(budget_seconds * 1e6)),
      hooks_(std::move(hooks)),
      compile_queue_(kernel_cache) {}

Tuner::~Tuner() = default;

Tuner::Key Tuner::key_of(const Request& request) {
  std::optional<int> bucket;
  if (request.autotune != Autotune::kOff) bucket = tune::bucket_of(request.plan.tokens_at_once);
  return {request.plan.problem.text, request.plan.route, bucket, &request.device,
          request.device.partition(request.launch.stream)};
}

absl::StatusOr<Tuner::Choice> Tuner::choose(Request request) {
  request.ignores_limit = hooks_.ignore_memory_limit;
  bool was_loaded = true;
  GRPOJIT_ASSIGN_OR_RETURN(const auto* found, tunings_.get(key_of(request), [&] {
    was_loaded = false;
    return load(request);
  }));
  if (was_loaded) ++telemetry_.calls()->memory_hits;
  Tuning& tuning = **found;
  if (request.autotune == Autotune::kOn && !tuning.over && request.can_be_timed() &&
      has_room(request, op::Scale::kFull)) {
    std::call_once(tuning.raced_at_once,
                   [&] { give_up_unless(race_at_once(request, tuning), request, tuning); });
  }
  if (tuning.over) return Choice{&tuning.winners, false};
  return Choice{&tuning.first, request.autotune != Autotune::kCached};
}

std::optional<Config> Tuner::find_record(const Request& request, Family family, bool& is_current) {
  const std::string subject = subject_for(request, family);
  std::optional<Config> config;
  if (const Config* won = winners_.find(subject)) config = *won;
  is_current = config.has_value();
  if (!config && !hooks_.ignore_stored_records) {
    // A record of another release's kernels is better than none, but worth replacing.
    store_.find(tune::record_key(subject), [&](const cache::Entry& entry) {
      const absl::StatusOr<Config> stored = tune::decode_record(entry.payload);
      if (!stored.ok() || std::ranges::count(configs_for(request, family), *stored) == 0)
        return false;
      config = *stored;
      return is_current = entry.producer == jit::templates_digest();
    });
  }
  if (!config) return config;
  telemetry_.count([](Counters& counters) { ++counters.tuning_hits; });
  telemetry_.log(LogLevel::kInfo, concat(subject, ": the record says ", config->text()));
  return config;
}

absl::StatusOr<std::unique_ptr<Tuner::Tuning>> Tuner::load(const Request& request) {
  auto tuning = std::make_unique<Tuning>();
  tune::FamilyConfigs wanted;
  for (const Family family : request.plan.families) {
    const std::vector<Config> configs = configs_for(request, family);
    std::optional<Config> config;
    if (const auto forced = hooks_.forced.find(family); forced != hooks_.forced.end()) {
      config = forced->second;
    } else if (configs.size() > 1 && request.autotune != Autotune::kOff) {
      bool is_current = false;
      config = find_record(request, family, is_current);
      if (!is_current) tuning->untuned.push_back(family);
    }
    wanted.emplace_back(family, config.value_or(configs.front()));
  }

  auto set = std::make_shared<op::KernelSet>();
  auto loaded = load_all(request, wanted, kernel_cache_);
  for (size_t i = 0; i < wanted.size(); ++i) {
    // A record may have outlived its winner's binary, or be for a larger share of the GPU.
    const Family family = wanted[i].first;
    if (!hooks_.forced.contains(family))
      loaded[i] = or_another_config(loaded[i], request, family, kernel_cache_);
    GRPOJIT_ASSIGN_OR_RETURN((*set)[family], std::move(loaded[i]));
  }
  if (request.plan.uses_library) GRPOJIT_RETURN_IF_ERROR(request.device.prepare_products());
  telemetry_.log(LogLevel::kInfo, concat("loaded the ", name_of(request.plan.route), " route for ",
                                         request.plan.problem.text));
  tuning->first = set;
  // Records are of the whole card, so a partition reads them and makes none.
  if (tuning->untuned.empty() || !request.device.partition(request.launch.stream).is_whole())
    tuning->end(set);
  return tuning;
}

absl::Status Tuner::race_at_once(const Request& request, Tuning& tuning) {
  const auto counting = count_tuning_seconds(telemetry_);
  std::vector<tune::Contest> contests = load_contests(request, tuning.untuned, kernel_cache_);
  if (contests.empty()) {
    tuning.end(tuning.first);
    return absl::OkStatus();
  }
  const auto use = [&](tune::Trial& trial) {
    const Clock::time_point deadline = Clock::now() + budget_;
    GRPOJIT_RETURN_IF_ERROR(trial.check(contests, deadline));
    tune::Race race(std::move(contests));
    GRPOJIT_RETURN_IF_ERROR(trial.run(race, deadline));
    adopt_winners(request, race, /*on_stand_in=*/true, tuning);
    return absl::OkStatus();
  };
  return tune::Trial::open(request, op::Scale::kFull, *tuning.first, kernel_cache_, use);
}

absl::Status Tuner::take_turn(const Request& request, Run run) {
  Tuning& tuning = **tunings_.find(key_of(request));
  if (!request.can_be_timed() || tuning.in_use.test_and_set(std::memory_order_acquire))
    return run(*tuning.first, request.device);
  const absl::Cleanup leave = [&] { tuning.in_use.clear(std::memory_order_release); };

  if (!tuning.over) give_up_unless(advance(request, tuning), request, tuning);
  if (tuning.over || !tuning.race || tuning.timed) return run(*tuning.first, request.device);
  tune::LapDevice& timed = tuning.timed.emplace(
      request.device, tuning.race->with_entrants(*tuning.first), request.launch.stream);
  tuning.timed_tokens = request.plan.tokens;
  // A call that fails, or whose all_reduce throws, says nothing of its kernels.
  absl::Cleanup forget = [&] { tuning.timed.reset(); };
  GRPOJIT_RETURN_IF_ERROR(run(timed.kernels(), timed));
  std::move(forget).Cancel();
  return absl::OkStatus();
}

absl::Status Tuner::advance(const Request& request, Tuning& tuning) {
  if (!tuning.compiled.valid()) {
    std::vector<jit::ModuleSource> sources;
    for (const auto& [family, config] : configs_to_tune(request, tuning.untuned)) {
      sources.push_back(
          specialise(family, request.plan.problem, request.device.info().target, config).source);
    }
    return from_public(at_boundary([&] {
      tuning.compiled = compile_queue_.add(std::move(sources), request.device);
      return Status();
    }));
  }
  if (!tuning.race) {
    if (tuning.compiled.wait_for(std::chrono::seconds(0)) != std::future_status::ready)
      return absl::OkStatus();
    const auto counting = count_tuning_seconds(telemetry_);
    std::vector<tune::Contest> contests = load_contests(request, tuning.untuned, kernel_cache_);
    if (contests.empty()) {
      tuning.end(tuning.first);
      return absl::OkStatus();
    }
    GRPOJIT_RETURN_IF_ERROR(tune::Trial::open(
        request, op::Scale::kMiniature, *tuning.first, kernel_cache_,
        [&](tune::Trial& trial) { return trial.check(contests, Clock::time_point::max()); }));
    tuning.race.emplace(std::move(contests));
    tuning.common_tokens = request.plan.tokens;
  }
  if (!tuning.timed || !tuning.timed->finished()) return absl::OkStatus();
  GRPOJIT_ASSIGN_OR_RETURN(tune::FamilySeconds seconds, tuning.timed->totals());
  tuning.timed.reset();
  for (auto& [family, of_family] : seconds)
    of_family *= 1.0 * tuning.common_tokens / tuning.timed_tokens;
  tuning.race->report(seconds);
  if (tuning.race->finished()) adopt_winners(request, *tuning.race, /*on_stand_in=*/false, tuning);
  return absl::OkStatus();
}

void Tuner::adopt_winners(const Request& request, const tune::Race& race, bool on_stand_in,
                          Tuning& tuning) {
  auto winners = std::make_shared<op::KernelSet>(*tuning.first);
  for (const tune::Contest& contest : race.contests()) {
    if (contest.decided()) (*winners)[contest.family] = contest.winner().loaded;
    // An application's calls may be too noisy to judge by. No race is calmer than a stand-in's.
    keep_record(request, contest, on_stand_in || contest.conclusive);
  }
  telemetry_.count([](Counters& counters) { ++counters.tunings; });
  tuning.end(std::move(winners));
}

void Tuner::keep_record(const Request& request, const tune::Contest& contest, bool trusted) {
  const std::string subject = subject_for(request, contest.family);
  if (hooks_.on_tuned) hooks_.on_tuned(subject, contest);
  for (const tune::Candidate& candidate : contest.candidates) {
    if (!candidate.wrong) continue;
    telemetry_.log(LogLevel::kWarning,
                   concat(subject, ": ", candidate.loaded.config.text(),
                          " does not give the default's results, and is not used"));
  }
  // The time ran out, or the call never launches the family, as a backward that finds its scores.
  if (!contest.decided())
    return telemetry_.log(LogLevel::kInfo, concat(subject, ": not timed, so the best guess runs"));
  const tune::Candidate& winner = contest.winner();
  telemetry_.log(LogLevel::kInfo,
                 absl::StrFormat("%s: %s wins, in %.3f ms against the default's %.3f", subject,
                                 winner.loaded.config.text(), winner.seconds * 1e3,
                                 contest.candidates.front().seconds * 1e3));
  if (!trusted) return;
  winners_.offer(subject, winner.loaded.config);
  if (contest.candidates.size() == configs_for(request, contest.family).size())
    store_.put(tune::encode_record(subject, contest)).IgnoreError();
}

void Tuner::give_up_unless(const absl::Status& status, const Request& request, Tuning& tuning) {
  if (status.ok()) return;
  tuning.end(tuning.first);
  telemetry_.log(LogLevel::kWarning, concat("cannot tune ", request.plan.problem.text,
                                            ", so the best guess runs: ", status.message()));
}

absl::StatusOr<double> Tuner::seconds_a_token(Request request) {
  request.ignores_limit = hooks_.ignore_memory_limit;
  GRPOJIT_ASSIGN_OR_RETURN(const Choice choice, choose(request));
  absl::StatusOr<double> seconds;
  GRPOJIT_RETURN_IF_ERROR(tune::Trial::open(
      request, op::Scale::kFull, **choice.kernels, kernel_cache_,
      [&](tune::Trial& trial) { return (seconds = trial.seconds_a_token()).status(); }));
  return seconds;
}

}  // namespace grpojit
