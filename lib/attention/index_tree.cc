// From subtree_ends to the index that every layer's attention reads.

#include "lib/attention/index_tree.h"

#include "lib/op/one_kernel.h"
#include "templates/attention/sm90/work_list.h"

namespace grpojit {

int64_t tree_index_size(int64_t tokens) {
  return abi::TreeIndex::words(std::clamp<int64_t>(tokens, 0, kMaxTokens));
}

namespace attention {
namespace {

constexpr const char* kIndexKernels[] = {"index_tree", "summarise_blocks", "sort_blocks"};
constexpr op::FamilyInfo kIndexFamily{
    .name = "tree_index",
    .kernels = kIndexKernels,
    .configs = op::one_config<512>,
    .headers = {"attention/index_tree.h", "attention/sm90/list_work.h"}};

void launch_index(op::Queue& queue, const abi::IndexTreeArgs& args) {
  queue.launch<abi::IndexTreeArgs>({kIndexFamily}, 1, args);
  queue.launch<abi::IndexTreeArgs>({kIndexFamily, 1}, abi::ceil_div(args.tokens, abi::kBlockTokens),
                                   args);
  queue.launch<abi::IndexTreeArgs>({kIndexFamily, 2}, int64_t{2} * abi::kCostClasses, args);
}

using IndexCall = op::OneKernel<kIndexFamily, abi::IndexTreeArgs, launch_index>;

op::CheckedCall check_index(const op::Descriptor& self, const Arguments& args,
                            op::Purpose purpose) {
  op::TensorChecker checker(args, purpose);
  const op::Named ends = checker.named(tensor::kSubtreeEnds);
  const op::Named index = checker.written(tensor::kTreeIndex);
  abi::IndexTreeArgs kernel{.tokens = checker.length_of(ends, "[N]", 0)};
  kernel.subtree_ends = checker.vector(ends, kIndices, kernel.tokens);
  kernel.index = take_index(checker, index, kernel.tokens);
  kernel.status = reinterpret_cast<abi::i64*>(
      checker.one_element(checker.named(tensor::kStatus), only(DType::kInt64)).data);
  checker.forbid_overlap(index, ends);
  GRPOJIT_RETURN_IF_ERROR(checker.status());
  return std::make_unique<IndexCall>(self.name, kernel, kernel.tokens);
}

}  // namespace

abi::TreeIndex take_index(op::TensorChecker& checker, const op::Named& index, int tokens) {
  checker.require(index);
  char* memory =
      checker.contiguous_vector(index, only(DType::kInt32), tree_index_size(tokens)).data;
  if (reinterpret_cast<uintptr_t>(memory) % 16 != 0)
    checker.fail(invalid(index.name, " is not aligned to 16 bytes"));
  return memory != nullptr ? abi::TreeIndex::at(reinterpret_cast<int*>(memory), tokens)
                           : abi::TreeIndex{};
}

extern constexpr op::Descriptor kIndexTree{.name = "index_tree",
                                           .signature = op::kSignatureOf<IndexTreeArgs>,
                                           .required = {tensor::kSubtreeEnds, tensor::kTreeIndex},
                                           .check = check_index,
                                           .prewarm = IndexCall::prewarm};

}  // namespace attention
}  // namespace grpojit
