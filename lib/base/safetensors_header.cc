#include "lib/base/safetensors_header.h"

#include <llvm/Support/Endian.h>

#include "lib/base/errors.h"

namespace grpojit {

absl::StatusOr<SafetensorsHeader> parse_safetensors_header(std::string_view bytes, size_t limit) {
  if (bytes.size() <= kSafetensorsLengthBytes || bytes[kSafetensorsLengthBytes] != '{')
    return invalid("it is not a safetensors file");
  const uint64_t length = llvm::support::endian::read64le(bytes.data());
  bytes.remove_prefix(kSafetensorsLengthBytes);
  if (length > limit)
    return invalid("its header claims ", length, " bytes, and the limit is ", limit);
  if (length > bytes.size()) return invalid("it is cut short inside its header");
  GRPOJIT_ASSIGN_OR_RETURN(llvm::json::Value header, parse_json(bytes.substr(0, length)));
  return SafetensorsHeader{std::move(*header.getAsObject()), kSafetensorsLengthBytes + length};
}

}  // namespace grpojit
