#include <absl/strings/str_format.h>

#include <chrono>

#include "lib/base/json.h"
#include "lib/runtime/engine.h"
#include "tools/commands/commands.h"

namespace grpojit::tools {

absl::Status prewarm_command(const PrewarmCommandOptions& options) {
  GRPOJIT_ASSIGN_OR_RETURN(Manifest manifest, options.to_manifest());
  if (!options.archs.empty()) manifest.archs = options.archs;
  const std::string directory = settings_for(options.runtime_options()).store.directory;
  if (directory.empty()) return invalid("there is no cache directory to fill; give --cache-dir");

  const auto start = std::chrono::steady_clock::now();
  const auto show = [](const PrewarmProgress& progress, std::string_view module) {
    absl::FPrintF(stderr, "[%d/%d] %s\n", progress.compiled + progress.cached + progress.failed,
                  progress.total, std::string(module));
  };
  Engine engine(options.runtime_options());
  GRPOJIT_ASSIGN_OR_RETURN(const Prewarm prewarm, engine.prewarm(manifest, {options.jobs, show}));
  absl::Status status = from_public(prewarm.wait());
  const PrewarmProgress done = prewarm.progress();
  const double seconds =
      std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
  const std::string report =
      options.json ? format_json(llvm::json::Object{{"compiled", done.compiled},
                                                    {"cached", done.cached},
                                                    {"failed", done.failed},
                                                    {"seconds", seconds}})
                   : absl::StrFormat("%d compiled, %d cached and %d failed in %.1f s, into %s",
                                     done.compiled, done.cached, done.failed, seconds, directory);
  status.Update(write_output("", report + "\n"));
  return status;
}

}  // namespace grpojit::tools
