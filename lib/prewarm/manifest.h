// Manifests, and the ways to write down a problem. docs/deployment.md describes the format.
#pragma once

#include <llvm/Support/JSON.h>

#include "grpojit/prewarm.h"
#include "lib/base/errors.h"

namespace grpojit {

inline constexpr size_t kMaxManifestBytes = size_t{1} << 20;
inline constexpr size_t kMaxManifestProblems = 1024;
inline constexpr size_t kMaxManifestArchs = 32;
// Version 2 adds attention's fields.
inline constexpr int kManifestVersion = 2;

absl::StatusOr<Manifest> decode_manifest(std::string_view text);
absl::Status check_problem(const PrewarmProblem& problem);
// A V or an H, given as a number or as digits.
absl::StatusOr<int64_t> parse_size(std::string_view field, const llvm::json::Value& value);

// As a manifest has it.
llvm::json::Object manifest_entry(const PrewarmProblem& problem);
// The same, as arguments of `grpojit prewarm`. A user's surrogate and attention have none.
std::string prewarm_arguments(const PrewarmProblem& problem);

}  // namespace grpojit
