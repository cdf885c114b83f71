#include <absl/strings/str_format.h>
#include <fnmatch.h>
#include <llvm/ADT/MapVector.h>

#include <algorithm>
#include <cmath>
#include <numeric>
#include <set>

#include "lib/base/json.h"
#include "tools/bench/latency.h"
#include "tools/bench/timing.h"
#include "tools/bench/trials.h"
#include "tools/case/watched_device.h"
#include "tools/commands/commands.h"

namespace grpojit::tools {
namespace {

namespace json = llvm::json;

constexpr double kStatisticsTolerance = 2e-4;

double gradient_tolerance(DType dtype) { return dtype == DType::kFloat32 ? 1e-4 : 5e-3; }

absl::StatusOr<ForcedConfigs> parse_forced(const std::vector<std::string>& texts,
                                           const Target& target) {
  const std::vector<op::Family> families = registry::families_on(target);
  std::vector<std::string_view> names(families.size());
  std::ranges::transform(families, names.begin(), [](op::Family family) { return family->name; });
  ForcedConfigs forced;
  for (const std::string_view text : texts) {
    const size_t colon = text.find(':');
    if (colon == std::string_view::npos)
      return invalid("--config is '", text, "'; wanted FAMILY:CONFIG");
    GRPOJIT_ASSIGN_OR_RETURN(const size_t index, find_name("family", text.substr(0, colon), names));
    const op::Family family = families[index];
    GRPOJIT_ASSIGN_OR_RETURN(forced[family], op::parse_config(text.substr(colon + 1)));
  }
  return forced;
}

std::string format_error(double error) { return error < 0 ? "-" : absl::StrFormat("%.1e", error); }
json::Value json_error(double error) {
  return error >= 0 && std::isfinite(error) ? json::Value(error) : nullptr;
}

class Benchmark {
 public:
  Benchmark(const BenchOptions& options, ForcedConfigs forced, jit::Device& device)
      : options_(options),
        forced_(std::move(forced)),
        device_(device),
        engine_(options.runtime_options(), {forced_}),
        table_(options.json == "-" ? stderr : stdout) {}

  absl::Status run() {
    std::vector<Suite> suites = standard_suites(
        {.positions = options_.positions, .hidden = options_.hidden, .vocab = options_.vocab},
        device_.info().target);
    Case rollout;
    if (!options_.rollout.empty()) {
      GRPOJIT_ASSIGN_OR_RETURN(rollout, read_case(options_.rollout));
      GRPOJIT_ASSIGN_OR_RETURN(suites.emplace_back(), real_suite(rollout));
    }
    const bool times_host = select("latency");
    for (Suite& suite : suites) {
      std::erase_if(suite.trials, [&](const Trial& trial) {
        return !select(suite.shape.name + "/" + trial.name);
      });
    }
    for (const std::string& pattern : options_.only) {
      if (matched_.contains(pattern)) continue;
      return invalid(
          "--only matches nothing with '", pattern,
          "'; names look like dense, logits-32000/loss or latency, and real needs --rollout");
    }

    absl::FPrintF(table_, "%s (%s)\n", device_.info().model, device_.info().target.name);
    if (times_host) GRPOJIT_RETURN_IF_ERROR(run_latencies());
    for (const auto& [shape, trials] : suites) {
      if (trials.empty()) continue;
      GRPOJIT_ASSIGN_OR_RETURN(const auto workload, Workload::create(shape, engine_, device_));
      for (const Trial& trial : trials) GRPOJIT_RETURN_IF_ERROR(run_trial(*workload, trial));
    }
    if (longest_tuning_ > 0) report_latency({"longest tuning", longest_tuning_, 10});
    if (!options_.json.empty()) GRPOJIT_RETURN_IF_ERROR(write_json());
    return wrong_ ? absl::AbortedError("a result is outside its tolerance") : absl::OkStatus();
  }

 private:
  bool select(const std::string& name) {
    bool selected = options_.only.empty();
    for (const std::string& pattern : options_.only) {
      for (const char* rest : {"", "/*", "-[0-9]*/*"}) {
        if (fnmatch((pattern + rest).c_str(), name.c_str(), 0) != 0) continue;
        matched_.insert(pattern);
        selected = true;
      }
    }
    return selected;
  }

  // The targets are for the standard shapes on Hopper.
  bool has_targets() const {
    return device_.info().target.has_wgmma && options_.positions == 0 && options_.hidden == 0 &&
           options_.vocab == 0;
  }

