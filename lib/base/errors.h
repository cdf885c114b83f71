// Inside the library errors are absl::Status. This makes them, passes them up, and converts them
// at the boundary.
#pragma once

#include <absl/status/status.h>
#include <absl/status/statusor.h>
#include <absl/strings/str_cat.h>

#include <exception>
#include <new>
#include <string_view>
#include <type_traits>

#include "grpojit/status.h"

#define GRPOJIT_RETURN_IF_ERROR(expression) \
  if (absl::Status grpojit_status = (expression); !grpojit_status.ok()) return grpojit_status

#define GRPOJIT_JOIN_TOKENS(a, b) a##b
#define GRPOJIT_JOIN(a, b) GRPOJIT_JOIN_TOKENS(a, b)
// NOLINTBEGIN(bugprone-macro-parentheses): a declaration cannot stand in parentheses.
#define GRPOJIT_ASSIGN_OR_RETURN(declaration, expression)     \
  auto GRPOJIT_JOIN(grpojit_result, __LINE__) = (expression); \
  if (!GRPOJIT_JOIN(grpojit_result, __LINE__).ok())           \
    return GRPOJIT_JOIN(grpojit_result, __LINE__).status();   \
  declaration = *std::move(GRPOJIT_JOIN(grpojit_result, __LINE__))
// NOLINTEND(bugprone-macro-parentheses)

namespace grpojit {

// Abseil 20220623 has a string_view of its own, which StrCat wants in place of the standard one.
template <typename T>
decltype(auto) for_abseil(const T& piece) {
  if constexpr (std::is_same_v<T, std::string_view>) {
    return absl::string_view(piece.data(), piece.size());
  } else {
    return piece;
  }
}

template <typename... Pieces>
std::string concat(const Pieces&... pieces) {
  return absl::StrCat(for_abseil(pieces)...);
}

template <typename... Pieces>
absl::Status invalid(const Pieces&... pieces) {
  return absl::InvalidArgumentError(concat(pieces...));
}

Status to_public(const absl::Status& status);
absl::Status from_public(const Status& status);

template <typename T>
Result<T> to_public(absl::StatusOr<T> result) {
  if (!result.ok()) return to_public(result.status());
  return *std::move(result);
}

template <typename T>
absl::StatusOr<T> from_public(Result<T> result) {
  if (!result.ok()) return from_public(result.status());
  return *std::move(result);
}

// Runs `body` so that no exception leaves the library.
template <typename Body>
auto at_boundary(Body body) -> decltype(body()) {
  try {
    return body();
  } catch (const std::bad_alloc&) {
    return Status(StatusCode::kResourceExhausted, "out of memory");
  } catch (const std::exception& error) {
    return Status(StatusCode::kInternal, error.what());
  } catch (...) {
    return Status(StatusCode::kInternal, "a callback threw");
  }
}

}  // namespace grpojit
