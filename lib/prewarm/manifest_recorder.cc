#include "lib/prewarm/manifest_recorder.h"

#include <absl/cleanup/cleanup.h>
#include <fcntl.h>
#include <llvm/Support/FileSystem.h>
#include <unistd.h>

#include "cache/files.h"
#include "lib/base/json.h"
#include "lib/base/names.h"
#include "lib/prewarm/manifest.h"

namespace grpojit {

void ManifestRecorder::record(const op::Call& call, const Target& target) {
  if (path_.empty()) return;
  const std::lock_guard lock(mutex);
  bool is_new = archs_.insert(target.name).second;
  if (const auto model = call.model())
    is_new |= entries_.insert(format_json(manifest_entry(*model))).second;
  if (!is_new) return;
  if (const absl::Status status = merge_into_file(); !status.ok() && !std::exchange(warned_, true))
    telemetry_.log(LogLevel::kWarning,
                   concat("no manifest is recorded in ", path_, ": ", status.message()));
}

absl::Status ManifestRecorder::merge_into_file() const {
  // Each write replaces the manifest, so ranks take turns by locking a file beside it.
  const std::string lock_path = path_ + ".lock";
  const int lock = open(lock_path.c_str(), O_WRONLY | O_CREAT | O_CLOEXEC | O_NONBLOCK, 0644);
  if (lock < 0) return cache::error_from_errno("open", lock_path);
  const absl::Cleanup unlock = [lock] { close(lock); };
  if (const std::error_code error = llvm::sys::fs::tryLockFile(lock, std::chrono::seconds(30)))
    return absl::UnavailableError(concat("cannot lock ", lock_path, ": ", error.message()));

  absl::StatusOr<std::string> text = cache::read_file(path_, kMaxManifestBytes);
  if (absl::IsNotFound(text.status()) || (text.ok() && text->empty())) text = R"({"problems": []})";
  if (!text.ok()) return text.status();
  GRPOJIT_ASSIGN_OR_RETURN(const Manifest stored, decode_manifest(*text));
  GRPOJIT_ASSIGN_OR_RETURN(const llvm::json::Value root, parse_json(*text));

  llvm::json::Array problems;
  for (const auto& [name, value] : *root.getAsObject()) {
    if (normalise_name(name.str()) == "problems") problems = *value.getAsArray();
  }
  for (const std::string& entry_text : entries_) {
    GRPOJIT_ASSIGN_OR_RETURN(llvm::json::Value entry, parse_json(entry_text));
    if (std::find(problems.begin(), problems.end(), entry) == problems.end())
      problems.push_back(std::move(entry));
  }
  std::set<std::string> archs = archs_;
  archs.insert(stored.archs.begin(), stored.archs.end());
  // The lowest that serves, so that an older release can still read the file.
  const bool has_attention = std::ranges::any_of(problems, [](const llvm::json::Value& problem) {
    return problem.getAsObject()->get("head_size") != nullptr;
  });
  const std::string merged =
      format_json(llvm::json::Object{{"manifest_version", has_attention ? kManifestVersion : 1},
                                     {"arch", llvm::json::Array(archs)},
                                     {"problems", std::move(problems)}},
                  2) +
      "\n";
  // Past a limit, the file would no longer open.
  GRPOJIT_RETURN_IF_ERROR(decode_manifest(merged).status());
  return cache::write_file_atomically(path_, merged);
}

}  // namespace grpojit
