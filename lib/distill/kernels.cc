#include "lib/distill/kernels.h"

#include "lib/head/kernels.h"
#include "lib/op/source_builder.h"

namespace grpojit::distill {
namespace {

// A launch takes only as much of this as its rows fill.
void allow_cache(op::SourceBuilder& source) {
  if (!source.target.is_gpu) return;
  const int room = source.target.shared_bytes_per_block - abi::kDivergenceStaticBytes;
  source.shared_bytes(room / abi::kCachedStepBytes * abi::kCachedStepBytes);
}

}  // namespace

constexpr op::FamilyInfo family::kDivergence{
    .name = "divergence",
    .kernels = GRPOJIT_KERNELS_OF(kDivergence),
    .configs = op::one_config<abi::kDivergenceThreads>,
    .define = allow_cache,
    .headers = {"distill/rows.h", "distill/tokens.h", "distill/weight_sums.h"}};

std::vector<op::Family> families() {
  return {head::family::kBatch, head::family::kMatrix, family::kDivergence};
}

}  // namespace grpojit::distill
