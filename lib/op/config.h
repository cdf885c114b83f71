#pragma once

#include <absl/status/statusor.h>

#include <string>
#include <string_view>

namespace grpojit::op {

// One way to build and launch a family's kernels. A field that the family does not use is 0.
struct Config {
  int threads = 0;
  int blocks = 0;   // How many must fit on a multiprocessor at once.
  int cluster = 0;  // Blocks that share a row, or an operand. For a row, 0 means to read it twice.
  int prefetch_mib = 0;  // How far ahead a cluster asks L2 for rows.
  int segment_kib = 0;   // The most of a row that one block takes; 0 for all.
  int tile_rows = 0;
  int tile_columns = 0;
  int stages = 0;
  int group = 0;  // Stacks of tiles that advance together.
  int pace = 0;   // Steps of a product between its clusters' meetings.

  // As in "threads=256,cluster=4".
  std::string text() const;

  bool operator==(const Config&) const = default;
};

absl::StatusOr<Config> parse_config(std::string_view text);

}  // namespace grpojit::op
