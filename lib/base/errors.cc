#include "lib/base/errors.h"

#include <array>
#include <utility>

namespace grpojit {
namespace {

constexpr std::array<std::pair<StatusCode, absl::StatusCode>, 4> kCodes{{
    {StatusCode::kOk, absl::StatusCode::kOk},
    {StatusCode::kInvalidArgument, absl::StatusCode::kInvalidArgument},
    {StatusCode::kResourceExhausted, absl::StatusCode::kResourceExhausted},
    {StatusCode::kUnavailable, absl::StatusCode::kUnavailable},
}};

}  // namespace

Status to_public(const absl::Status& status) {
  if (status.ok()) return {};
  for (const auto& [outer, inner] : kCodes) {
    if (inner == status.code()) return {outer, std::string(status.message())};
  }
  return {StatusCode::kInternal, std::string(status.message())};
}

absl::Status from_public(const Status& status) {
  for (const auto& [outer, inner] : kCodes) {
    if (outer == status.code()) return {inner, status.message()};
  }
  return absl::InternalError(status.message());
}

}  // namespace grpojit
