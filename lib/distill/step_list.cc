// Writes a schedule out as a plan's values and steps.

#include "lib/distill/kernels.h"
#include "lib/distill/steps.h"

#define GRPOJIT_DISTILL_ACTION(method)                                     \
  op::Action {                                                             \
    #method, [](op::Queue& queue) { static_cast<Steps&>(queue).method(); } \
  }

namespace grpojit::distill {
namespace {

using op::Access;

constexpr std::string_view kValueNames[kRoles] = {
    "the student's hidden states", "the teacher's hidden states",
    "the student's logits",        "the teacher's logits",
    "the logit gradient",          "the log-probs' logit gradient",
    "the scaled hidden states",    "the hidden gradient's sums",
    "the weight gradient's sums",  "a chunk's terms of the weight gradient"};

class StepWriter {
 public:
  StepWriter(const Choices& choices, const Layout& layout, op::Plan& plan)
      : schedule_(choices.schedule),
        problem_(choices.request.problem),
        tokens_(choices.request.shape.tokens),
        layout_(layout),
        plan_(plan) {}

  void write() {
    for (const op::Region& tables : layout_.tables)
      plan_.values.push_back({"the tables", tables, op::kThroughout});
    add(GRPOJIT_DISTILL_ACTION(prepare));
    define(layout_.whole);
    write_whole_pass();
    if (const Pass& slab = schedule_.slab; slab.columns > 0) {
      define(layout_.slab);
      repeat(GRPOJIT_DISTILL_ACTION(for_each_slab), slab.columns, [&] {
        write_gradients(slab, [&] { sweep(slab, abi::kDifferentiate, true); });
      }).first = schedule_.whole.weight_columns;
    }
    if (problem_.has_gradient()) add(GRPOJIT_DISTILL_ACTION(finish_gradients));
    add(GRPOJIT_DISTILL_ACTION(publish));
  }

 private:
  using Uses = std::initializer_list<std::pair<Role, Access>>;

  void write_whole_pass() {
    const Pass& pass = schedule_.whole;
    const bool has_results = problem_.is_backward() && problem_.saved;
    const bool differentiates = problem_.has_gradient() || schedule_.has_saved_gradient;
    int sweeps = (has_results ? 0 : abi::kNormalise | abi::kCompare) |
                 (differentiates ? abi::kDifferentiate : 0);
    bool multiplies = true;
    // The ranks meet twice for all the tokens, so they need not agree on their chunks.
    if (problem_.sharded && !has_results) {
      add(GRPOJIT_DISTILL_ACTION(clear_shares));
      sweep(pass, abi::kNormalise, multiplies);
      add(GRPOJIT_DISTILL_ACTION(share_sums));
      multiplies = pass.part_rows < tokens_;
      sweep(pass, abi::kCompare, multiplies);
      add(GRPOJIT_DISTILL_ACTION(share_kls));
      sweeps &= abi::kDifferentiate;
      // The logits start anew, so that they need not last through the weight products.
      if (pass.packs_sums) define(layout_.whole);
    }
    if (problem_.is_linear() && problem_.has_gradient()) {
      return write_gradients(pass, [&] {
        if (!schedule_.has_saved_gradient) return sweep(pass, sweeps, multiplies);
        add(GRPOJIT_DISTILL_ACTION(apply_coefficients),
            {{kGradient, Access::kUpdate}, {kLogprobGradient, Access::kRead}});
      });
    }
    if (sweeps != 0) sweep(pass, sweeps, multiplies);
  }

  void sweep(const Pass& pass, int sweeps, bool multiplies) {
    repeat(GRPOJIT_DISTILL_ACTION(for_each_part), pass.part_rows, [&] {
      if (multiplies && problem_.is_linear()) {
        add(GRPOJIT_DISTILL_ACTION(multiply_logits), {{kInputs, Access::kWrite},
                                                      {kTeacherInputs, Access::kWrite},
                                                      {kLogits, Access::kWrite},
                                                      {kTeacherLogits, Access::kWrite}});
      }
      add(GRPOJIT_DISTILL_ACTION(sweep_rows),
          {{kLogits, Access::kRead}, {kTeacherLogits, Access::kRead}}, sweeps);
      if ((sweeps & abi::kDifferentiate) != 0)
        use({{kGradient, Access::kBuild}, {kLogprobGradient, Access::kBuild}});
    });
  }

