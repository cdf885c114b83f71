#include "cache/directory.h"

#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <string_view>

#include "cache/files.h"

namespace grpojit::cache {
namespace {

constexpr std::string_view kEntrySuffix = ".grpojit";

absl::Status make_directories(const std::string& path) {
  // A parent that cannot be made shows as the last one's failure.
  for (size_t slash = path.find('/', 1); slash != std::string::npos;
       slash = path.find('/', slash + 1)) {
    mkdir(path.substr(0, slash).c_str(), 0755);
  }
  if (mkdir(path.c_str(), 0755) != 0 && errno != EEXIST) return error_from_errno("create", path);
  return absl::OkStatus();
}

}  // namespace

std::string Directory::path_of(const Key& key) const {
  return path_ + "/" + to_hex(key) + std::string(kEntrySuffix);
}

absl::Status Directory::check_private() const {
  struct stat info{};
  if (stat(path_.c_str(), &info) != 0) return absl::OkStatus();
  const bool owned = info.st_uid == geteuid() || info.st_uid == 0;
  // Many systems give each user a group of one, with the same number, and a umask of 002.
  const bool own_group = info.st_gid == geteuid() && info.st_gid == getegid();
  const mode_t others = own_group ? S_IWOTH : S_IWOTH | S_IWGRP;
  if (owned && (info.st_mode & others) == 0) return absl::OkStatus();
  return absl::PermissionDeniedError("other users can write to " + path_);
}

absl::StatusOr<Entry> Directory::read(const Key& key) const {
  const std::string path = path_of(key);
  const absl::StatusOr<std::string> bytes = read_file(path, kMaxEntryBytes);
  if (!bytes.ok()) return bytes.status();
  absl::StatusOr<Entry> entry = decode_entry(*bytes);
  if (entry.ok() && entry->key != key) entry = absl::DataLossError("it holds another key");
  if (entry.ok()) return entry;
  return absl::Status(entry.status().code(),
                      path + " cannot be used: " + std::string(entry.status().message()));
}

absl::Status Directory::write(const Entry& entry) const {
  if (absl::Status made = make_directories(path_); !made.ok()) return made;
  return write_file_atomically(path_of(entry.key), encode_entry(entry));
}

}  // namespace grpojit::cache
