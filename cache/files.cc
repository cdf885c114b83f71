#include "cache/files.h"

#include <absl/cleanup/cleanup.h>
#include <absl/strings/str_cat.h>
#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <random>

namespace grpojit::cache {
namespace {

// Calls `read(descriptor, size)`.
template <typename Value, typename Read>
absl::StatusOr<Value> with_regular_file(const std::string& path, Read read) {
  // Without O_NONBLOCK, opening a named pipe would wait for a writer.
  const int file = open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK);
  if (file < 0) return error_from_errno("open", path);
  const absl::Cleanup closer = [file] { close(file); };
  struct stat info{};
  if (fstat(file, &info) != 0) return error_from_errno("read", path);
  if (!S_ISREG(info.st_mode)) return absl::InvalidArgumentError(path + " is not a regular file");
  return read(file, static_cast<size_t>(info.st_size));
}

absl::StatusOr<std::string> read_up_to(int file, const std::string& path, size_t size) {
  std::string bytes(size, '\0');
  size_t done = 0;
  while (done < size) {
    const ssize_t count = pread(file, bytes.data() + done, size - done, static_cast<off_t>(done));
    if (count == 0) break;
    if (count < 0 && errno != EINTR) return error_from_errno("read", path);
    if (count > 0) done += count;
  }
  bytes.resize(done);
  return bytes;
}

}  // namespace

absl::Status error_from_errno(std::string_view action, const std::string& path) {
  const int error = errno;
  return absl::ErrnoToStatus(error, absl::StrCat("cannot ", std::string(action), " ", path));
}

absl::StatusOr<std::string> read_file(const std::string& path, size_t max_bytes,
                                      std::string_view magic) {
  return with_regular_file<std::string>(
      path, [&](int file, size_t size) -> absl::StatusOr<std::string> {
        if (size > max_bytes) {
          return absl::InvalidArgumentError(
              absl::StrCat(path, " has ", size, " bytes, and the limit is ", max_bytes));
        }
        absl::StatusOr<std::string> start = read_up_to(file, path, magic.size());
        if (!start.ok() || *start != magic) return start;
        return read_up_to(file, path, size);
      });
}

absl::StatusOr<FileStart> read_file_start(const std::string& path, size_t count) {
  return with_regular_file<FileStart>(
      path, [&](int file, size_t size) -> absl::StatusOr<FileStart> {
        absl::StatusOr<std::string> bytes = read_up_to(file, path, std::min(count, size));
        if (!bytes.ok()) return bytes.status();
        return FileStart{*std::move(bytes), size};
      });
}

absl::Status write_file_atomically(const std::string& path, std::string_view bytes) {
  // Process ids repeat across the machines that share a directory.
  std::random_device random;
  const std::string temporary =
      absl::StrCat(path, std::string(kTemporaryInfix), absl::Hex(random()), absl::Hex(random()));
  const int file = open(temporary.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0644);
  if (file < 0) return error_from_errno("write", path);

  bool ok = true;
  while (ok && !bytes.empty()) {
    const ssize_t count = write(file, bytes.data(), bytes.size());
    ok = count >= 0 || errno == EINTR;
    if (count > 0) bytes.remove_prefix(count);
  }
  ok = ok && fsync(file) == 0;
  absl::Status status = ok ? absl::OkStatus() : error_from_errno("write", path);
  if (close(file) != 0 || (status.ok() && rename(temporary.c_str(), path.c_str()) != 0)) {
    status.Update(error_from_errno("write", path));
  }
  if (!status.ok()) unlink(temporary.c_str());
  return status;
}

}  // namespace grpojit::cache
