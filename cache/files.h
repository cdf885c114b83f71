// Whole-file reads and atomic writes.
#pragma once

#include <absl/status/statusor.h>

#include <cstddef>
#include <string>
#include <string_view>

namespace grpojit::cache {

// What a temporary file's name gains after the name that it will take.
inline constexpr std::string_view kTemporaryInfix = ".tmp-";

// Refuses anything but a regular file of at most `max_bytes`, before reading it.
// A file that does not start with `magic` is read no further, and gives only that many bytes.
absl::StatusOr<std::string> read_file(const std::string& path, size_t max_bytes,
                                      std::string_view magic = {});

struct FileStart {
  std::string bytes;
  size_t file_bytes = 0;
};

// Up to `count` bytes from the start of a regular file of any size.
absl::StatusOr<FileStart> read_file_start(const std::string& path, size_t count);

// Readers see the old file or the whole new one, whenever the writer dies. Takes no lock.
absl::Status write_file_atomically(const std::string& path, std::string_view bytes);

absl::Status error_from_errno(std::string_view action, const std::string& path);

}  // namespace grpojit::cache
