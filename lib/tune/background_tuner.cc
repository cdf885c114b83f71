#include "lib/tune/background_tuner.h"

#include <absl/cleanup/cleanup.h>

#include <algorithm>
#include <optional>

#include "lib/tune/lap_device.h"
#include "lib/tune/live_search.h"
#include "lib/tune/record.h"
#include "lib/tune/scratch_call.h"

namespace grpojit {
namespace {

// The same kernels on some megabytes of data. H is never compiled in, and V only into row kernels.
head::Call miniature_of(const KernelChooser::Request& request) {
  // Several tiles, of which the last is not whole.
  constexpr int kSide = 520;
  constexpr int kRowKernelHidden = 8;
  constexpr int kRowKernelLogits = 1 << 20;
  head::Call call = request.call;
  Problem& problem = call.problem;
  int tokens = kSide;
  if (kernels::uses_wgmma(
          kernels::dense_route(problem, request.device.info().target, request.schedule.route))) {
    problem.hidden = std::min(problem.hidden, kSide);
    problem.vocab = std::min(problem.vocab, 4 * kSide);
  } else {
    problem.hidden = std::min(problem.hidden, kRowKernelHidden);
    tokens = std::clamp(kRowKernelLogits / problem.vocab, 1, kSide);
  }
  call.shape = {.tokens = tokens, .sequences = 1, .longest = tokens, .ranks = call.shape.ranks};
  return call;
}

// Marks the candidates that do not give the bits of `best`, which holds the scratch family too.
absl::Status check_on_miniature(const KernelChooser::Request& request,
                                const kernels::KernelSet& best,
                                std::vector<tune::Contest>& contests) {
  jit::Device& device = request.device;
  const head::Call call = miniature_of(request);
  GRPOJIT_ASSIGN_OR_RETURN(
      const head::Schedule schedule,
      ops::choose_schedule(call.problem, device.info(), call.shape, {}, request.schedule.route));
  return device.aside([&](jit::Stream stream) -> absl::Status {
    GRPOJIT_ASSIGN_OR_RETURN(
        const auto trial,
        tune::make_scratch_call(call, schedule, best, device, stream, tune::TrialUse::kChecksOnly));
    GRPOJIT_ASSIGN_OR_RETURN(const cache::Key expected, trial->check(best));
    for (tune::Contest& contest : contests) {
      for (tune::Candidate& candidate : std::span(contest.candidates).subspan(1))
        tune::check_candidate(*trial, best, expected, contest.family, candidate);
    }
    return absl::OkStatus();
  });
}

}  // namespace

// Of one problem, route and bucket of tokens. Each stage begins when its member is set.
struct BackgroundTuner::Tuning {
  // A call that has been queued with its launches timed.
  struct TimedCall {
    TimedCall(const KernelChooser::Request& request, kernels::KernelSet entrants)
        : kernels(std::move(entrants)),
          device(request.device, kernels, request.stream),
          tokens(request.call.shape.tokens) {}

    kernels::KernelSet kernels;
    tune::LapDevice device;
    int tokens;
  };

  std::vector<kernels::Family> families;  // Those with no record.
  std::atomic<bool> over = false;
  SharedKernels winners;  // Read it only once it is over. Null if there are none.

