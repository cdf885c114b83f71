#include "lib/tune/trial.h"

#include "lib/base/names.h"
#include "lib/jit/memory.h"
#include "lib/tune/lap_device.h"

namespace grpojit::tune {
namespace {

using op::Scale;
using op::Scratch;
using op::StandIn;

// Returns the evictor, which only timings need.
Buffer place(StandIn& stand_in, Scale scale, const jit::Device& device, Scratch& scratch) {
  const Buffer evictor = scratch.take(scale == Scale::kFull ? 2 * device.info().cache_bytes : 0);
  stand_in.place(scratch);
  return evictor;
}

size_t bytes_of(StandIn& stand_in, Scale scale, jit::Device& device) {
  Scratch counter(nullptr, {}, device, nullptr);
  place(stand_in, scale, device, counter);
  return counter.bytes();
}

bool can_borrow(const Buffer& workspace, size_t bytes) {
  return workspace.data != nullptr && bytes <= workspace.bytes &&
         reinterpret_cast<uintptr_t>(workspace.data) % kBufferAlignment == 0;
}

// Two trials on one device would time each other.
std::mutex& trial_lock(const jit::Device& device) {
  static auto* const kLocks = new jit::OnceMap<const jit::Device*, std::unique_ptr<std::mutex>>;
  return ***kLocks->get(&device, [] { return std::make_unique<std::mutex>(); });
}

// Runs `best` until the card has had the time to settle at the clock that it can sustain. Returns
// the mean seconds of a run.
absl::StatusOr<double> keep_busy(Trial& trial, Clock::time_point deadline) {
  constexpr double kSeconds = 0.1;
  constexpr int kMostRuns = 200;
  double busy = 0;
  int runs = 0;
  for (; runs < kMostRuns && busy < kSeconds && Clock::now() < deadline; ++runs) {
    GRPOJIT_ASSIGN_OR_RETURN(const FamilySeconds seconds, trial.time(trial.best));
    busy += total_of(seconds);
  }
  return busy / runs;
}

}  // namespace

bool has_room(const Request& request, Scale scale) {
  const auto stand_in = request.call.stand_in(request.plan, scale, request.device.info());
  if (!stand_in.ok()) return false;
  const size_t bytes = bytes_of(**stand_in, scale, request.device);
  return bytes <= request.spare_bytes() || can_borrow(request.launch.workspace, bytes);
}

absl::Status Trial::open(const Request& request, Scale scale, const op::KernelSet& best,
                         jit::KernelCache& cache, absl::FunctionRef<absl::Status(Trial&)> use) {
  jit::Device& device = request.device;
  GRPOJIT_ASSIGN_OR_RETURN(const auto stand_in,
                           request.call.stand_in(request.plan, scale, request.device.info()));
  const size_t bytes = bytes_of(*stand_in, scale, device);
  if (!has_room(request, scale)) {
    return absl::ResourceExhaustedError(
        concat("workspace_limit has no room for a trial of ", format_bytes(bytes)));
  }
  const op::Config config = op::kScratchFamily.configs({}, device.info().target).front();
  GRPOJIT_ASSIGN_OR_RETURN(const auto kernels,
                           load_family(op::kScratchFamily, {}, config, cache, device));
  const std::lock_guard alone(trial_lock(device));
  return device.aside([&](jit::Stream stream) -> absl::Status {
    // The caller's earlier work would be timed too, and may still use the workspace.
    GRPOJIT_RETURN_IF_ERROR(device.synchronize(request.launch.stream));
    const Buffer& workspace = request.launch.workspace;
    const bool borrows = can_borrow(workspace, bytes);
    GRPOJIT_ASSIGN_OR_RETURN(const jit::Memory own,
                             jit::Memory::allocate(device, borrows ? 0 : bytes, stream));
    Scratch scratch(borrows ? static_cast<char*>(workspace.data) : own.data(), kernels, device,
                    stream);
    Trial trial{*stand_in, scratch, place(*stand_in, scale, device, scratch), best, device, stream};
    GRPOJIT_RETURN_IF_ERROR(scratch.status());
    GRPOJIT_RETURN_IF_ERROR(stand_in->run(best, device, stream));
    return use(trial);
  });
}

absl::StatusOr<cache::Key> Trial::digest(const op::KernelSet& kernels) {
  GRPOJIT_RETURN_IF_ERROR(scratch.poison());
  GRPOJIT_RETURN_IF_ERROR(stand_in.run(kernels, device, stream));
  return scratch.digest();
}

absl::StatusOr<FamilySeconds> Trial::time(const op::KernelSet& kernels) {
  GRPOJIT_RETURN_IF_ERROR(scratch.read(evictor));
  LapDevice timed(device, kernels, stream);
  GRPOJIT_RETURN_IF_ERROR(stand_in.run(kernels, timed, stream));
  return timed.totals();
}

absl::Status Trial::check(std::vector<Contest>& contests, Clock::time_point deadline) {
  GRPOJIT_ASSIGN_OR_RETURN(const cache::Key expected, digest(best));
  for (Contest& contest : contests) {
    op::KernelSet kernels = best;
    for (Candidate& candidate : std::span(contest.candidates).subspan(1)) {
      if (Clock::now() >= deadline) return absl::OkStatus();
      kernels[contest.family] = candidate.loaded;
      const absl::StatusOr<cache::Key> found = digest(kernels);
      candidate.wrong = !found.ok() || *found != expected;
    }
  }
  return absl::OkStatus();
}

absl::Status Trial::run(Race& race, Clock::time_point deadline) {
  GRPOJIT_RETURN_IF_ERROR(keep_busy(*this, deadline).status());
  while (!race.finished() && Clock::now() < deadline) {
    GRPOJIT_ASSIGN_OR_RETURN(const FamilySeconds seconds, time(race.with_entrants(best)));
    race.report(seconds);
  }
  return absl::OkStatus();
}

absl::StatusOr<double> Trial::seconds_a_token() {
  GRPOJIT_RETURN_IF_ERROR(keep_busy(*this, Clock::time_point::max()).status());
  GRPOJIT_ASSIGN_OR_RETURN(const double seconds, keep_busy(*this, Clock::time_point::max()));
  return seconds / stand_in.tokens();
}

}  // namespace grpojit::tune
