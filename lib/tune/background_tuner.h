// Autotune::kBackground. The best guess runs at once, while the other configs compile on another
// thread. They are checked on a miniature call, and then take turns in the application's own
// calls. So no call waits for a timing, and none needs a copy of its tensors.
#pragma once

#include <memory>

#include "lib/tune/compile_queue.h"
#include "lib/tune/kernel_chooser.h"

namespace grpojit {

// Thread-safe. Call it inside the device's `enter`.
class BackgroundTuner {
 public:
  using Request = KernelChooser::Request;

  BackgroundTuner(KernelChooser& chooser, jit::KernelCache& kernel_cache, Telemetry& telemetry);
  ~BackgroundTuner();
  BackgroundTuner(const BackgroundTuner&) = delete;
  BackgroundTuner& operator=(const BackgroundTuner&) = delete;

  // The best kernels so far. Until the choice is settled, calls go through `execute`.
  absl::StatusOr<KernelChooser::Choice> choose(const Request& request);

  // Queues the call, and takes its tuning a step further. No failure of a tuning fails the call.
  absl::Status execute(const Request& request, const kernels::KernelSet& best,
                       const Launch& launch);

 private:
  struct Tuning;
  using Key = std::tuple<Problem, Route, int, const jit::Device*>;

  Tuning& tuning_for(const Request& request);
  absl::Status advance(const Request& request, const kernels::KernelSet& best, Tuning& tuning);
  void start_compiling(const Request& request, Tuning& tuning);
  absl::Status start_search(const Request& request, const kernels::KernelSet& best, Tuning& tuning);
  void adopt_winners(const Request& request, const kernels::KernelSet& best, Tuning& tuning);

  KernelChooser& chooser_;
  jit::KernelCache& kernel_cache_;
  Telemetry& telemetry_;
  jit::OnceMap<Key, std::unique_ptr<Tuning>> tunings_;
  tune::CompileQueue compile_queue_;
};

}  // namespace grpojit
