// Takes a backward call's upstream gradients as the tokens' coefficients.
#pragma once

#include "templates/device/team.h"
#include "templates/head/tokens.h"

namespace grpojit::kernel {

GRPOJIT_KERNEL(load_upstream, UpstreamArgs) {
  const Batch& batch = args.batch;
  const int begin = team.block() * kUpstreamTokensPerBlock;
  const int end = smaller(begin + kUpstreamTokensPerBlock, batch.token_count);
#pragma unroll 1
  for (int index = begin + team.rank(); index < end; index += Team::kSize) {
    const Token token = batch.tokens[index];
    if (token.target == kMasked) continue;
    batch.coefficients[index] = {read_or(args.upstream.logprobs, token, args.otherwise),
                                 read_or(args.upstream.entropy, token, 0)};
  }
  if (begin + team.rank() == 0 && args.status != nullptr) *args.status = batch.summary->status;
}

}  // namespace grpojit::kernel
