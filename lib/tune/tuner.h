// Gives a call its loaded kernels: those of a tuning record, or the best guesses until a race has
// found better. The modes differ only in which calls are timed: `on` runs the whole race at once on
// a stand-in, and `background` times the application's own calls, so that none waits for a timing.
// So does `on`, if the memory limit has no room for the stand-in.
#pragma once

#include <map>
#include <memory>
#include <tuple>

#include "lib/tune/compile_queue.h"
#include "lib/tune/race.h"
#include "lib/tune/request.h"

namespace grpojit {

// A family that is listed takes that config and is never tuned.
using ForcedConfigs = std::map<op::Family, op::Config>;

// For the project's own tools and tests.
struct TunerHooks {
  ForcedConfigs forced;
  bool ignore_stored_records = false;
  bool ignore_memory_limit = false;  // The limit still shapes the calls, but not their stand-ins.
  bool trust_fused = false;          // Even where it has no proof.
  std::function<void(const std::string& subject, const tune::Contest&)> on_tuned;
};

using SharedKernels = std::shared_ptr<const op::KernelSet>;

// Thread-safe. Call it inside the device's `enter`. No failure of a tuning fails a call.
class Tuner {
 public:
  using Run = absl::FunctionRef<absl::Status(const op::KernelSet&, jit::Device&)>;

  struct Choice {
    const SharedKernels* kernels;  // It lives as long as the tuner.
    bool is_tuning;                // If so, a later request may get others.
  };

  Tuner(jit::KernelCache& kernel_cache, cache::Store& store, Telemetry& telemetry,
        double budget_seconds, TunerHooks hooks);
  ~Tuner();
  Tuner(const Tuner&) = delete;
  Tuner& operator=(const Tuner&) = delete;

  absl::StatusOr<Choice> choose(tune::Request request);
  // Runs a call whose choice `is_tuning`, and takes the tuning a step further.
  absl::Status take_turn(const tune::Request& request, Run run);
  // How long a call like this one takes for each token.
  absl::StatusOr<double> seconds_a_token(tune::Request request);

 private:
  struct Tuning;
  using Key =
      std::tuple<std::string, Route, std::optional<int>, const jit::Device*, jit::Partition>;

  static Key key_of(const tune::Request& request);
  absl::StatusOr<std::unique_ptr<Tuning>> load(const tune::Request& request);
  std::optional<op::Config> find_record(const tune::Request& request, op::Family family,
                                        bool& is_current);
  absl::Status race_at_once(const tune::Request& request, Tuning& tuning);
  absl::Status advance(const tune::Request& request, Tuning& tuning);
  void adopt_winners(const tune::Request& request, const tune::Race& race, bool on_stand_in,
                     Tuning& tuning);
  void keep_record(const tune::Request& request, const tune::Contest& contest, bool trusted);
  void give_up_unless(const absl::Status& status, const tune::Request& request, Tuning& tuning);

  jit::KernelCache& kernel_cache_;
  cache::Store& store_;
  Telemetry& telemetry_;
  std::chrono::microseconds budget_;
  TunerHooks hooks_;
  jit::OnceMap<Key, std::unique_ptr<Tuning>> tunings_;
  jit::OnceMap<std::string, op::Config> winners_;  // Of this process's races, by subject.
  tune::CompileQueue compile_queue_;
};

}  // namespace grpojit