  absl::Status run_latencies() {
    GRPOJIT_ASSIGN_OR_RETURN(const Latency cold, cold_start(device_));
    GRPOJIT_ASSIGN_OR_RETURN(std::vector<Latency> all,
                             warm_calls(options_.runtime_options(), device_));
    all.insert(all.begin(), cold);
    if (device_.info().target.is_gpu) {
      GRPOJIT_ASSIGN_OR_RETURN(all.emplace_back(),
                               cached_start(options_.runtime_options(), device_));
      GRPOJIT_ASSIGN_OR_RETURN(const std::vector<Latency> stalls, background_stalls(device_));
      all.insert(all.end(), stalls.begin(), stalls.end());
    }
    for (const Latency& latency : all) report_latency(latency);
    return absl::OkStatus();
  }

  void report_latency(const Latency& latency) {
    absl::FPrintF(table_, "%-40s %12.1f us%s\n", latency.name, latency.seconds * 1e6,
                  has_targets() && latency.seconds > latency.target ? "  MISSED" : "");
    latencies_.push_back(json::Object{
        {"name", latency.name}, {"seconds", latency.seconds}, {"target_seconds", latency.target}});
  }

  absl::Status run_trial(Workload& workload, const Trial& trial) {
    GRPOJIT_ASSIGN_OR_RETURN(const Prepared floor, trial.floor.prepare(workload, engine_, device_));
    const double before = engine_.counters().tuning_seconds;
    GRPOJIT_ASSIGN_OR_RETURN(const Prepared tuned, trial.prepare(workload, engine_, device_));
    longest_tuning_ = std::max(longest_tuning_, engine_.counters().tuning_seconds - before);
    GRPOJIT_RETURN_IF_ERROR(measure(workload, trial, tuned, floor, ""));
    if (options_.profile) GRPOJIT_RETURN_IF_ERROR(profile(workload, trial));
    return options_.sweep ? sweep(workload, trial, tuned) : absl::OkStatus();
  }

  // Each family once for each workload and plan. The other families keep their tuned configs.
  absl::Status sweep(Workload& workload, Trial trial, const Prepared& tuned) {
    trial.floor.name = "tuned";
    for (const auto& [family, configs] : tuned.configs) {
      if (configs.size() == 1 || !swept_.emplace(workload.shape().name, tuned.plan, family).second)
        continue;
      for (const op::Config& config : configs) {
        ForcedConfigs forced = forced_;
        forced[family] = config;
        Engine engine(options_.runtime_options(), {forced});
        GRPOJIT_ASSIGN_OR_RETURN(const Prepared prepared, trial.prepare(workload, engine, device_));
        GRPOJIT_RETURN_IF_ERROR(
            measure(workload, trial, prepared, tuned, concat(family->name, ":", config.text())));
      }
    }
    return absl::OkStatus();
  }

  // Checks the result, then times it.
  absl::Status measure(Workload& workload, const Trial& trial, const Prepared& prepared,
                       const Prepared& floor, const std::string& config) {
    GRPOJIT_RETURN_IF_ERROR(workload.reset_outputs());
    GRPOJIT_RETURN_IF_ERROR(prepared.run());
    GRPOJIT_ASSIGN_OR_RETURN(const Errors errors, prepared.own_errors
                                                      ? prepared.own_errors()
                                                      : workload.errors(trial.checks));
    GRPOJIT_ASSIGN_OR_RETURN(const PairedTimes times,
                             time_against_floor(device_, prepared.run, floor.run, options_.rounds,
                                                options_.sample_seconds));
    report(workload.shape(), trial, config, prepared, errors, times);
    if (!trial.checks.gradient_work) return absl::OkStatus();
    GRPOJIT_ASSIGN_OR_RETURN(const Array work, workload.stage().fetch("gradient_work"));
    const std::vector shares{work.get(0), work.get(1)};
    absl::FPrintF(table_, "    share of the GEMMs done: dX %.3f, dW %.3f\n", shares[0], shares[1]);
    (*results_.back().getAsObject())["gradient_work"] = shares;
    return absl::OkStatus();
  }

