#include "lib/prewarm/prewarmer.h"

#include <future>
#include <set>
#include <thread>

#include "lib/base/errors.h"
#include "lib/base/names.h"
#include "lib/devices/devices.h"
#include "lib/jit/parallel.h"
#include "lib/prewarm/prewarm_modules.h"

namespace grpojit {

struct Prewarm::State {
  // Its threads do not exist in the child of a fork.
  bool orphaned() const { return generation != fork_generation(); }

  PrewarmProgress progress() const {
    return {static_cast<int64_t>(modules.size()), compiled, cached, failed};
  }

  Status compile_all(jit::KernelCache& cache) {
    std::mutex reporting;
    absl::Status first_failure;
    std::set<cache::Key> stored;  // Two targets may share a binary.
    size_t stored_bytes = 0;
    const auto compile = [&](size_t i) {
      if (cancelled) return;
      const auto& [target, source] = modules[i];
      const auto pinned = cache.pin(source, compiler_for(target), target);
      const std::lock_guard lock(reporting);
      first_failure.Update(pinned.status());
      if (pinned.ok() && stored.insert(pinned->key).second) stored_bytes += pinned->file_bytes;
      // Past the limit, each module makes the cache prune an earlier one.
      const bool kept = pinned.ok() && stored_bytes <= cache.size_limit();
      ++(!kept ? failed : (pinned->compiled ? compiled : cached));
      if (options.on_progress)
        options.on_progress(progress(), concat(target.name, " ", source.label));
    };
    jit::run_jobs(modules.size(), options.jobs > 0 ? options.jobs : jit::available_processors(),
                  compile);
    if (stored_bytes > cache.size_limit()) {
      first_failure.Update(absl::ResourceExhaustedError(
          concat("the prewarm takes ", format_bytes(stored_bytes),
                 " and the cache's size limit is ", format_bytes(cache.size_limit()),
                 ", so part of it is pruned; raise GRPOJIT_CACHE_SIZE_LIMIT")));
    }
    if (compiled + cached + failed < std::ssize(modules))
      first_failure.Update(absl::UnavailableError("the prewarm was cancelled"));
    return to_public(first_failure);
  }

  std::vector<TargetModule> modules;
  PrewarmOptions options;
  int generation = fork_generation();
  std::atomic<bool> cancelled = false;
  std::atomic<int64_t> compiled = 0;
  std::atomic<int64_t> cached = 0;
  std::atomic<int64_t> failed = 0;
  std::promise<Status> promise;
  std::shared_future<Status> outcome = promise.get_future();
};

PrewarmProgress Prewarm::progress() const { return state_->progress(); }

bool Prewarm::done() const {
  return state_->orphaned() ||
         state_->outcome.wait_for(std::chrono::seconds(0)) == std::future_status::ready;
}

Status Prewarm::wait() const {
  return at_boundary([&] {
    if (state_->orphaned())
      return Status(StatusCode::kUnavailable,
                    "the prewarm runs in the process that this one was forked from");
    return state_->outcome.get();
  });
}

void Prewarm::cancel() const { state_->cancelled = true; }

Prewarmer::~Prewarmer() {
  for (const Prewarm& prewarm : started_) prewarm.cancel();
  for (const Prewarm& prewarm : started_) static_cast<void>(prewarm.wait());
}

absl::StatusOr<Prewarm> Prewarmer::start(const Manifest& manifest, const PrewarmOptions& options) {
  if (options.jobs < 0) return invalid("jobs is ", options.jobs, "; wanted 0 or more");
  auto state = std::make_shared<Prewarm::State>();
  GRPOJIT_ASSIGN_OR_RETURN(state->modules, modules_of(manifest));
  state->options = options;
  const std::lock_guard lock(mutex_);
  std::erase_if(started_, [](const Prewarm& prewarm) { return prewarm.done(); });
  started_.reserve(started_.size() + 1);
  std::thread([state, &cache = cache_] {
    state->promise.set_value(at_boundary([&] { return state->compile_all(cache); }));
  }).detach();
  return started_.emplace_back(state);
}

}  // namespace grpojit
