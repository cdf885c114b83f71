#include "lib/prewarm/vocab_shards.h"

#include <algorithm>
#include <set>

#include "lib/base/errors.h"
#include "lib/prewarm/manifest.h"
#include "templates/device/basics.h"

namespace grpojit {

absl::Status split_vocabularies(std::vector<PrewarmProblem>& problems, int ranks) {
  constexpr int64_t kMegatronMultiple = 128;
  if (ranks < 1 || ranks > kMaxTensorParallel)
    return invalid("tensor_parallel is ", ranks, "; wanted from 1 to ", kMaxTensorParallel);
  std::vector<PrewarmProblem> shards;
  for (const PrewarmProblem& problem : problems) {
    GRPOJIT_RETURN_IF_ERROR(check_problem(problem));
    if (problem.vocab == 0) {
      shards.push_back(problem);
      continue;
    }
    const int64_t even = abi::ceil_div<int64_t>(problem.vocab, ranks);
    std::set<int64_t> sizes;
    for (const int64_t stride : {even, abi::round_up(even, kMegatronMultiple)}) {
      // Kernels see a shard less its padding, and one that is all padding as one column.
      for (int rank = 0; rank < ranks; ++rank)
        sizes.insert(std::clamp<int64_t>(problem.vocab - rank * stride, 1, stride));
    }
    for (const int64_t size : sizes) shards.emplace_back(problem).vocab = size;
  }
  problems = std::move(shards);
  return absl::OkStatus();
}

}  // namespace grpojit
