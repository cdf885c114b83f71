#include "tools/case/safetensors.h"

#include <llvm/Support/Endian.h>

#include <algorithm>

#include "lib/base/errors.h"
#include "lib/base/safetensors_header.h"

namespace grpojit::tools {
namespace {

// In the order of `DType`.
constexpr std::string_view kDTypes[] = {"F32", "BF16", "F16", "F64", "BOOL",
                                        "U8",  "I8",   "I16", "I32", "I64"};
constexpr llvm::StringLiteral kMetadataKey = "__metadata__";

// What follows the header.
struct Data {
  std::string_view bytes;  // Empty if they have not been read.
  size_t size;
};

// `room` is what the other tensors have left of `data`, so that overlaps cannot multiply it.
absl::StatusOr<Array> decode_tensor(const std::string& name, const llvm::json::Value& value,
                                    const Data& data, size_t& room) {
  llvm::json::Path::Root root;
  llvm::json::ObjectMapper fields(value, root);
  std::string dtype;
  Array array;
  std::vector<int64_t> offsets;
  if (!fields || !fields.map("dtype", dtype) || !fields.map("shape", array.shape) ||
      !fields.map("data_offsets", offsets) || offsets.size() != 2) {
    llvm::consumeError(root.getError());
    return invalid("tensor ", name, " needs a dtype, a shape and two data_offsets");
  }
  const auto* known = std::ranges::find(kDTypes, dtype);
  if (known == std::end(kDTypes))
    return invalid("tensor ", name, " has the unsupported dtype ", dtype);
  array.dtype = static_cast<DType>(known - kDTypes);

  int64_t bytes = size_of(array.dtype);
  int64_t unless_empty = bytes;
  for (const int64_t size : array.shape) {
    if (size < 0 ||
        __builtin_mul_overflow(unless_empty, std::max<int64_t>(size, 1), &unless_empty)) {
      return invalid("tensor ", name, " has an impossible shape");
    }
    bytes *= size;
  }
  if (offsets[0] < 0 || offsets[1] < offsets[0] || static_cast<size_t>(offsets[1]) > data.size) {
    return invalid("tensor ", name, " lies outside the file, which may be cut short");
  }
  if (offsets[1] - offsets[0] != bytes) {
    return invalid("tensor ", name, " has ", offsets[1] - offsets[0],
                   " bytes, and its shape needs ", bytes);
  }
  if (static_cast<size_t>(bytes) > room) return invalid("tensor ", name, " overlaps another");
  room -= bytes;
  if (!data.bytes.empty()) array.bytes = data.bytes.substr(offsets[0], bytes);
  return array;
}

absl::Status decode_metadata(const llvm::json::Value& value, TensorFile& file) {
  if (value.getAsNull()) return absl::OkStatus();
  if (value.getAsObject() == nullptr) return invalid("__metadata__ is not an object");
  for (const auto& [name, text] : *value.getAsObject()) {
    const std::optional<llvm::StringRef> string = text.getAsString();
    if (!string) return invalid("the option ", name.str(), " is not a string");
    file.metadata[name.str()] = string->str();
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<TensorFile> decode_safetensors(std::string_view bytes,
                                              std::optional<size_t> file_bytes) {
  GRPOJIT_ASSIGN_OR_RETURN(const SafetensorsHeader header,
                           parse_safetensors_header(bytes, kMaxHeaderBytes));
  const Data data{file_bytes ? std::string_view() : bytes.substr(header.data_start),
                  file_bytes.value_or(bytes.size()) - header.data_start};
  size_t room = data.size;
  TensorFile file;
  for (const auto& [key, value] : header.entries) {
    if (llvm::StringRef(key) == kMetadataKey) {
      GRPOJIT_RETURN_IF_ERROR(decode_metadata(value, file));
    } else {
      GRPOJIT_ASSIGN_OR_RETURN(file.tensors[key.str()],
                               decode_tensor(key.str(), value, data, room));
    }
  }
  return file;
}

std::string encode_safetensors(const TensorFile& file) {
  llvm::json::Object header;
  llvm::json::Object metadata;
  for (const auto& [name, text] : file.metadata) metadata[name] = text;
  header[kMetadataKey] = std::move(metadata);
  std::string data;
  // The widest elements go first, so that every tensor is aligned.
  for (const int64_t width : {8, 4, 2, 1}) {
    for (const auto& [name, array] : file.tensors) {
      if (size_of(array.dtype) != width) continue;
      header[name] = llvm::json::Object{
          {"dtype", std::string(kDTypes[static_cast<size_t>(array.dtype)])},
          {"shape", array.shape},
          {"data_offsets", llvm::json::Array{data.size(), data.size() + array.bytes.size()}}};
      data += array.bytes;
    }
  }
  std::string text = format_json(std::move(header));
  text.resize(abi::round_up(text.size(), kSafetensorsLengthBytes), ' ');
  std::string length(kSafetensorsLengthBytes, '\0');
  llvm::support::endian::write64le(length.data(), text.size());
  return length + text + data;
}

}  // namespace grpojit::tools
