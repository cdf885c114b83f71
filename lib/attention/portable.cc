#include "lib/attention/portable.h"

namespace grpojit::attention {
namespace {

constexpr const char* kPortableKernels[] = {"attend_to_path", "sum_query_gradient",
                                            "sum_key_gradients", "sum_sink_gradient"};
constexpr op::Kernel<abi::AttentionArgs> kAttendToPath{kPortableFamily, 0};
constexpr op::Kernel<abi::AttentionArgs> kSumQueryGradient{kPortableFamily, 1};
constexpr op::Kernel<abi::AttentionArgs> kSumKeyGradients{kPortableFamily, 2};
constexpr op::Kernel<abi::AttentionArgs> kSumSinkGradient{kPortableFamily, 3};

constexpr uint8_t kDeltasRole = 0;

void attend(op::Queue& queue) {
  const abi::AttentionArgs& args = static_cast<const Call&>(queue.call).args;
  queue.launch(kAttendToPath, int64_t{args.tokens} * args.heads, args);
}

void sum_gradients(op::Queue& queue) {
  abi::AttentionArgs args = static_cast<const Call&>(queue.call).args;
  args.deltas = {.data = queue.array<float>(kDeltasRole), .head_stride = args.tokens};
  queue.launch(kSumQueryGradient, int64_t{args.tokens} * args.heads, args);
  queue.launch(kSumKeyGradients, int64_t{args.tokens} * args.kv_heads, args);
  if (args.grad_sinks != nullptr) queue.launch(kSumSinkGradient, args.heads, args);
}

}  // namespace

constexpr op::FamilyInfo kPortableFamily{.name = "attention",
                                         .kernels = kPortableKernels,
                                         .configs = op::one_config<32>,
                                         .headers = {"attention/portable.h"}};

void list_portable_steps(const Call& call, op::Plan& plan) {
  plan.route = Route::kPortable;
  plan.families = {kPortableFamily};
  plan.explain = [](const op::Plan& /*plan*/, const jit::DeviceInfo& /*device*/) {
    return std::string("portable route, which takes one pair of tokens at a time");
  };
  if (!call.form.backward) {
    plan.steps = {{.action = {"attend", attend}}};
    return;
  }
  const int heads = call.args.heads;
  op::Arena workspace(op::kWorkspace);
  plan.values = {{.name = "deltas", .region = workspace.array<float>(heads, plan.tokens)}};
  plan.steps = {{.action = {"sum_gradients", sum_gradients},
                 .uses = {{kDeltasRole, op::Access::kWrite, 0, heads, plan.tokens}}}};
  plan.bytes[op::kWorkspace] = workspace.peak();
}

}  // namespace grpojit::attention
