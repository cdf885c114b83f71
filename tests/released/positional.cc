// A C++ program of release 0.1.0 that fills every public struct by position. It is compiled with
// today's headers, so it fails if a field is added anywhere but at a struct's end.

#include <grpojit/grpojit.h>

#include "check.h"

using namespace grpojit;

namespace {

char memory[16];

// Tensors that can be told apart.
Tensor t(int n) { return {memory + n, DType::kFloat32, {1}}; }

template <typename... Tensors>
bool count_up(const Tensors&... tensors) {
  int n = 0;
  return ((tensors.data == memory + ++n) && ...);
}

void check_parts() {
  const Tokens tokens{t(1), t(2), t(3), 4};
  CHECK(count_up(tokens.token_ids, tokens.mask, tokens.cu_seqlens) && tokens.max_seqlen == 4);
  const Rollout r{t(1), t(2), t(3), t(4), t(5), t(6)};
  CHECK(count_up(r.advantages, r.old_logprobs, r.ref_logprobs, r.importance_weights,
                 r.sampling_logprobs, r.token_weights));
  const Head head{t(1), t(2), t(3)};
  CHECK(count_up(head.hidden, head.weight, head.bias));
  const HeadGradients g{t(1), t(2), t(3), true};
  CHECK(count_up(g.grad_hidden, g.grad_weight, g.grad_bias) && g.accumulate);
  const Upstream upstream{t(1), t(2)};
  CHECK(count_up(upstream.grad_logprobs, upstream.grad_entropy));
  const LossOutputs o{t(1), t(2), t(3), t(4), t(5), t(6), t(7), t(8)};
  CHECK(count_up(o.loss, o.logprobs, o.entropy, o.kl, o.mean_entropy, o.clip_ratio,
                 o.clip_ratio_low, o.clip_ratio_high));
  const SavedState saved{{memory, 1}, {2, 3, 4, 5}};
  CHECK(saved.buffer.data == memory && saved.buffer.bytes == 1 && saved.contents[3] == 5);
  const VocabShard s{4, 3, 2, 1, [](float*, size_t, void*) { return Status(); }, false};
  CHECK(s.ranks == 4 && s.rank == 3 && s.vocab_offset == 2 && s.vocab_size == 1);
  CHECK(s.all_reduce && !s.sum_grad_hidden);
}

void check_operations() {
  SavedState saved;
  const LogprobsArgs a{t(1), {t(2)}, {2}, t(3), t(4), t(5), {2}};
  CHECK(count_up(a.logits, a.tokens.token_ids, a.logprobs, a.entropy, a.status));
  const LogprobsBackwardArgs b{t(1), {t(2)}, {2}, {t(3)}, t(4), t(5), {2}};
  CHECK(count_up(b.logits, b.tokens.token_ids, b.upstream.grad_logprobs, b.grad_logits, b.status));
  const GrpoLossArgs c{t(1), {t(2)}, {t(3)}, {2}, {LossType::kSapo}, {t(4)}, t(5), t(6), {2}};
  CHECK(count_up(c.logits, c.tokens.token_ids, c.rollout.advantages, c.outputs.loss, c.grad_logits,
                 c.status));
  const LinearLogprobsArgs d{{t(1)}, {t(2)}, {2}, t(3), t(4), &saved, t(5), {2}};
  CHECK(count_up(d.head.hidden, d.tokens.token_ids, d.logprobs, d.entropy, d.status));
  const LinearLogprobsBackwardArgs e{{t(1)}, {t(2)}, {2}, {t(3)}, {t(4)}, &saved, t(5), {2}};
  CHECK(count_up(e.head.hidden, e.tokens.token_ids, e.upstream.grad_logprobs,
                 e.gradients.grad_hidden, e.status));
  const LinearGrpoLossArgs f{{t(1)}, {t(2)}, {t(3)}, {2}, {LossType::kSapo},
                             {t(4)}, {t(5)}, t(6),   {2}};
  CHECK(count_up(f.head.hidden, f.tokens.token_ids, f.rollout.advantages, f.outputs.loss,
                 f.gradients.grad_hidden, f.status));
  const auto has_twos = [](const auto&... args) {
    return ((args.transform.temperature == 2 && args.shard.ranks == 2) && ...);
  };
  CHECK(has_twos(a, b, c, d, e, f) && d.saved == &saved && e.saved == &saved);
  CHECK(c.objective.loss_type == LossType::kSapo && f.objective.loss_type == LossType::kSapo);
  const GroupAdvantagesArgs g{t(1), 4, t(2), AdvantageEstimator::kDrGrpo, 5, t(3), t(4)};
  CHECK(count_up(g.rewards, g.group_offsets, g.advantages, g.status));
  CHECK(g.group_size == 4 && g.estimator == AdvantageEstimator::kDrGrpo && g.epsilon == 5);
  const ScaleGradientArgs h{t(1), t(2)};
  CHECK(count_up(h.gradient, h.factor));
}

void check_settings() {
  const LogitTransform transform{1.0, 2.0, 3.0};
  CHECK(transform.temperature == 1 && transform.logit_scale == 2 && transform.logit_softcap == 3);
  // clang-format off
  const Objective o{LossType::kCispo, Aggregation::kSequenceSum, ImportanceSamplingLevel::kSequence,
                    1.0, 2.0, 3.0, 4.0, KlEstimator::kK2, true, 5.0, 6.0, 7.0, 8.0, 9.0, 10.0, 11.0,
                    12.0, 13.0, 14.0, 15.0, 16.0, 17.0, 18.0, 19.0, UserSurrogate{"s", {{"p", 20}}}};
  // clang-format on
  CHECK(o.loss_type == LossType::kCispo && o.aggregation == Aggregation::kSequenceSum);
  CHECK(o.importance_sampling_level == ImportanceSamplingLevel::kSequence);
  CHECK(o.kl_estimator == KlEstimator::kK2 && o.use_bias_correction_kl);
  CHECK(o.surrogate->source == "s" && o.surrogate->parameters[0].name == "p");
  double next = 0;
  for (const double number : {o.epsilon_low,
                              o.epsilon_high,
                              *o.delta,
                              o.beta,
                              o.entropy_coef,
                              o.top_entropy_quantile,
                              *o.off_policy_mask_threshold,
                              o.loss_scale.value,
                              o.num_items_in_batch->value,
                              o.num_sequences->value,
                              o.world_size,
                              *o.max_completion_length,
                              o.cispo_floor,
                              o.sapo_temperature_pos,
                              o.sapo_temperature_neg,
                              o.vespo_k_pos,
                              o.vespo_lambda_pos,
                              o.vespo_k_neg,
                              o.vespo_lambda_neg,
                              o.surrogate->parameters[0].value})
    CHECK(number == ++next);
}

void check_options() {
  const PlanOptions p{{DeviceKind::kCuda, 1}, 2, Route::kLean, true, Autotune::kCached, memory};
  CHECK(p.device == Device::cuda(1) && p.workspace_limit == 2 && p.route == Route::kLean);
  CHECK(p.allow_tf32 && p.autotune == Autotune::kCached && p.stream == memory);
  const Launch launch{memory, {memory + 1, 2}};
  CHECK(launch.stream == memory && count_up(launch.workspace) && launch.workspace.bytes == 2);
  const std::vector<std::string> names{"b"};
  const RuntimeOptions r{
      "a", true, [](LogLevel, std::string_view) {}, names, 1, false, Autotune::kOff, 2.0, "c"};
  CHECK(r.cache_dir == "a" && r.trust_shared_cache && r.log && r.read_only_cache_dirs == names);
  CHECK(r.cache_size_limit == 1 && r.no_compile == false && r.autotune == Autotune::kOff);
  CHECK(r.autotune_seconds == 2 && r.record_manifest == "c");
  const Counters c{1, 2, 3.0, 4, 5, 6, 7.0, {8}};
  CHECK(c.compiles == 1 && c.disk_hits == 2 && c.compile_seconds == 3 && c.memory_hits == 4);
  CHECK(c.tunings == 5 && c.tuning_hits == 6 && c.tuning_seconds == 7 && c.calls_by_route[0] == 8);
}

void check_prewarming() {
  const PrewarmProblem p{1, 2, DType::kFloat16, true, false, {LossType::kSapo}};
  CHECK(p.vocab == 1 && p.hidden == 2 && p.dtype == DType::kFloat16 && p.bias && !p.softcap);
  const Manifest manifest{{p}, {"host"}};
  CHECK(manifest.problems[0].objective.loss_type == LossType::kSapo && manifest.archs[0] == "host");
  const PrewarmProgress counts{1, 2, 3, 4};
  CHECK(counts.total == 1 && counts.compiled == 2 && counts.cached == 3 && counts.failed == 4);
  const PrewarmOptions options{1, [](const PrewarmProgress&, std::string_view) {}};
  CHECK(options.jobs == 1 && options.on_progress);
}

}  // namespace

int main() {
  check_parts();
  check_operations();
  check_settings();
  check_options();
  check_prewarming();
  std::puts("passed");
}
