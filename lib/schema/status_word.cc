// Puts the faults that kernels report into words.

#include "lib/base/errors.h"
#include "templates/abi/basics.h"

namespace grpojit {

Status decode_status_word(int64_t word) {
  const auto position = static_cast<uint32_t>(word);
  switch (static_cast<abi::Fault>(word >> 32)) {
    case abi::Fault::kNone:
      if (word == 0) return {};
      break;
    case abi::Fault::kTokenId:
      return to_public(invalid("token_ids holds an id outside [0, V) at the live position ",
                               position, " (counted over the flattened batch)"));
    case abi::Fault::kSequenceOffsets:
      return to_public(invalid("cu_seqlens must rise from 0 to the number of tokens, and entry ",
                               position, " does not"));
    case abi::Fault::kSequenceLength:
      return to_public(invalid("sequence ", position, " is longer than max_seqlen"));
    case abi::Fault::kGroupOffsets:
      return to_public(
          invalid("group_offsets must rise from 0 to the number of rewards, and entry ", position,
                  " does not"));
  }
  return to_public(invalid(word, " is not a status word"));
}

}  // namespace grpojit