  void report(const WorkloadShape& shape, const Trial& trial, const std::string& config,
              const Prepared& prepared, const Errors& errors, const PairedTimes& times) {
    if (results_.empty()) {
      absl::FPrintF(table_, "%-28s %9s %9s %-11s %6s %6s %8s %7s %7s %7s %7s\n", "trial", "ms",
                    "floor ms", "floor", "ratio", "target", "MiB", "logprob", "entropy", "dX",
                    "dW");
    }
    const double ratio = times.seconds / times.floor_seconds;
    const double target = has_targets() && config.empty() ? trial.target : 0;
    const bool right = errors.logprob <= kStatisticsTolerance &&
                       errors.entropy <= kStatisticsTolerance &&
                       errors.grad_input <= gradient_tolerance(shape.input_dtype) &&
                       errors.grad_weight <= gradient_tolerance(shape.weight_dtype);
    wrong_ = wrong_ || !right;
    absl::FPrintF(table_, "%-28s %9.3f %9.3f %-11s %6.3f %6s %8.1f %7s %7s %7s %7s%s%s%s\n",
                  config.empty() ? shape.name + "/" + trial.name : "", times.seconds * 1e3,
                  times.floor_seconds * 1e3, trial.floor.name, ratio,
                  target > 0 ? absl::StrFormat("%.2f", target) : "-",
                  std::ldexp(static_cast<double>(prepared.memory_bytes), -20),
                  format_error(errors.logprob), format_error(errors.entropy),
                  format_error(errors.grad_input), format_error(errors.grad_weight),
                  target > 0 && ratio > target ? "  MISSED" : "", right ? "" : "  WRONG",
                  config.empty() ? "" : "  " + config);
    std::fflush(table_);
    results_.push_back(
        json::Object{{"workload", shape.name},
                     {"trial", trial.name},
                     {"config", config},
                     {"tokens", trial.checks.tokens > 0 ? trial.checks.tokens : shape.tokens()},
                     {"hidden", shape.hidden},
                     {"vocab", shape.vocab},
                     {"plan", prepared.plan},
                     {"seconds", times.seconds},
                     {"floor", trial.floor.name},
                     {"floor_seconds", times.floor_seconds},
                     {"ratio", ratio},
                     {"target", target > 0 ? json::Value(target) : nullptr},
                     {"memory_bytes", prepared.memory_bytes},
                     {"logprob_error", json_error(errors.logprob)},
                     {"entropy_error", json_error(errors.entropy)},
                     {"grad_input_error", json_error(errors.grad_input)},
                     {"grad_weight_error", json_error(errors.grad_weight)},
                     {"within_tolerance", right}});
  }

  absl::Status profile(Workload& workload, const Trial& trial) {
    constexpr int kRuns = 5;
    llvm::MapVector<std::string, std::vector<double>, std::map<std::string, unsigned>> launches;
    WatchedDevice watched(device_, [&](const std::string& name, jit::Stream stream, auto work) {
      GRPOJIT_ASSIGN_OR_RETURN(launches[name].emplace_back(), device_.time(stream, work));
      return absl::OkStatus();
    });
    Engine engine(options_.runtime_options(), {forced_});
    GRPOJIT_ASSIGN_OR_RETURN(const Prepared prepared, trial.prepare(workload, engine, watched));
    GRPOJIT_RETURN_IF_ERROR(prepared.run());
    launches.clear();
    for (int i = 0; i < kRuns; ++i) GRPOJIT_RETURN_IF_ERROR(prepared.run());
    absl::FPrintF(table_, "    %s\n", prepared.plan);
    for (const auto& [name, seconds] : launches) {
      absl::FPrintF(table_, "    %-24s %9.3f in %d\n", name,
                    std::reduce(seconds.begin(), seconds.end()) / kRuns * 1e3,
                    seconds.size() / kRuns);
    }
    return absl::OkStatus();
  }

  absl::Status write_json() {
    return write_output(
        options_.json,
        format_json(json::Object{{"bench_version", 1},
                                 {"device", device_.info().model},
                                 {"target", device_.info().target.name},
                                 {"compiler", device_.compiler().identity().value_or("")},
                                 {"latencies", std::move(latencies_)},
                                 {"results", std::move(results_)}},
                    2) +
            "\n");
  }

  const BenchOptions& options_;
  ForcedConfigs forced_;
  jit::Device& device_;
  Engine engine_;
  std::FILE* table_;
  json::Array latencies_;
  json::Array results_;
  std::set<std::tuple<std::string, std::string, op::Family>> swept_;
  std::set<std::string> matched_;  // The patterns of --only.
  double longest_tuning_ = 0;
  bool wrong_ = false;
};

}  // namespace

absl::Status bench_command(const BenchOptions& options) {
  GRPOJIT_ASSIGN_OR_RETURN(const Device chosen, options.parse_device());
  GRPOJIT_ASSIGN_OR_RETURN(jit::Device * device, open_device(chosen));
  GRPOJIT_ASSIGN_OR_RETURN(ForcedConfigs forced,
                           parse_forced(options.configs, device->info().target));
  BenchOptions sized = options;
  if (chosen.kind == DeviceKind::kCpu && options.positions == 0 && options.hidden == 0 &&
      options.vocab == 0) {
    absl::FPrintF(
        stderr,
        "The standard shapes are for GPUs, so this runs with --positions 16 --hidden 128.\n");
    sized.positions = 16;
    sized.hidden = 128;
  }
  return device->enter(nullptr, [&] { return Benchmark(sized, std::move(forced), *device).run(); });
}

}  // namespace grpojit::tools
