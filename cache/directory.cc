#include "cache/directory.h"

#include <absl/cleanup/cleanup.h>
#include <dirent.h>
#include <fcntl.h>
#include <llvm/Support/FileSystem.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <string_view>

#include "cache/files.h"

namespace grpojit::cache {
namespace {

constexpr std::string_view kEntrySuffix = ".grpojit";

std::chrono::system_clock::time_point modified(const struct stat& info) {
  return std::chrono::system_clock::from_time_t(info.st_mtim.tv_sec) +
         std::chrono::microseconds(info.st_mtim.tv_nsec / 1000);
}

// Nothing unless `name` is exactly what an entry or its temporary file is called.
std::optional<StoredFile> parse_file_name(std::string_view name) {
  const std::optional<Key> key = key_from_hex(name.substr(0, 2 * sizeof(Key)));
  if (!key) return std::nullopt;
  const std::string entry = to_hex(*key) + std::string(kEntrySuffix);
  if (name == entry) return StoredFile{.key = *key};
  const std::string stem = entry + std::string(kTemporaryInfix);
  if (!name.starts_with(stem) || name.size() == stem.size() ||
      name.find_first_not_of("0123456789abcdef", stem.size()) != std::string_view::npos) {
    return std::nullopt;
  }
  return StoredFile{.key = *key, .temporary = true};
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
  namespace fs = llvm::sys::fs;
  // Others must not be able to write to it, whatever the umask.
  const fs::perms permissions = fs::owner_all | fs::all_read | fs::all_exe;
  if (const std::error_code error = fs::create_directories(path_, true, permissions))
    return absl::ErrnoToStatus(error.value(), "cannot create " + path_);
  return write_file_atomically(path_of(entry.key), encode_entry(entry));
}

void Directory::mark_used(const Key& key) const {
  // Hundreds of ranks that start together should not all write to a network disk.
  constexpr std::chrono::minutes kResolution(1);
  const std::string path = path_of(key);
  struct stat info{};
  if (stat(path.c_str(), &info) != 0) return;
  if (std::chrono::system_clock::now() - modified(info) > kResolution)
    utimensat(AT_FDCWD, path.c_str(), nullptr, AT_SYMLINK_NOFOLLOW);
}

absl::StatusOr<std::vector<StoredFile>> Directory::files() const {
  std::vector<StoredFile> files;
  DIR* directory = opendir(path_.c_str());
  if (directory == nullptr && errno == ENOENT) return files;
  if (directory == nullptr) return error_from_errno("list", path_);
  const absl::Cleanup closer = [directory] { closedir(directory); };
  while (const dirent* found = readdir(directory)) {
    std::optional<StoredFile> file = parse_file_name(found->d_name);
    struct stat info{};
    if (!file || fstatat(dirfd(directory), found->d_name, &info, AT_SYMLINK_NOFOLLOW) != 0 ||
        !S_ISREG(info.st_mode)) {
      continue;
    }
    file->path = path_ + "/" + found->d_name;
    file->bytes = info.st_size;
    file->used = modified(info);
    files.push_back(*std::move(file));
  }
  std::ranges::sort(files, {},
                    [](const StoredFile& file) { return std::tie(file.used, file.key); });
  return files;
}

}  // namespace grpojit::cache
