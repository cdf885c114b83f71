#include "lib/attention/hopper.h"

namespace grpojit::attention {
namespace {

enum HopperRole : uint8_t { kTicketsRole, kStatisticsRole, kQuerySumsRole, kSlotsRole };

// A key block's queries are cut until a piece is a sixth to a third of a multiprocessor's share.
constexpr int kPiecesPerMultiprocessor = 6;
constexpr int kSlotsPerMultiprocessor = 8;
constexpr int kSlotsPerBlock = 4;

abi::TensorMap map_heads(op::Queue& queue, const abi::HeadRows& rows, int tokens, int heads,
                         int size) {
  // An axis of one element has no stride, and TMA wants one.
  const auto pitch = [&](int64_t bytes) { return bytes != 0 ? bytes / 2 : size; };
  abi::TensorMap map{};
  queue.keep(queue.device.encode_tensor_map({.data = rows.data,
                                             .element = abi::Element::kBF16,
                                             .rows = tokens,
                                             .columns = size,
                                             .pitch = pitch(rows.token_stride),
                                             .layers = heads,
                                             .layer_pitch = pitch(rows.head_stride)},
                                            abi::kBoxSide, map));
  return map;
}

abi::HopperAttentionArgs hopper_args(op::Queue& queue) {
  const abi::AttentionArgs& call = static_cast<const Call&>(queue.call).args;
  return {.q = map_heads(queue, call.q, call.tokens, call.heads, call.head_size),
          .k = map_heads(queue, call.k, call.tokens, call.kv_heads, call.head_size),
          .v = map_heads(queue, call.v, call.tokens, call.kv_heads, call.value_size),
          .call = call,
          .tickets_drawn = queue.array<int>(kTicketsRole)};
}

int query_side_blocks(const op::Queue& queue, const abi::HopperAttentionArgs& args) {
  return std::min(args.list().blocks() * args.call.heads, queue.device.info().multiprocessors);
}

void attend_on_hopper(op::Queue& queue) {
  const abi::HopperAttentionArgs args = hopper_args(queue);
  queue.keep(queue.device.fill(args.tickets_drawn, 0, abi::kPasses * sizeof(int), queue.stream));
  queue.launch(hopper::kAttend, query_side_blocks(queue, args), args);
}

void differentiate_on_hopper(op::Queue& queue) {
  const auto& problem = *std::any_cast<HopperProblem>(&queue.plan.problem.constants);
  const int multiprocessors = queue.device.info().multiprocessors;
  abi::HopperAttentionArgs args = hopper_args(queue);
  const abi::AttentionArgs& call = args.call;
  args.grad_output = map_heads(queue, call.grad_output, call.tokens, call.heads, call.value_size);
  args.statistics = queue.array<abi::TileStatistics>(kStatisticsRole);
  args.query_sums = queue.array<float>(kQuerySumsRole);
  args.slot_sums = queue.array<float>(kSlotsRole);
  args.splitting = {.wanted_pieces = kPiecesPerMultiprocessor * multiprocessors,
                    .slots = static_cast<int>(queue.region(kSlotsRole).rows)};

  // The device chooses between one pass and several, and the other kernels return at once.
  queue.launch(hopper::kPrepareBackward, int64_t{args.query_tiles()} * call.heads, args);
  queue.launch(hopper::kDifferentiateKeys, multiprocessors, args);
  if (problem.is_wide()) queue.launch(hopper::kDifferentiateValues, multiprocessors, args);
  queue.launch(hopper::kDifferentiateQueries, query_side_blocks(queue, args), args);
  if (problem.one_pass) queue.launch(hopper::kDifferentiateAll, multiprocessors, args);
  const int64_t panels = args.splitting.slots * (call.head_size + call.value_size) / abi::kBoxSide;
  const int64_t tiles = problem.one_pass ? abi::ceil_div(call.tokens, abi::kQueryTile) : 0;
  queue.launch(hopper::kFinishBackward, call.heads + panels + tiles * call.heads, args);
}

void list_one_step(const Call& call, const HopperProblem& problem, int multiprocessors,
                   op::Plan& plan) {
  const abi::AttentionArgs& args = call.args;
  op::Arena workspace(op::kWorkspace);
  op::Step step{.action = call.form.backward ? op::Action{"differentiate", differentiate_on_hopper}
                                             : op::Action{"attend", attend_on_hopper}};
  plan.values.clear();
  const auto use = [&](HopperRole role, std::string_view name, int64_t rows, int64_t columns) {
    step.uses.push_back(
        {role, op::Access::kWrite, static_cast<int>(plan.values.size()), rows, columns});
    plan.values.push_back({.name = name, .region = workspace.array<float>(rows, columns)});
  };
  use(kTicketsRole, "tickets", abi::kPasses, 1);
  if (call.form.backward) {
    const int blocks = abi::ceil_div(args.tokens, abi::kBlockTokens);
    const int64_t rows = int64_t{blocks} * abi::kBlockTokens * args.heads;
    use(kStatisticsRole, "statistics", rows, 2);
    if (problem.one_pass) use(kQuerySumsRole, "query sums", rows, args.head_size);
    use(kSlotsRole, "slots",
        std::min(int64_t{kSlotsPerBlock} * blocks * args.kv_heads,
                 int64_t{kSlotsPerMultiprocessor} * multiprocessors),
        int64_t{abi::kBlockTokens} * (args.head_size + args.value_size));
  }
  plan.problem = problem.erased(
      concat(call.form.operation, " heads=", args.heads, " kv_heads=", args.kv_heads));
  plan.families = problem.families(call.form.backward);
  plan.steps = {step};
  plan.bytes[op::kWorkspace] = workspace.peak();
}

}  // namespace

std::string why_not_hopper(const Call& call, const Target& target) {
  if (!target.has_wgmma) return "it needs a Hopper GPU";
  if (!call.form.hopper.has_kernels())
    return "it takes bf16 and fp16 heads of 64, 128 or 256, and of 192 with values of 128";
  if (!call.form.aligned) return "it needs rows that are aligned to 16 bytes, and strides above 0";
  return "";
}

void list_hopper_steps(const Call& call, const jit::DeviceInfo& device, size_t limit,
                       op::Plan& plan) {
  plan.route = Route::kFused;
  plan.explain = [](const op::Plan& own, const jit::DeviceInfo& /*device*/) {
    return concat("fused route, on wgmma and TMA",
                  std::any_cast<HopperProblem>(&own.problem.constants)->one_pass
                      ? ", in one pass if the tree's paths are long"
                      : "");
  };
  HopperProblem problem = call.form.hopper;
  list_one_step(call, problem, device.multiprocessors, plan);
  if (call.form.backward && plan.bytes[op::kWorkspace] > limit) {
    problem.one_pass = false;
    list_one_step(call, problem, device.multiprocessors, plan);
  }
  if (call.args.tokens > 0) return;
  // With no tokens, all there is to write is the sinks' gradient.
  plan.steps.front().action.run = [](op::Queue& queue) {
    const abi::AttentionArgs& args = static_cast<const Call&>(queue.call).args;
    if (args.grad_sinks != nullptr)
      queue.keep(queue.device.fill(args.grad_sinks, 0, args.heads * sizeof(float), queue.stream));
  };
}

}  // namespace grpojit::attention
