// Puts the faults that kernels report into words.

#include "lib/base/errors.h"
#include "templates/device/basics.h"

namespace grpojit {

Status decode_status_word(int64_t word) {
  const auto position = static_cast<uint32_t>(word);
  const auto at_live_position = [&](const char* fault) {
    return to_public(
        invalid(fault, " at the live position ", position, " (counted over the flattened batch)"));
  };
  const auto of_list_offsets = [&](const char* list) {
    return to_public(invalid(list, "_offsets must rise from 0 to at most the number of ", list,
                             "_ids, and entry ", position, " does not"));
  };
  switch (static_cast<abi::Fault>(word >> 32)) {
    case abi::Fault::kNone:
      if (word == 0) return {};
      break;
    case abi::Fault::kTokenId:
      return at_live_position("token_ids holds an id outside [0, V)");
    case abi::Fault::kSequenceOffsets:
      return to_public(invalid("cu_seqlens must rise from 0 to the number of tokens, and entry ",
                               position, " does not"));
    case abi::Fault::kSequenceLength:
      return to_public(invalid("sequence ", position, " is longer than max_seqlen"));
    case abi::Fault::kGroupOffsets:
      return to_public(
          invalid("group_offsets must rise from 0 to the number of rewards, and entry ", position,
                  " does not"));
    case abi::Fault::kTemperature:
      return at_live_position("temperature is not a number from 1e-4 to 1e4");
    case abi::Fault::kSupportOffsets:
      return of_list_offsets("support");
    case abi::Fault::kScoreOffsets:
      return of_list_offsets("score");
    case abi::Fault::kSupportId:
      return at_live_position("support_ids holds an id of V or more");
    case abi::Fault::kScoreId:
      return at_live_position("score_ids holds an id of V or more");
    case abi::Fault::kSamplingSetting:
      return at_live_position(
          "temperature is not from 0 to 1e4, top_k is below -1, or top_p or min_p is not from 0 to "
          "1");
    case abi::Fault::kNothingToDraw:
      return at_live_position("no id is allowed and has a logit above -inf");
    case abi::Fault::kLogitNotFinite:
      return at_live_position("a logit is NaN or +inf");
    case abi::Fault::kLossScale:
      return to_public(invalid("loss_scale is not a finite number"));
    case abi::Fault::kNumItems:
      return to_public(invalid("num_items_in_batch is not a finite number, 0 or more"));
    case abi::Fault::kNumSequences:
      return to_public(invalid("num_sequences is not a finite number above 0"));
    case abi::Fault::kSubtreeEnd:
      return to_public(invalid("subtree_ends[", position, "] is not above ", position,
                               " and at most the number of tokens"));
    case abi::Fault::kSubtreeNesting:
      return to_public(invalid("subtree_ends[", position,
                               "] lies past the end of its parent's subtree; subtrees must nest"));
  }
  return to_public(invalid(word, " is not a status word"));
}

}  // namespace grpojit
