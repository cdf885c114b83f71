#include "lib/c/arguments.h"

namespace grpojit::c {
namespace {

static_assert(GRPOJIT_INT64 == static_cast<int>(DType::kInt64) &&
              std::size(grpojit_tensor{}.shape) == kMaxRank);

static_assert(GRPOJIT_WHOLE_VOCABULARY == kWholeVocabulary);

void read_tensors(const grpojit_args& args, const TensorSet& taken, Arguments& flat) {
  taken.for_each([&](tensor::Id id) {
    const auto& tensor = *reinterpret_cast<const grpojit_tensor*>(
        reinterpret_cast<const char*>(&args) + kTensorOffsets[id]);
    if (tensor.data != nullptr || tensor.rank != 0) flat.tensors.set(id, view(tensor));
  });
}

VocabShard shard_of(const grpojit_args& args) {
  VocabShard shard{.ranks = args.ranks,
                   .rank = args.rank,
                   .vocab_offset = args.vocab_offset,
                   .vocab_size = args.vocab_size,
                   .sum_grad_hidden = args.keep_grad_hidden_local == 0};
  if (args.all_reduce == nullptr) return shard;
  shard.all_reduce = [&args](float* data, size_t count, void* stream) {
    const int32_t code = args.all_reduce(args.all_reduce_context, data, count, stream);
    return code == 0 ? Status() : Status(StatusCode::kInternal, concat("it returned ", code));
  };
  return shard;
}

}  // namespace

ConstTensor view(const grpojit_tensor& tensor) {
  // Calls refuse a view with too many axes by its rank, and read none of them.
  const size_t rank = std::min<uint32_t>(tensor.rank, kMaxRank + 1);
  return {tensor.data, static_cast<DType>(tensor.dtype), std::span(tensor.shape, rank),
          std::span(tensor.strides, tensor.has_strides != 0 ? rank : 0)};
}

absl::Status with_arguments(int32_t operation, const grpojit_args* given,
                            absl::FunctionRef<absl::Status(const Arguments&)> use) {
  grpojit_args args;
  GRPOJIT_RETURN_IF_ERROR(read_struct("args", given, args));
  const op::Descriptor* descriptor = registry::find_operation(static_cast<Operation>(operation));
  if (descriptor == nullptr)
    return invalid("operation is ", operation, ", which is none of its values");
  const op::Signature& signature = descriptor->signature;
  const SettingSet& settings = or_defaults(args.settings);
  const VocabShard shard = shard_of(args);
  Arguments flat{.operation = static_cast<Operation>(operation),
                 .transform = &settings.transform,
                 .objective = &settings.objective,
                 .advantages = &settings.advantages,
                 .sampling = &settings.sampling,
                 .head = &settings.head,
                 .attention = &settings.attention,
                 .distillation = &settings.distillation,
                 .shard = &shard,
                 .max_seqlen = args.max_seqlen,
                 .accumulate = args.accumulate != 0,
                 .frozen_head = args.frozen_head != 0};
  read_tensors(args, signature.tensors.all, flat);
  if (args.saved == nullptr || !signature.has_saved_state) return use(flat);

  SavedState saved{.buffer = {.data = args.saved->data, .bytes = args.saved->bytes}};
  std::ranges::copy(args.saved->contents, saved.contents);
  flat.saved = &saved;
  const absl::Status status = use(flat);
  std::ranges::copy(saved.contents, args.saved->contents);
  return status;
}

}  // namespace grpojit::c