  std::atomic_flag in_use;  // Guards the rest. A call that finds it set runs untimed.
  std::shared_future<void> compiled;
  std::optional<tune::LiveSearch> search;
  std::optional<TimedCall> timed;
  int common_tokens = 0;  // What timings are scaled to.
};

BackgroundTuner::BackgroundTuner(KernelChooser& chooser, jit::KernelCache& kernel_cache,
                                 Telemetry& telemetry)
    : chooser_(chooser),
      kernel_cache_(kernel_cache),
      telemetry_(telemetry),
      compile_queue_(kernel_cache) {}

BackgroundTuner::~BackgroundTuner() = default;

BackgroundTuner::Tuning& BackgroundTuner::tuning_for(const Request& request) {
  const Key key{request.call.problem, request.schedule.route,
                tune::bucket_of(tune::rows_at_once(request.call, request.schedule)),
                &request.device};
  return ***tunings_.get(key, [&] {
    auto tuning = std::make_unique<Tuning>();
    tuning->families = chooser_.untuned_families(request);
    tuning->over = tuning->families.empty();
    return tuning;
  });
}

absl::StatusOr<KernelChooser::Choice> BackgroundTuner::choose(const Request& request) {
  Request recorded = request;
  recorded.autotune = Autotune::kCached;
  GRPOJIT_ASSIGN_OR_RETURN(KernelChooser::Choice choice, chooser_.choose(recorded));
  // Records are of the whole card, so a partition makes none.
  if (!request.device.partition(request.stream).is_whole()) return choice;
  const Tuning& tuning = tuning_for(request);
  choice.settled = tuning.over;
  if (choice.settled && tuning.winners != nullptr) choice.kernels = &tuning.winners;
  return choice;
}

absl::Status BackgroundTuner::execute(const Request& request, const kernels::KernelSet& best,
                                      const Launch& launch) {
  const auto run = [&](const kernels::KernelSet& kernels, jit::Device& device) {
    return ops::execute(request.call, request.schedule, kernels, device, launch);
  };
  Tuning& tuning = tuning_for(request);
  if (request.call.shape.tokens == 0 || request.device.is_capturing(request.stream) ||
      tuning.in_use.test_and_set(std::memory_order_acquire))
    return run(best, request.device);
  const absl::Cleanup leave = [&] { tuning.in_use.clear(std::memory_order_release); };

  if (const absl::Status status = advance(request, best, tuning); !status.ok()) {
    tuning.over = true;
    telemetry_.log(LogLevel::kWarning, concat("cannot tune ", request.call.problem.text(),
                                              ", so the best guess runs: ", status.message()));
  }
  if (tuning.over || !tuning.search || tuning.timed) return run(best, request.device);
  kernels::KernelSet entrants = best;
  tuning.search->enter_next(entrants);
  auto& timed = tuning.timed.emplace(request, std::move(entrants));
  // A call that fails, or whose all_reduce throws, says nothing of its kernels.
  absl::Cleanup forget = [&] { tuning.timed.reset(); };
  GRPOJIT_RETURN_IF_ERROR(run(timed.kernels, timed.device));
  std::move(forget).Cancel();
  return absl::OkStatus();
}

absl::Status BackgroundTuner::advance(const Request& request, const kernels::KernelSet& best,
                                      Tuning& tuning) {
  if (tuning.over) return absl::OkStatus();
  if (!tuning.compiled.valid()) {
    return from_public(at_boundary([&] {
      start_compiling(request, tuning);
      return Status();
    }));
  }
  if (!tuning.search) {
    if (tuning.compiled.wait_for(std::chrono::seconds(0)) != std::future_status::ready)
      return absl::OkStatus();
    return start_search(request, best, tuning);
  }
  if (!tuning.timed || !tuning.timed->device.finished()) return absl::OkStatus();
  absl::StatusOr<tune::FamilySeconds> seconds = tuning.timed->device.totals();
  const double scale = 1.0 * tuning.common_tokens / tuning.timed->tokens;
  tuning.timed.reset();
  if (!seconds.ok()) return seconds.status();
  for (double& of_family : *seconds) of_family *= scale;
  tuning.search->report(*seconds);
  if (tuning.search->finished()) adopt_winners(request, best, tuning);
  return absl::OkStatus();
}

void BackgroundTuner::start_compiling(const Request& request, Tuning& tuning) {
  const Problem& problem = request.call.problem;
  const Target& target = request.device.info().target;
  std::vector<kernels::Family> families = tuning.families;
  families.push_back(kernels::Family::kScratch);
  std::vector<jit::ModuleSource> sources;
  for (const kernels::Family family : families) {
    for (const kernels::Config& config : configs_of(family, problem, target))
      sources.push_back(specialise(family, problem, target, config).source);
  }
  tuning.compiled = compile_queue_.add(std::move(sources), request.device);
}

absl::Status BackgroundTuner::start_search(const Request& request, const kernels::KernelSet& best,
                                           Tuning& tuning) {
  const auto start = std::chrono::steady_clock::now();
  std::vector<tune::Contest> contests = chooser_.load_contests(request, tuning.families);
  if (contests.empty()) {
    tuning.over = true;
    return absl::OkStatus();
  }
  const Problem& problem = request.call.problem;
  constexpr kernels::Family kScratch = kernels::Family::kScratch;
  kernels::KernelSet kernels = best;
  GRPOJIT_ASSIGN_OR_RETURN(
      kernels[kScratch],
      load_family(kScratch, problem,
                  configs_of(kScratch, problem, request.device.info().target).front(),
                  kernel_cache_, request.device));
  GRPOJIT_RETURN_IF_ERROR(check_on_miniature(request, kernels, contests));
  tuning.search.emplace(std::move(contests));
  tuning.common_tokens = request.call.shape.tokens;
  const std::chrono::duration<double> elapsed = std::chrono::steady_clock::now() - start;
  telemetry_.count([&](Counters& counters) { counters.tuning_seconds += elapsed.count(); });
  return absl::OkStatus();
}

void BackgroundTuner::adopt_winners(const Request& request, const kernels::KernelSet& best,
                                    Tuning& tuning) {
  auto winners = std::make_shared<kernels::KernelSet>(best);
  const std::vector<tune::Contest>& contests = tuning.search->contests();
  for (size_t i = 0; i < contests.size(); ++i) {
    // A backward that finds its scores saved never launches their family.
    if (!contests[i].decided()) continue;
    (*winners)[contests[i].family] = contests[i].winner().loaded;
    chooser_.keep_result(request, contests[i], tuning.search->conclusive(i));
  }
  telemetry_.count([](Counters& counters) { ++counters.tunings; });
  tuning.winners = std::move(winners);
  tuning.over = true;
}

}  // namespace grpojit
