#include "tools/case/staged_attention.h"

namespace grpojit::tools {

StagedAttention::StagedAttention(const Arrays& inputs, const Attention& settings, Stage& stage) {
  const auto input = [&](const std::string& name) {
    return inputs.contains(name) ? stage.input(name, inputs.at(name)) : Tensor{};
  };
  const auto output_like = [&](const std::string& name, const std::string& model) {
    if (!inputs.contains(model)) return Tensor{};
    return stage.output(name, inputs.at(model).dtype, inputs.at(model).shape);
  };
  const std::vector<int64_t>& shape = inputs.at("q").shape;
  const int64_t words = tree_index_size(shape[0]);
  index = {.subtree_ends = input("subtree_ends"),
           .tree_index = {stage.scratch("tree_index", words * 4).data, DType::kInt32, {words}},
           .status = stage.output("status", DType::kInt64, {})};
  Attention attention = settings;
  attention.q = input("q");
  attention.k = input("k");
  attention.v = input("v");
  attention.tree_index = index.tree_index;
  attention.sinks = input("sinks");
  forward = {.attention = attention,
             .output = output_like("output", "grad_output"),
             .log_sum_exp = stage.output("log_sum_exp", DType::kFloat32, {shape[1], shape[0]})};
  backward = {.attention = attention,
              .output = forward.output,
              .log_sum_exp = forward.log_sum_exp,
              .grad_output = input("grad_output"),
              .grad_q = output_like("grad_q", "q"),
              .grad_k = output_like("grad_k", "k"),
              .grad_v = output_like("grad_v", "v"),
              .grad_sinks = output_like("grad_sinks", "sinks")};
}

absl::StatusOr<Arrays> run_attention(Engine& engine, const Arrays& inputs,
                                     const Attention& settings, const PlanOptions& options,
                                     Stage& stage) {
  const StagedAttention staged(inputs, settings, stage);
  GRPOJIT_RETURN_IF_ERROR(plan_and_run(engine, staged.index, {}, stage).status());
  GRPOJIT_RETURN_IF_ERROR(plan_and_run(engine, staged.forward, options, stage).status());
  GRPOJIT_RETURN_IF_ERROR(plan_and_run(engine, staged.backward, options, stage).status());
  return collect_results(stage);
}

}  // namespace grpojit::tools
