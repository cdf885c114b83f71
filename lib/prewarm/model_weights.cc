#include "lib/prewarm/model_weights.h"

#include <map>
#include <set>

#include "cache/files.h"
#include "lib/base/errors.h"
#include "lib/base/safetensors_header.h"
#include "lib/schema/names.h"

namespace grpojit {
namespace {

// A mixture of experts lists some hundred thousand tensors.
constexpr size_t kMaxListingBytes = size_t{32} << 20;

absl::Status unreadable(const std::string& path, const absl::Status& cause) {
  return invalid(path, " does not tell (", cause.message(), ")");
}

absl::StatusOr<DType> first_floating_dtype(const std::string& path) {
  const auto start = cache::read_file_start(path, kSafetensorsLengthBytes + kMaxListingBytes);
  if (!start.ok()) return start.status();
  const auto header = parse_safetensors_header(start->bytes, kMaxListingBytes);
  if (!header.ok()) return unreadable(path, header.status());
  std::map<llvm::StringRef, DType> floating;
  for (const auto& [name, entry] : header->entries) {
    if (entry.getAsObject() == nullptr) continue;
    const std::optional<llvm::StringRef> dtype = entry.getAsObject()->getString("dtype");
    if (dtype == "F32") floating[name] = DType::kFloat32;
    if (dtype == "BF16") floating[name] = DType::kBFloat16;
    if (dtype == "F16") floating[name] = DType::kFloat16;
  }
  if (floating.empty()) return invalid(path, " has no tensor of fp32, bf16 or fp16");
  return floating.begin()->second;
}

absl::StatusOr<DType> dtype_by_index(const std::filesystem::path& path) {
  GRPOJIT_ASSIGN_OR_RETURN(const std::string text, cache::read_file(path, kMaxListingBytes));
  const absl::StatusOr<llvm::json::Value> root = parse_json(text);
  if (!root.ok()) return unreadable(path, root.status());
  const auto part = [&](const char* name) {
    return root->getAsObject() != nullptr ? root->getAsObject()->getObject(name) : nullptr;
  };
  if (const llvm::json::Object* metadata = part("metadata")) {
    if (const auto dtype = metadata->getString("dtype"))
      return parse_model_dtype("dtype in its weights' index", *dtype);
  }
  std::set<llvm::StringRef> files;
  if (const llvm::json::Object* places = part("weight_map")) {
    for (const auto& [tensor, file] : *places) files.insert(file.getAsString().value_or(""));
  }
  if (files.empty()) return invalid(path.string(), " lists no weights");
  return first_floating_dtype(path.parent_path() / files.begin()->str());
}

}  // namespace

absl::StatusOr<DType> dtype_of_weights(const std::filesystem::path& folder) {
  std::error_code ignored;
  if (const auto whole = folder / "model.safetensors"; exists(whole, ignored))
    return first_floating_dtype(whole);
  if (const auto index = folder / "model.safetensors.index.json"; exists(index, ignored))
    return dtype_by_index(index);
  return absl::NotFoundError("no safetensors weights lie beside it");
}

}  // namespace grpojit
