#include "lib/head/run/extras.h"

namespace grpojit::head {
namespace {

abi::ExtraArgs extra_args(const Steps& steps) {
  const Call& call = steps.call;
  return {.batch = steps.tables.dense_batch(),
          .token_ids = call[tensor::kTokenIds],
          .extras = steps.tables.extras,
          .shares = steps.tables.extra_shares,
          .log_sum_sq_probs = call[tensor::kLogSumSqProbs],
          .mean_logits = call[tensor::kMeanLogits],
          .is_top1 = call[tensor::kIsTop1],
          .transform = call.transform,
          .vocab = call.shard.whole_vocab,
          .first_id = call.shard.first_id,
          .columns = call.shard.columns,
          .ranks = call.shape.ranks,
          .rank = call.shard.rank,
          .softcap = steps.problem.softcap};
}

}  // namespace

void sum_extras(Steps& steps, const abi::RowList& rows, const abi::Field& logits) {
  if (!steps.problem.extras.any()) return;
  abi::ExtraArgs args = extra_args(steps);
  args.rows = rows;
  args.logits = logits;
  steps.launch(kernels::kSumRowExtras,
               rows.tokens != nullptr ? rows.limit : steps.call.shape.tokens, args);
}

void publish_extras(Steps& steps) {
  const Shape& shape = steps.call.shape;
  const abi::ExtraArgs args = extra_args(steps);
  if (steps.problem.sharded) {
    steps.launch_threads(kernels::kShareExtras, shape.tokens, args);
    steps.all_reduce(args.shares,
                     sizeof(abi::RowExtras) / sizeof(float) * shape.ranks * shape.tokens);
  }
  steps.launch_threads(kernels::kPublishExtras, shape.tokens, args);
}

}  // namespace grpojit::head
