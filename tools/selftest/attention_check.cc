#include "tools/case/compare.h"
#include "tools/case/staged_attention.h"
#include "tools/reference/attention.h"
#include "tools/selftest/checks.h"

namespace grpojit::tools {

absl::Status check_tree_attention(Route route, Rig& rig) {
  constexpr DType kType = DType::kBFloat16;
  const Arrays inputs = reference::random_attention(
      reference::random_tree(700, 0.02, 1),
      {.head_size = 64, .value_size = 64, .dtype = kType, .sinks = true}, 1);
  const Attention settings{.window = 70, .softcap = 5};
  GRPOJIT_ASSIGN_OR_RETURN(const Arrays results, run_attention(rig.engine, inputs, settings,
                                                               {.route = route}, rig.stage));
  return check_close(results, reference::attention(inputs, settings), kType);
}

}  // namespace grpojit::tools
