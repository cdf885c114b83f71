// Gives a call its loaded kernels: the best guesses, those of a tuning record, or those that win a
// tuning now.
#pragma once

#include <map>
#include <memory>
#include <tuple>

#include "lib/ops/operations.h"
#include "lib/tune/search.h"

namespace grpojit {

// A family that is listed takes that config and is never tuned.
using ForcedConfigs = std::map<kernels::Family, kernels::Config>;

// For the project's own tools and tests.
struct ChooserHooks {
  ForcedConfigs forced;
  bool ignore_stored_records = false;
  bool trust_fused = false;  // Even where it has no proof.
  std::function<void(const std::string& subject, const tune::Contest&)> on_tuned;
};

using SharedKernels = std::shared_ptr<const kernels::KernelSet>;

// Thread-safe. Call it inside the device's `enter`.
class KernelChooser {
 public:
  struct Request {
    const head::Call& call;
    const head::Schedule& schedule;
    Autotune autotune;
    jit::Device& device;
    jit::Stream stream;
  };

  struct Choice {
    const SharedKernels* kernels;  // It lives as long as the chooser.
    bool settled;                  // Whether the same request will always get it.
  };

  KernelChooser(jit::KernelCache& kernel_cache, cache::Store& store, Telemetry& telemetry,
                double budget_seconds, ChooserHooks hooks)
      : kernel_cache_(kernel_cache),
        store_(store),
        telemetry_(telemetry),
        budget_seconds_(budget_seconds),
        hooks_(std::move(hooks)) {}

  absl::StatusOr<Choice> choose(const Request& request);
  // How long a call like this one takes on scratch memory.
  absl::StatusOr<double> time(const Request& request);

  // The steps of a tuning that the background tuner shares.
  std::vector<kernels::Family> untuned_families(const Request& request);
  std::vector<tune::Contest> load_contests(const Request& request,
                                           const std::vector<kernels::Family>& families);
  // A winner that is not `conclusive` is only logged, so that a later tuning may do better.
  void keep_result(const Request& request, const tune::Contest& contest, bool conclusive = true);

 private:
  using Key = std::tuple<Problem, Route, int, Autotune, const jit::Device*, jit::Partition>;

  absl::StatusOr<SharedKernels> load(const Request& request);
  absl::StatusOr<kernels::LoadedFamily> load_any_config(const Request& request,
                                                        kernels::Family family);
  std::optional<kernels::Config> find_record(const Request& request, kernels::Family family);
  std::optional<kernels::Config> recorded_config(const Request& request, kernels::Family family);
  absl::Status with_trial(
      const Request& request, kernels::KernelSet kernels,
      absl::FunctionRef<absl::Status(tune::Trial&, const kernels::KernelSet&)> use);
  absl::Status run_contests(const Request& request, const kernels::KernelSet& kernels,
                            std::vector<tune::Contest>& contests);
  void tune(const Request& request, const std::vector<kernels::Family>& families,
            kernels::KernelSet& kernels);

  jit::KernelCache& kernel_cache_;
  cache::Store& store_;
  Telemetry& telemetry_;
  double budget_seconds_;
  ChooserHooks hooks_;
  jit::OnceMap<Key, SharedKernels> sets_;
  jit::OnceMap<std::string, kernels::Config> winners_;  // Of this process's tunings, by subject.
};

}  // namespace grpojit
