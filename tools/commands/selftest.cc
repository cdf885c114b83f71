#include <absl/strings/str_format.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <set>
#include <thread>

#include "cache/files.h"
#include "lib/jit/parallel.h"
#include "lib/runtime/engine.h"
#include "tools/case/watched_device.h"
#include "tools/commands/commands.h"
#include "tools/selftest/checks.h"
#include "tools/selftest/rehearsal_device.h"

namespace grpojit::tools {
namespace {

absl::Status run_checks(const std::vector<NamedCheck>& checks, RuntimeOptions runtime,
                        jit::Device& real) {
  runtime.autotune = Autotune::kOff;
  runtime.no_compile = false;
  runtime.record_manifest = "";
  std::mutex mutex;
  std::set<std::string> run;
  WatchedDevice device(real, [&](const std::string& name, jit::Stream /*stream*/, auto work) {
    if (const std::lock_guard lock(mutex); !name.starts_with("library")) run.insert(name);
    return work();
  });
  std::atomic<int> failures = 0;
  jit::run_jobs(checks.size(), jit::available_processors(), [&](size_t i) {
    Rig rig{runtime, device};
    const absl::Status status = checks[i].run(rig);
    failures += status.ok() ? 0 : 1;
    absl::PrintF("%s\n", status.ok() ? "ok      " + checks[i].name
                                     : concat("FAILED  ", checks[i].name, ": ", status.message()));
    std::fflush(stdout);
  });
  if (failures > 0)
    return absl::AbortedError(concat(failures.load(), " of ", checks.size(), " checks failed"));
  absl::PrintF("%d checks of %d kernels passed\n", checks.size(), run.size());
  for (const auto& [kernel, name] : device.loaded()) {
    if (run.insert(name).second && !real.info().target.fused_needs_proof)
      absl::PrintF("not run: %s\n", name);
  }
  return absl::OkStatus();
}

// A kernel that faults spoils its whole process, and one that hangs would hold it for good.
absl::Status try_fused_route_in_child(const SelftestOptions& options) {
  std::vector<std::string> words{"grpojit", "selftest", "--as-child", "--device", options.device};
  if (options.cache_dir) words.insert(words.end(), {"--cache-dir", *options.cache_dir});
  if (!options.rehearsal.empty()) words.insert(words.end(), {"--rehearse", options.rehearsal});
  std::vector<char*> arguments(words.size() + 1);
  std::ranges::transform(words, arguments.begin(), [](std::string& word) { return word.data(); });
  std::fflush(stdout);
  pid_t child = 0;
  errno = posix_spawn(&child, "/proc/self/exe", nullptr, nullptr, arguments.data(), environ);
  if (errno != 0) return cache::error_from_errno("start", "a child process");

  const auto deadline = std::chrono::steady_clock::now() + std::chrono::seconds(options.deadline);
  int status = -1;
  while (waitpid(child, &status, WNOHANG) == 0) {
    if (std::chrono::steady_clock::now() > deadline) {
      // It is not waited for, since a process inside a stuck driver may never end.
      kill(child, SIGKILL);
      return absl::DeadlineExceededError(
          concat("its checks did not end in ", options.deadline, " s"));
    }
    std::this_thread::sleep_for(std::chrono::milliseconds(20));
  }
  return status == 0 ? absl::OkStatus() : absl::AbortedError("its checks failed");
}

absl::Status prove_fused_route(const SelftestOptions& options, jit::Device& device) {
  if (settings_for(options.runtime_options()).store.directory.empty())
    return invalid("there is no cache directory to record the result in; give --cache-dir");
  const absl::Status tried = try_fused_route_in_child(options);
  const absl::Status recorded =
      Engine(options.runtime_options()).fused_gate().record_self_test(device, tried.ok());
  if (!tried.ok())
    return absl::AbortedError(concat("the fused route stays closed, since ", tried.message()));
  GRPOJIT_RETURN_IF_ERROR(recorded);
  absl::PrintF("The fused route is now open on %s, to all that use this cache.\n",
               device.info().model);
  return absl::OkStatus();
}

}  // namespace

absl::Status selftest_command(const SelftestOptions& options) {
  GRPOJIT_ASSIGN_OR_RETURN(const Device chosen, options.parse_device());
  GRPOJIT_ASSIGN_OR_RETURN(jit::Device * device, open_device(chosen));
  std::optional<RehearsalDevice> rehearsal;
  if (!options.rehearsal.empty()) {
    static constexpr std::string_view kNames[] = {"right", "wrong", "stuck"};
    GRPOJIT_ASSIGN_OR_RETURN(const size_t index, find_name("rehearsal", options.rehearsal, kNames));
    if (!device->info().target.has_wgmma) return invalid("a rehearsal needs a Hopper GPU");
    device = &rehearsal.emplace(*device, static_cast<Rehearsal>(index));
  }
  if (options.as_child) return run_checks(fused_route_checks(), options.runtime_options(), *device);

  const Target& target = device->info().target;
  absl::PrintF("%s (%s)\n", device->info().model, target.name);
  if (!rehearsal)
    GRPOJIT_RETURN_IF_ERROR(run_checks(open_checks(target), options.runtime_options(), *device));
  return target.fused_needs_proof ? prove_fused_route(options, *device) : absl::OkStatus();
}

}  // namespace grpojit::tools