  // `fill` adds the steps that give a chunk of the logit gradient.
  void write_gradients(const Pass& pass, absl::FunctionRef<void()> fill) {
    const bool is_whole = &pass == &schedule_.whole;
    repeat(GRPOJIT_DISTILL_ACTION(for_each_chunk), pass.chunk_rows, [&] {
      fill();
      if (problem_.grad_input && is_whole) {
        add(GRPOJIT_DISTILL_ACTION(hidden_product),
            {{kGradient, Access::kRead}, {kHiddenSums, Access::kWrite}});
      }
      if (problem_.grad_bias && is_whole)
        add(GRPOJIT_DISTILL_ACTION(sum_bias_gradient), {{kGradient, Access::kRead}});
      if (pass.weight_columns == 0) return;
      add(GRPOJIT_DISTILL_ACTION(weight_product),
          {{kGradient, Access::kRead},
           {kScaledInputs, Access::kWrite},
           {kWeightSums, Access::kBuild},
           {kWeightTerms, Access::kWrite}},
          pass.weight_columns);
    });
    if (values_[kWeightSums] == op::kNoValue) return;
    add(GRPOJIT_DISTILL_ACTION(round_weight_sums), {{kWeightSums, Access::kRead}},
        pass.weight_columns);
  }

  void define(const Buffers& buffers) {
    for (int role = 0; role < kRoles; ++role) {
      const op::Region& region = buffers[role];
      values_[role] = region.pitch == 0 ? op::kNoValue : static_cast<int>(plan_.values.size());
      if (region.pitch == 0) continue;
      op::Lifetime lifetime = op::kTemporary;
      if (region.space == op::kSavedState)
        lifetime = problem_.is_backward() ? op::kInput : op::kOutput;
      plan_.values.push_back({kValueNames[role], region, lifetime});
    }
  }

  void add(op::Action action, Uses uses = {}, int count = 0) {
    plan_.steps.push_back({.action = action, .count = count});
    use(uses);
  }

  // By the last step. A role that has no value is left out.
  void use(Uses uses) {
    for (const auto& [role, access] : uses) {
      if (values_[role] != op::kNoValue)
        plan_.steps.back().uses.push_back({role, access, values_[role]});
    }
  }

  op::Step& repeat(op::Action action, int part, absl::FunctionRef<void()> body) {
    const size_t index = plan_.steps.size();
    plan_.steps.push_back({.action = action, .part = part});
    body();
    plan_.steps[index].body = static_cast<int>(plan_.steps.size() - index - 1);
    return plan_.steps[index];
  }

  const Schedule& schedule_;
  const head::Problem& problem_;
  const int tokens_;
  const Layout& layout_;
  op::Plan& plan_;
  std::array<int, kRoles> values_{};  // Of the pass that is being written.
};

std::string explain_divergence(const op::Plan& plan, const jit::DeviceInfo& /*device*/) {
  const auto& [request, schedule, allow_tf32] = *std::any_cast<Choices>(&plan.choices);
  const head::Problem& problem = request.problem;
  if (!problem.is_linear()) return "direct route, as the operation has no product";
  const Pass& pass = schedule.whole;
  if (pass.part_rows == 0) return "portable route, from the saved gradient";
  std::string text =
      concat("portable route, with the logits of ", pass.part_rows, " rows at a time");
  if (problem.has_gradient()) {
    text += concat(", and their gradient in chunks of ", pass.chunk_rows,
                   pass.packs_sums ? "; grad_weight holds its own sums" : "");
  } else if (problem.saved) {
    text += schedule.has_saved_gradient ? "; it saves their gradient"
                                        : "; their gradient does not fit, so it is not saved";
  }
  if (schedule.slab.columns == 0) return text;
  return concat(text, "; the weight gradient's sums do not all fit, so the logits of ",
                problem.vocab - pass.weight_columns, " ids are computed again");
}

}  // namespace

std::string text_of(const Request& request) {
  std::string text = concat(request.problem.text(), request.has_targets ? " token_ids" : "");
  if (!request.problem.is_linear()) return text;
  return concat(text, " teacher: H=", request.teacher_hidden, " ", name_of(request.teacher_dtype),
                request.teacher_bias ? " bias" : "");
}

op::Plan list_steps(const Choices& choices, const Target& target) {
  const Request& request = choices.request;
  const Layout layout = lay_out(request, target, choices.schedule);
  op::Plan plan{.operation = request.problem.kind->name,
                .bytes = layout.bytes,
                .problem = {.text = text_of(request)},
                .families = families(),
                .uses_library = request.problem.is_linear(),
                .tokens = request.shape.tokens,
                .tokens_at_once = request.shape.tokens,
                .choices = choices,
                .explain = explain_divergence};
  StepWriter(choices, layout, plan).write();
  return plan;
}

}  // namespace grpojit::distill

#undef GRPOJIT_DISTILL_ACTION
