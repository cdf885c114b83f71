// The `grpojit` command: its options, and its exit codes.

#include <absl/strings/numbers.h>
#include <absl/strings/str_split.h>

#include <CLI/CLI.hpp>
#include <bit>
#include <functional>
#include <iostream>

#include "lib/base/version.h"
#include "lib/prewarm/vocab_shards.h"
#include "lib/schema/tensors.h"
#include "tools/commands/commands.h"

namespace grpojit::tools {
namespace {

constexpr int kExitFailed = 1;
constexpr int kExitBadInput = 2;

using Action = std::function<absl::Status()>;

// Adds a subcommand whose options live until it has run.
template <typename Options>
std::pair<CLI::App*, Options*> add_command(CLI::App& app, const char* name, const char* description,
                                           absl::Status (*command)(const Options&),
                                           Action& action) {
  const auto options = std::make_shared<Options>();
  CLI::App* parser = app.add_subcommand(name, description);
  parser->callback([=, &action] { action = [=] { return command(*options); }; });
  if constexpr (std::is_base_of_v<CommonOptions, Options>) {
    parser->add_option("--device", options->device, "auto, cpu, cuda or cuda:N")
        ->capture_default_str();
  }
  if constexpr (std::is_base_of_v<CacheLocation, Options>) {
    parser->add_option("--cache-dir", options->cache_dir, "Instead of $GRPOJIT_CACHE_DIR");
  }
  return {parser, options.get()};
}

// Plain decimal digits. By itself CLI11 would read 032000 as octal.
CLI::Validator whole_number(int64_t least, int64_t most) {
  const auto read = [=](std::string& text) {
    int64_t number = 0;
    if (!absl::SimpleAtoi(text, &number) || number < least || number > most) {
      return concat("'", text, "' is not a whole number from ", least, " to ", most,
                    ", written without separators");
    }
    text = std::to_string(number);
    return std::string();
  };
  return {read, ""};
}

CLI::Validator up_to(int64_t most) { return whole_number(1, most); }

CLI::Validator seconds_up_to(double most) {
  const auto read = [=](const std::string& text) {
    double seconds = 0;
    if (absl::SimpleAtod(text, &seconds) && seconds >= 0 && seconds <= most) return std::string();
    return concat("'", text, "' is not a number of seconds from 0 to ", most);
  };
  return {read, ""};
}

void add_settings(CLI::App& parser, std::vector<std::string>& settings) {
  parser.add_option("--set", settings, "A setting of the loss, as name=value; repeatable")
      ->allow_extra_args(false);
}

void add_route(CLI::App& parser, std::string& route) {
  parser.add_option("--route", route, "auto, fused, lean, portable or portable_lean")
      ->capture_default_str();
}

void add_run(CLI::App& app, Action& action) {
  const auto [parser, options] =
      add_command(app, "run", "Compute a case file's loss and gradients", run_command, action);
  parser->add_option("case", options->path, "A safetensors case file")->required();
  add_settings(*parser, options->settings);
  parser->add_option("--out", options->out, "Write the results to this safetensors file");
  parser->add_flag("--check", options->check, "Compare with the case's expected.* tensors");
  add_route(*parser, options->route);
  parser->add_option("--workspace-limit", options->workspace_limit, "A size, such as 256MiB");
}

void add_demo(CLI::App& app, Action& action) {
  const auto [parser, options] =
      add_command(app, "demo", "Train a tiny policy with GRPO", demo_command, action);
  parser->add_option("--steps", options->steps, "Rollouts to learn from")
      ->transform(up_to(100000))
      ->capture_default_str();
  parser->add_option("--seed", options->seed, "Of the sampler")
      ->transform(whole_number(0, UINT32_MAX))
      ->capture_default_str();
}

void add_bench(CLI::App& app, Action& action) {
  const auto [parser, options] =
      add_command(app, "bench", "Time the workloads against their floors", bench_command, action);
  parser
      ->add_option("--only", options->only,
                   "Workloads or trials, such as dense,logits-*/loss,latency")
      ->delimiter(',');
  parser
      ->add_option("--json", options->json,
                   "Also write the results to this file; - or nothing for stdout")
      ->expected(0, 1)
      ->default_str("-");
  parser->add_option("--rollout", options->rollout,
                     "The file of the workload real, from python -m grpojit.tolerance --save");
  parser->add_option("--rounds", options->rounds, "Timings to take the median of")
      ->transform(up_to(1000))
      ->capture_default_str();
  parser
      ->add_option("--sample-seconds", options->sample_seconds,
                   "How long each timing repeats its work")
      ->check(seconds_up_to(60))
      ->capture_default_str();
  parser->add_option("--positions", options->positions, "Instead of each workload's T")
      ->transform(up_to(1 << 20));
  parser->add_option("--hidden", options->hidden, "Instead of each workload's H")
      ->transform(up_to(1 << 20));
  parser->add_option("--vocab", options->vocab, "Instead of each workload's V")
      ->transform(up_to(1 << 24));
  parser->add_option("--config", options->configs,
                     "Force a kernel family's config, as FAMILY:CONFIG");
  parser->add_flag("--sweep", options->sweep, "Also time every config of every family");
  parser->add_flag("--profile", options->profile, "Also time each kernel");
}

void add_emit(CLI::App& app, Action& action) {
  const auto [parser, options] = add_command(
      app, "emit", "Show a problem's kernels, for any architecture", emit_command, action);
  parser->add_option("--op", options->op, "An operation, such as linear_grpo_loss")
      ->capture_default_str();
  parser->add_option("--vocab", options->vocab, "V")->transform(up_to(kMaxColumns));
  parser->add_option("--hidden", options->hidden, "H, for the linear operations")
      ->transform(up_to(kMaxColumns));
  parser->add_option("--dtype", options->dtype, "bf16, fp16 or fp32")->capture_default_str();
  parser->add_flag("--bias", options->bias, "The head has a bias");
  parser->add_flag("--with-tolerance", options->with_tolerance,
                   "The call has a gradient_tolerance");
  parser->add_option("--arch", options->arch, "sm_80 or later, or host")->capture_default_str();
  add_settings(*parser, options->settings);
  add_route(*parser, options->route);
  parser->add_option("--family", options->family,
                     "One of the kernel families that the summary lists");
  parser->add_option("--config", options->config, "One of that family's configs");
  parser->add_option("--format", options->format, "summary, source, ptx or cubin")
      ->capture_default_str();
  parser->add_option("--out", options->out, "Write to this file");
}

template <typename Value>
CLI::Option* add_list(CLI::App& parser, const char* name, std::vector<Value>& values,
                      const char* description) {
  return parser.add_option(name, values, description)->delimiter(',')->allow_extra_args(false);
}

bool is_power_of_two(const std::string& digits) {
  unsigned number = 0;
  return !digits.starts_with('0') && absl::SimpleAtoi(digits, &number) &&
         std::has_single_bit(number);
}

// In 151,936 the comma may as well separate thousands, so that is refused. Only token counts that
// are both powers of two, as in 64,256, are plainly two.
void add_sizes(CLI::App& parser, const std::string& flag, std::vector<int>& sizes,
               const char* description, int64_t most) {
  const auto read = [=, &sizes](const std::vector<std::string>& lists) {
    sizes.clear();
    for (const std::string& list : lists) {
      const std::vector<std::string> items = absl::StrSplit(list, ',');
      for (size_t i = 0; i < items.size(); ++i) {
        if (i > 0 && items[i - 1].size() <= 3 && items[i].size() == 3 &&
            !(flag == "--tokens" && is_power_of_two(items[i - 1]) && is_power_of_two(items[i]))) {
          throw CLI::ValidationError(
              flag, concat(items[i - 1], ",", items[i], " may be one size or two. For one, write ",
                           items[i - 1], items[i], "; for two, give ", flag, " twice"));
        }
        std::string size = items[i];
        if (const std::string fault = up_to(most)(size); !fault.empty())
          throw CLI::ValidationError(flag, fault);
        sizes.push_back(std::stoi(size));
      }
    }
  };
  parser.add_option_function<std::vector<std::string>>(flag, read, description)
      ->allow_extra_args(false)
      ->type_name("N,...");
}

void add_problems(CLI::App& parser, ProblemOptions& options) {
  parser.add_option("manifest", options.manifest, "A JSON manifest of problems");
  add_list(parser, "--model", options.models,
           "Hugging Face config.json files, their folders, or Hub ids");
  add_sizes(parser, "--vocab", options.vocabs, "Values of V", kMaxColumns);
  add_sizes(parser, "--hidden", options.hiddens,
            "Values of H; without one, only the operations on logits", kMaxColumns);
  add_list(parser, "--dtype", options.dtypes, "bf16 (the default), fp16 or fp32");
  add_list(parser, "--loss-type", options.loss_types, "dapo (the default), grpo, cispo and so on");
  add_settings(parser, options.settings);
  parser.add_flag("--bias", options.bias, "The head has a bias");
  parser.add_flag("--softcap", options.softcap, "The logits are capped");
  parser
      .add_option("--tensor-parallel", options.tensor_parallel,
                  "The ranks that the vocabulary is split over")
      ->transform(up_to(kMaxTensorParallel));
}

void add_prewarm(CLI::App& app, Action& action) {
  const auto [parser, options] =
      add_command(app, "prewarm", "Compile all that some problems can launch, with no GPU",
                  prewarm_command, action);
  add_problems(*parser, *options);
  add_list(*parser, "--arch", options->archs,
           "Such as sm_90,sm_100,host; by default this machine's");
  parser
      ->add_option("-j,--jobs", options->jobs, "Compiles at once; by default one to each processor")
      ->transform(up_to(1024));
  parser->add_flag("--json", options->json, "Print the counts as JSON");
}

void add_tune(CLI::App& app, Action& action) {
  const auto [parser, options] =
      add_command(app, "tune", "Time the configs of some problems, and record the winners",
                  tune_command, action);
  add_problems(*parser, *options);
  add_list(*parser, "--op", options->ops, "Operations, such as linear_grpo_loss; by default all");
  add_sizes(*parser, "--tokens", options->tokens, "Token counts; by default 64,256,1024,4096,8192",
            kMaxTokens);
  add_route(*parser, options->route);
  parser->add_option("--workspace-limit", options->workspace_limit, "A size, such as 256MiB");
  parser->add_option("--seconds", options->seconds, "The time for each tuning")
      ->check(seconds_up_to(86400));
}

void add_cache(CLI::App& app, Action& action) {
  const auto [parser, options] =
      add_command(app, "cache", "Inspect, trim or carry the cache", cache_command, action);
  parser->add_option("action", options->action, "list, verify, prune, clear, export or import")
      ->required();
  parser->add_option("bundle", options->bundle, "The file to export or import");
  parser->add_option("--max-size", options->max_size,
                     "What prune leaves; by default $GRPOJIT_CACHE_SIZE_LIMIT, or 1GiB");
  parser->add_flag("--json", options->json, "Print JSON");
}

void add_checks(CLI::App& app, Action& action) {
  add_command(app, "doctor", "Report what is installed, and the cure for what is not",
              doctor_command, action);
  const auto [parser, options] = add_command(
      app, "selftest", "Check every kernel that the device can run", selftest_command, action);
  parser->add_option("--deadline", options->deadline, "The seconds that an unproven route gets")
      ->transform(up_to(86400))
      ->capture_default_str();
  // These two are for the command itself and for its tests.
  parser->add_flag("--as-child", options->as_child)->group("");
  parser->add_option("--rehearse", options->rehearsal)->group("");
}

void add_config(CLI::App& app, Action& action) {
  const auto [parser, options] = add_command(
      app, "config", "Print where the installed files are, for a build", config_command, action);
  parser->add_flag("--cmake-dir", options->cmake_dir, "For CMake's grpojit_DIR");
  parser->add_flag("--include-dir", options->include_dir, "The headers");
  parser->add_flag("--lib-dir", options->lib_dir, "The libraries");
}

int run(int argc, char** argv) {
  CLI::App app("GRPO kernels, specialised at run time.", "grpojit");
  app.set_version_flag("--version", kVersion);
  app.require_subcommand(0, 1);
  Action action;
  for (const auto add : {add_run, add_demo, add_prewarm, add_tune, add_cache, add_checks, add_bench,
                         add_emit, add_config})
    add(app, action);
  try {
    app.parse(argc, argv);
  } catch (const CLI::ParseError& error) {
    return app.exit(error) == 0 ? 0 : kExitBadInput;
  }
  if (!action) {
    std::cerr << app.help();
    return kExitBadInput;
  }
  const absl::Status status = action();
  if (status.ok()) return 0;
  std::fflush(stdout);
  std::cerr << "grpojit: " << status.message() << '\n';
  return absl::IsInvalidArgument(status) ? kExitBadInput : kExitFailed;
}

}  // namespace
}  // namespace grpojit::tools

int main(int argc, char** argv) {
  try {
    return grpojit::tools::run(argc, argv);
  } catch (const std::exception& error) {
    std::cerr << "grpojit: " << error.what() << '\n';
    return grpojit::tools::kExitFailed;
  }
}
