#include <absl/strings/str_format.h>

#include "cache/bundle.h"
#include "cache/files.h"
#include "lib/base/json.h"
#include "lib/runtime/environment.h"
#include "lib/schema/names.h"
#include "tools/commands/commands.h"

namespace grpojit::tools {
namespace {

class CacheCommand {
 public:
  CacheCommand(const CacheOptions& options, cache::StoreOptions store)
      : options_(options), store_(std::move(store)), directory_(store_.directory) {}

  absl::Status list() const {
    llvm::json::Array listed;
    size_t total = 0;
    GRPOJIT_RETURN_IF_ERROR(for_each_entry([&](const cache::StoredFile& file, const auto& entry) {
      const std::string label = entry.ok() ? llvm::json::fixUTF8(entry->label) : "(damaged)";
      total += file.bytes;
      listed.push_back(
          llvm::json::Object{{"key", cache::to_hex(file.key)},
                             {"bytes", file.bytes},
                             {"label", label},
                             {"damaged", !entry.ok()},
                             {"pinned", entry.ok() && entry->pinned},
                             {"used", std::chrono::system_clock::to_time_t(file.used)}});
      if (!options_.json)
        absl::PrintF("%s %10s  %s\n", cache::to_hex(file.key).substr(0, 12),
                     format_bytes(file.bytes), label);
    }));
    const size_t count = listed.size();
    return report({{"entries", std::move(listed)}, {"bytes", total}},
                  concat(count, " entries, ", format_bytes(total), ", in ", directory_.path()));
  }

  absl::Status verify() const {
    int good = 0;
    int damaged = 0;
    GRPOJIT_RETURN_IF_ERROR(
        for_each_entry([&](const cache::StoredFile& /*file*/, const auto& entry) {
          ++(entry.ok() ? good : damaged);
          if (!entry.ok()) absl::FPrintF(stderr, "%s\n", entry.status().message());
        }));
    GRPOJIT_RETURN_IF_ERROR(report({{"good", good}, {"damaged", damaged}},
                                   concat(good, " good and ", damaged, " damaged")));
    if (damaged == 0) return absl::OkStatus();
    return absl::DataLossError(
        "the cache has damaged entries; a call, a prewarm or an import replaces them");
  }

  absl::Status prune() const {
    size_t limit = store_.size_limit;
    if (!options_.max_size.empty()) {
      GRPOJIT_ASSIGN_OR_RETURN(limit, parse_bytes("--max-size", options_.max_size));
    }
    return report_removed(cache::prune(directory_, limit));
  }

  absl::Status clear() const { return report_removed(cache::clear(directory_)); }

  absl::Status export_bundle() const {
    GRPOJIT_RETURN_IF_ERROR(check_trust());
    std::vector<cache::Entry> entries;
    GRPOJIT_RETURN_IF_ERROR(
        for_each_entry([&](const cache::StoredFile& /*file*/, const auto& entry) {
          if (entry.ok()) return entries.push_back(*entry);
          absl::FPrintF(stderr, "grpojit: warning: %s; it is left out\n", entry.status().message());
        }));
    if (entries.empty()) return invalid(directory_.path(), " has no entries to export");
    std::ranges::sort(entries, {}, &cache::Entry::key);
    GRPOJIT_ASSIGN_OR_RETURN(const std::string bytes, cache::encode_bundle(entries));
    GRPOJIT_RETURN_IF_ERROR(write_output(options_.bundle, bytes));
    return report({{"exported", entries.size()}, {"bytes", bytes.size()}},
                  concat("exported ", entries.size(), " entries, ", format_bytes(bytes.size()),
                         ", to ", options_.bundle));
  }

  absl::Status import_bundle() const {
    const auto bytes =
        cache::read_file(options_.bundle, cache::kMaxBundleBytes, cache::kBundleMagic);
    if (!bytes.ok()) return invalid(bytes.status().message());
    auto entries = cache::decode_bundle(*bytes);
    if (!entries.ok())
      return invalid(options_.bundle, " is not a usable bundle: ", entries.status().message());
    GRPOJIT_RETURN_IF_ERROR(check_trust());
    if (bytes->size() > store_.size_limit) {
      return absl::ResourceExhaustedError(concat(
          "the bundle takes ", format_bytes(bytes->size()), " and the cache's size limit is ",
          format_bytes(store_.size_limit), "; raise GRPOJIT_CACHE_SIZE_LIMIT"));
    }
    for (cache::Entry& entry : *entries) {
      entry.pinned = true;
      GRPOJIT_RETURN_IF_ERROR(directory_.write(entry));
    }
    return report({{"imported", entries->size()}},
                  concat("imported ", entries->size(), " entries into ", directory_.path()));
  }

 private:
  template <typename Visit>
  absl::Status for_each_entry(Visit visit) const {
    GRPOJIT_ASSIGN_OR_RETURN(const std::vector<cache::StoredFile> files, directory_.files());
    for (const cache::StoredFile& file : files) {
      if (file.temporary) continue;
      const absl::StatusOr<cache::Entry> entry = directory_.read(file.key);
      // Another process may have pruned it.
      if (!absl::IsNotFound(entry.status())) visit(file, entry);
    }
    return absl::OkStatus();
  }

  absl::Status check_trust() const {
    absl::Status status = store_.trust_shared ? absl::OkStatus() : directory_.check_private();
    if (status.ok()) return status;
    return {status.code(),
            concat(status.message(), "; set GRPOJIT_CACHE_TRUST_SHARED=1 if you trust them")};
  }

  absl::Status report(std::initializer_list<llvm::json::Object::KV> fields,
                      const std::string& text) const {
    return write_output("",
                        (options_.json ? format_json(llvm::json::Object(fields)) : text) + "\n");
  }

  absl::Status report_removed(const absl::StatusOr<cache::Removed>& removed) const {
    if (!removed.ok()) return removed.status();
    return report({{"removed", removed->files}, {"bytes", removed->bytes}},
                  concat("removed ", removed->files, " files, ", format_bytes(removed->bytes)));
  }

  const CacheOptions& options_;
  cache::StoreOptions store_;
  cache::Directory directory_;
};

}  // namespace

absl::Status cache_command(const CacheOptions& options) {
  static constexpr std::string_view kNames[] = {"list",  "verify", "prune",
                                                "clear", "export", "import"};
  static constexpr std::array kActions{&CacheCommand::list,          &CacheCommand::verify,
                                       &CacheCommand::prune,         &CacheCommand::clear,
                                       &CacheCommand::export_bundle, &CacheCommand::import_bundle};
  GRPOJIT_ASSIGN_OR_RETURN(const size_t index, find_name("action", options.action, kNames));
  const std::string_view action = kNames[index];
  const bool takes_bundle = action == "export" || action == "import";
  if (takes_bundle && (options.bundle.empty() || options.bundle == "-"))
    return invalid("cache ", action, " needs a bundle's path");
  if (!takes_bundle && !options.bundle.empty())
    return invalid("cache ", action, " takes no path; name a directory with --cache-dir");
  if (action != "prune" && !options.max_size.empty())
    return invalid("--max-size is for cache prune");
  const RuntimeSettings settings = settings_for(options.runtime_options());
  GRPOJIT_RETURN_IF_ERROR(settings.status);
  if (settings.store.directory.empty())
    return invalid("there is no cache directory; give --cache-dir");
  return (CacheCommand(options, settings.store).*kActions[index])();
}

}  // namespace grpojit::tools
