// Checks the arguments of `tree_attention` and of its backward.

#include <cmath>

#include "lib/attention/index_tree.h"
#include "lib/attention/portable.h"
#include "lib/base/elements.h"

namespace grpojit::attention {
namespace {

void take_sizes(op::TensorChecker& checker, abi::AttentionArgs& kernel) {
  for (const tensor::Id id : {tensor::kQ, tensor::kK, tensor::kV}) {
    const ConstTensor& given = checker.args[id];
    const auto [tokens, heads, size] = given.shape;
    // A kernel may take a block for each head of each token.
    if (given.rank != 3 || tokens < 0 || tokens > kMaxTokens || heads < 1 ||
        heads > INT32_MAX / std::max<int64_t>(tokens, 1) || size < 1 || size > abi::kMaxHeadSize) {
      return checker.fail_shape(checker.named(id),
                                concat("[N, heads, D], with D from 1 to ", abi::kMaxHeadSize,
                                       ", N up to ", kMaxTokens, " and N * heads below 2^31"));
    }
  }
  const ConstTensor& q = checker.args[tensor::kQ];
  kernel.tokens = static_cast<int>(q.shape[0]);
  kernel.heads = static_cast<int>(q.shape[1]);
  kernel.head_size = static_cast<int>(q.shape[2]);
  kernel.kv_heads = static_cast<int>(checker.args[tensor::kK].shape[1]);
  kernel.value_size = static_cast<int>(checker.args[tensor::kV].shape[2]);
  if (kernel.heads % kernel.kv_heads != 0) {
    checker.fail(
        invalid("k has ", kernel.kv_heads, " heads, which does not divide q's ", kernel.heads));
  }
}

void take_settings(const Attention& settings, abi::AttentionArgs& kernel) {
  kernel.scale = to_float(settings.scale.value_or(1 / std::sqrt(kernel.head_size)));
  kernel.window =
      static_cast<int>(std::min<int64_t>(settings.window.value_or(INT32_MAX), INT32_MAX));
  kernel.softcap = to_float(settings.softcap.value_or(0));
}

void take_tensors(op::TensorChecker& checker, const TensorUse& use, abi::AttentionArgs& kernel) {
  const Arguments& args = checker.args;
  const auto named = [&](tensor::Id id) {
    return op::Named{kTensors[id].name, args[id], use.outputs.contains(id)};
  };
  DTypes dtypes = kModelFloats;
  const auto rows = [&](tensor::Id id, int heads, int size) {
    const abi::Field field = checker.grid_of_rows(named(id), dtypes, kernel.tokens, heads, size);
    return abi::HeadRows{field.data, field.sequence_stride, field.position_stride};
  };
  const auto per_head = [&](tensor::Id id) {
    return reinterpret_cast<float*>(
        checker.contiguous_vector(named(id), kFloat32, kernel.heads).data);
  };
  kernel.q = rows(tensor::kQ, kernel.heads, kernel.head_size);
  if (!checker.ok()) return;
  dtypes = only(args[tensor::kQ].dtype);
  kernel.element = to_element(args[tensor::kQ].dtype);
  kernel.k = rows(tensor::kK, kernel.kv_heads, kernel.head_size);
  kernel.v = rows(tensor::kV, kernel.kv_heads, kernel.value_size);
  kernel.output = rows(tensor::kOutput, kernel.heads, kernel.value_size);
  kernel.grad_output = rows(tensor::kGradOutput, kernel.heads, kernel.value_size);
  kernel.grad_q = rows(tensor::kGradQ, kernel.heads, kernel.head_size);
  kernel.grad_k = rows(tensor::kGradK, kernel.kv_heads, kernel.head_size);
  kernel.grad_v = rows(tensor::kGradV, kernel.kv_heads, kernel.value_size);
  const abi::Field sums =
      checker.matrix(named(tensor::kLogSumExp), kFloat32, kernel.heads, kernel.tokens);
  kernel.log_sum_exp = {.data = reinterpret_cast<float*>(sums.data),
                        .head_stride = sums.position_stride / int64_t{sizeof(float)}};
  kernel.sinks = per_head(tensor::kSinks);
  kernel.grad_sinks = per_head(tensor::kGradSinks);
  if (args.has(tensor::kGradSinks)) checker.require(named(tensor::kSinks));
  kernel.index = take_index(checker, named(tensor::kTreeIndex), kernel.tokens);
  // Outputs are not compared with each other, since they may be slices of one fused gradient.
  use.outputs.for_each([&](tensor::Id written) {
    use.all.for_each([&](tensor::Id read) {
      if (!use.outputs.contains(read)) checker.forbid_overlap(named(written), named(read));
    });
  });
}

bool is_aligned_for_tma(const Arguments& args) {
  for (const tensor::Id id : {tensor::kQ, tensor::kK, tensor::kV, tensor::kOutput, tensor::kGradQ,
                              tensor::kGradK, tensor::kGradV, tensor::kGradOutput}) {
    if (!args.has(id)) continue;
    const ConstTensor& rows = args[id];
    if (reinterpret_cast<uintptr_t>(rows.data) % 16 != 0) return false;
    for (const int axis : {0, 1}) {
      if (rows.shape[axis] > 1 && (rows.strides[axis] <= 0 || rows.strides[axis] % 8 != 0))
        return false;
    }
  }
  return true;
}

Form form_of_call(const char* name, const Arguments& args, const abi::AttentionArgs& kernel) {
  const bool backward = args.operation == Operation::kTreeAttentionBackward;
  HopperProblem hopper{.dtype = args[tensor::kQ].dtype,
                       .head_size = kernel.head_size,
                       .value_size = kernel.value_size,
                       .windowed = args.attention->window.has_value(),
                       .capped = args.attention->softcap.has_value()};
  hopper.one_pass = backward && !args.attention->deterministic && !hopper.is_wide();
  return {name, backward, kernel.heads, kernel.kv_heads, hopper, is_aligned_for_tma(args)};
}

op::CheckedCall check_attention(const op::Descriptor& self, const Arguments& args,
                                op::Purpose purpose) {
  auto call = std::make_unique<Call>();
  op::TensorChecker checker(args, purpose);
  self.required.for_each([&](tensor::Id id) { checker.require(checker.named(id)); });
  checker.fail(check_settings(*args.attention));
  take_sizes(checker, call->args);
  take_tensors(checker, self.signature.tensors, call->args);
  GRPOJIT_RETURN_IF_ERROR(checker.status());
  take_settings(*args.attention, call->args);
  call->form = form_of_call(self.name, args, call->args);
  return call;
}

void prewarm_attention(std::span<const PrewarmProblem> models, const Target& target,
                       op::AddModule add) {
  add(kPortableFamily, {});
  if (!target.has_wgmma) return;
  for (const PrewarmProblem& model : models) prewarm_hopper(model, add);
}

constexpr TensorSet kForwardTensors{tensor::kQ,         tensor::kK,      tensor::kV,
                                    tensor::kTreeIndex, tensor::kOutput, tensor::kLogSumExp};

}  // namespace

extern constexpr op::Descriptor kTreeAttention{.name = "tree_attention",
                                               .signature = op::kSignatureOf<TreeAttentionArgs>,
                                               .required = kForwardTensors,
                                               .check = check_attention,
                                               .prewarm = prewarm_attention};

extern constexpr op::Descriptor kTreeAttentionBackward{
    .name = "tree_attention_backward",
    .signature = op::kSignatureOf<TreeAttentionBackwardArgs>,
    .required = kForwardTensors |
                TensorSet{tensor::kGradOutput, tensor::kGradQ, tensor::kGradK, tensor::kGradV},
    .check = check_attention,
    .prewarm = prewarm_attention};

}  // namespace grpojit::attention
