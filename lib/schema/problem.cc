#include "lib/schema/problem.h"

namespace grpojit {

std::string Problem::text() const {
  std::string text = op->name;
  if (!has_tokens()) return text;
  text += concat(" vocab=", vocab);
  if (is_linear()) text += concat(" hidden=", hidden);
  text += concat(" ", name_of(dtype));
  const auto flag = [&](bool set, std::string_view name) {
    if (set) text += concat(" ", name);
  };
  flag(!aligned, "unaligned");
  flag(softcap, "softcap");
  flag(bias, "bias");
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

}  // namespace grpojit
