#include "lib/head/problem.h"

namespace grpojit::head {
namespace {

std::string sizes_of(const Problem& problem) {
  return concat(" vocab=", problem.vocab,
                problem.is_linear() ? concat(" hidden=", problem.hidden) : "", " ",
                name_of(problem.dtype), problem.aligned ? "" : " unaligned",
                problem.softcap ? " softcap" : "", problem.bias ? " bias" : "");
}

}  // namespace

std::string Problem::text() const {
  std::string text = kind->name + sizes_of(*this);
  const auto flag = [&](bool set, std::string_view name) {
    if (set) text += concat(" ", name);
  };
  flag(grad_input, is_linear() ? "grad_hidden" : "grad_logits");
  flag(grad_weight, grad_weight_fp32 ? "grad_weight=fp32" : "grad_weight");
  flag(grad_bias, "grad_bias");
  flag(saved, saves_hidden_gradient ? "saved=grad_hidden" : "saved");
  flag(sharded, sums_grad_hidden ? "sharded sum_grad_hidden" : "sharded");
  flag(has_tolerance, "gradient_tolerance");
  flag(support, "support");
  flag(vocabulary_entropy,
       vocabulary_entropy_gradient ? "vocabulary_entropy_gradient" : "vocabulary_entropy");
  flag(scored, "score_ids");
  flag(extras.log_sum_sq_probs, "log_sum_sq_probs");
  flag(extras.mean_logits, "mean_logits");
  flag(extras.is_top1, "is_top1");
  return is_loss() ? concat(text, " ", text_of(objective)) : text;
}

Problem::operator op::Problem() const { return {text(), sizes_of(*this), *this}; }

}  // namespace grpojit::head
