#include "tools/selftest/checks.h"

#include "lib/head/routes.h"
#include "tools/case/compare.h"
#include "tools/reference/policies.h"
#include "tools/reference/random_case.h"
#include "tools/reference/reference.h"

namespace grpojit::tools {
namespace {

struct SelfCheck {
  Route route;
  reference::CaseShape shape;
  Objective objective;

  std::string text() const {
    return concat(name_of(route), " ", name_of(shape.dtype), " vocab=", shape.vocab,
                  shape.transform.logit_softcap ? " softcap" : "", " level=",
                  name_of(objective.importance_sampling_level.value_or(ImportanceSamplingLevel{})),
                  objective.top_entropy_quantile < 1 ? " entropy_quantile" : "",
                  objective.count_empty_sequences ? "" : " without empty sequences");
  }
};

std::vector<SelfCheck> checks_for(const Target& target) {
  const Objective by_token{.beta = 0.04};
  const Objective by_sequence{.importance_sampling_level = ImportanceSamplingLevel::kSequence,
                              .entropy_coef = 0.05};
  std::vector<SelfCheck> checks;
  for (const DType dtype : {DType::kBFloat16, DType::kFloat16, DType::kFloat32}) {
    for (const bool plain : {true, false}) {
      const LogitTransform transform =
          plain ? LogitTransform{} : LogitTransform{.temperature = 0.8, .logit_softcap = 30};
      for (const Objective& objective : {by_token, by_sequence})
        checks.push_back({Route::kDirect,
                          {.vocab = plain ? 151936 : 50257, .dtype = dtype, .transform = transform},
                          objective});
      for (const Route route :
           {Route::kFused, Route::kLean, Route::kPortable, Route::kPortableLean}) {
        if (head::uses_wgmma(route) && (!target.has_fused_gradients || dtype != DType::kBFloat16))
          continue;
        // Several tiles in each direction, none of them whole at the end.
        checks.push_back({route,
                          {.sequences = 6,
                           .positions = 131,
                           .hidden = 264,
                           .vocab = 811,
                           .dtype = dtype,
                           .bias = !plain,
                           .transform = transform},
                          plain ? by_token : by_sequence});
      }
    }
  }
  // Its tiles are long enough to be staggered, and split along k.
  if (target.has_fused_gradients) {
    checks.push_back({Route::kFused,
                      {.positions = 50, .hidden = 648, .vocab = 3100, .dtype = DType::kBFloat16},
                      by_token});
  }
  checks.push_back({Route::kDirect, {}, {.top_entropy_quantile = 0.5}});
  checks.push_back(
      {Route::kDirect, {}, {.loss_type = LossType::kGrpo, .count_empty_sequences = false}});
  return checks;
}

// The smallest of a few limits that works, so that the call takes several chunks or slabs.
absl::StatusOr<PlanOptions> tight_options(ArgsRef args, Route route, Rig& rig) {
  GRPOJIT_ASSIGN_OR_RETURN(const Plan roomy, rig.engine.plan(args, {.route = route}, rig.device));
  if (route == Route::kDirect) return PlanOptions{};
  for (const int percent : {70, 80, 90}) {
    const PlanOptions options{.workspace_limit = roomy.workspace_bytes() / 100 * percent,
                              .route = route};
    if (rig.engine.plan(args, options, rig.device).ok()) return options;
  }
  return PlanOptions{.route = route};
}

// The nth holds each family's nth config.
std::vector<ForcedConfigs> config_sets(const FamilyConfigs& families) {
  std::vector<ForcedConfigs> sets;
  for (const auto& [family, configs] : families) {
    sets.resize(std::max(sets.size(), configs.size()));
    for (size_t i = 1; i < configs.size(); ++i) sets[i][family] = configs[i];
  }
  return sets;
}

absl::Status run_check(const SelfCheck& check, Rig& rig) {
  Case source = reference::random_case(check.shape, 1);
  source.objective = check.objective;
  reference::add_per_token(source, "grad_logprobs", -1, 1, 1);
  StagedCase staged(source, rig.stage);
  const auto linear = source.is_linear() ? staged.linear_grpo_loss() : LinearGrpoLossArgs{};
  const auto direct = source.is_linear() ? GrpoLossArgs{} : staged.grpo_loss();
  const ArgsRef args = source.is_linear() ? ArgsRef(linear) : ArgsRef(direct);
  GRPOJIT_ASSIGN_OR_RETURN(const PlanOptions tight, tight_options(args, check.route, rig));
  // These are slow, so a check that has no kernels fails before them.
  const Arrays loss = reference::loss(source);
  const Arrays logprobs = reference::logprobs(source);
  const auto run_with = [&](const ForcedConfigs& forced) -> absl::Status {
    Engine engine(rig.runtime, {.forced = forced, .trust_fused = true});
    Stage stage = rig.new_stage();
    GRPOJIT_ASSIGN_OR_RETURN(const CaseRun run, run_case(engine, source, tight, stage));
    GRPOJIT_RETURN_IF_ERROR(check_close(run.results, loss, check.shape.dtype));
    if (check.route == Route::kFused && rig.device.info().target.fused_needs_proof) {
      GRPOJIT_ASSIGN_OR_RETURN(const CaseRun portable,
                               run_case(engine, source, {.route = Route::kPortable}, stage));
      GRPOJIT_RETURN_IF_ERROR(check_close(run.results, portable.results, check.shape.dtype));
    }
    GRPOJIT_ASSIGN_OR_RETURN(const CaseRun stats,
                             run_case_logprobs(engine, source, {.route = check.route}, stage));
    return check_close(stats.results, logprobs, check.shape.dtype);
  };
  GRPOJIT_ASSIGN_OR_RETURN(const auto families, configs_of_call(args, check.route, rig.device));
  for (const ForcedConfigs& forced : config_sets(families)) {
    const absl::Status status = run_with(forced);
    if (status.ok()) continue;
    std::string message(status.message());
    for (const auto& [family, config] : forced)
      message += concat("\n  with ", family->name, ":", config.text());
    return absl::AbortedError(message);
  }
  return absl::OkStatus();
}

absl::Status check_advantages(Rig& rig) {
  Array rewards(DType::kFloat32, {6});
  Array expected = rewards;
  for (int i = 0; i < rewards.size(); ++i) {
    rewards.set(i, i);
    // Each group of three has a deviation of 1 about its middle.
    expected.set(i, (i % 3 - 1) / (1 + GroupAdvantagesArgs{}.epsilon));
  }
  const GroupAdvantagesArgs args{
      .rewards = rig.stage.input("rewards", rewards),
      .group_size = 3,
      .advantages = rig.stage.output("advantages", DType::kFloat32, rewards.shape)};
  GRPOJIT_RETURN_IF_ERROR(rig.run(args));
  GRPOJIT_ASSIGN_OR_RETURN(const Arrays results, rig.stage.download());
  return check_close(results, {{"advantages", expected}}, DType::kFloat32);
}

VocabShard only_shard(const Head& head) {
  return {
      .ranks = 1,
      .vocab_size = head.weight.shape[0],
      .all_reduce = [](float* /*data*/, size_t /*count*/, void* /*stream*/) { return Status(); }};
}

// One rank with the whole vocabulary runs all that a shard does. Its gradient is then scaled.
absl::Status check_shard_and_scale(Rig& rig) {
  Case source = reference::random_case({.hidden = 24}, 1);
  LinearGrpoLossArgs args = StagedCase(source, rig.stage).linear_grpo_loss();
  args.shard = only_shard(args.head);
  GRPOJIT_RETURN_IF_ERROR(rig.run(args));
  Array factor(DType::kFloat32, {});
  factor.set(0, 3);
  const ScaleGradientArgs scale{args.gradients.grad_hidden, rig.stage.input("factor", factor)};
  GRPOJIT_RETURN_IF_ERROR(rig.run(scale));
  GRPOJIT_ASSIGN_OR_RETURN(const Arrays results, collect_results(rig.stage));
  Arrays expected = reference::loss(source);
  source.objective.loss_scale = factor.get(0);
  expected["grad_hidden"] = reference::loss(source).at("grad_hidden");
  return check_close(results, expected, DType::kFloat32);
}

// With too little memory for the scores, a forward saves the hidden gradient or some of them.
absl::Status check_short_of_memory(bool frozen_head, Rig& rig) {
  Case source = reference::random_case(
      {.sequences = 6, .positions = 131, .hidden = 72, .vocab = 3100, .dtype = DType::kBFloat16},
      1);
  reference::add_per_token(source, "grad_logprobs", -1, 1, 1);
  SavedState saved;
  LinearLogprobsArgs forward = StagedCase(source, rig.stage).linear_logprobs();
  forward.saved = &saved;
  GRPOJIT_ASSIGN_OR_RETURN(const Plan roomy, rig.engine.plan(forward, {}, rig.device));
  GRPOJIT_ASSIGN_OR_RETURN(
      const CaseRun run,
      run_case_logprobs(rig.engine, source, {.workspace_limit = roomy.saved_bytes()}, rig.stage,
                        frozen_head));
  Arrays expected = reference::logprobs(source);
  if (frozen_head) expected.erase("grad_weight");
  return check_close(run.results, expected, DType::kBFloat16);
}

// One rank with the whole vocabulary again, so that the exchanges of these outputs run too.
absl::Status check_token_stats(Route route, Rig& rig) {
  Case source = reference::random_case({.sequences = 4,
                                        .positions = 50,
                                        .hidden = 264,
                                        .vocab = 811,
                                        .dtype = DType::kBFloat16,
                                        .bias = true},
                                       1);
  reference::add_id_lists(source, "support", 20, /*flat=*/true, 1);
  reference::add_id_lists(source, "score", 8, /*flat=*/false, 2);
  reference::add_score_upstream(source, 3);
  reference::add_per_token(source, "temperature", 0.7, 1.3, 4);
  source.extra_statistics = true;
  StagedCase staged(source, rig.stage);
  LinearLogprobsArgs forward = staged.linear_logprobs();
  LinearLogprobsBackwardArgs backward = staged.linear_logprobs_backward();
  forward.shard = backward.shard = only_shard(forward.head);
  for (const ArgsRef args : {ArgsRef(forward), ArgsRef(backward)})
    GRPOJIT_RETURN_IF_ERROR(rig.run(args, route));
  GRPOJIT_ASSIGN_OR_RETURN(const Arrays results, collect_results(rig.stage));
  return check_close(results, reference::logprobs(source), DType::kBFloat16);
}

absl::Status check_tolerance(Route route, Rig& rig) {
  Case source = reference::policy_case(reference::Policy::kPeaked,
                                       {.positions = 66, .dtype = DType::kBFloat16}, 5);
  source.gradient_tolerance = 2e-3;
  GRPOJIT_ASSIGN_OR_RETURN(const CaseRun run,
                           run_case(rig.engine, source, {.route = route}, rig.stage));
  return check_close(run.results, reference::loss(source), DType::kBFloat16);
}

std::vector<NamedCheck> named(const std::vector<SelfCheck>& checks) {
  std::vector<NamedCheck> result(checks.size());
  std::ranges::transform(checks, result.begin(), [](const SelfCheck& check) {
    return NamedCheck{check.text(), std::bind_front(run_check, check)};
  });
  return result;
}

}  // namespace

std::vector<NamedCheck> open_checks(const Target& target) {
  std::vector<NamedCheck> checks = named(checks_for(target));
  checks.push_back({"group_advantages", check_advantages});
  checks.push_back(
      {"portable tree_attention", std::bind_front(check_tree_attention, Route::kPortable)});
  for (const DivergenceKind kind :
       {DivergenceKind::kForwardKl, DivergenceKind::kReverseKl, DivergenceKind::kJsd})
    checks.push_back(
        {concat("linear_divergence, ", name_of(kind)), std::bind_front(check_divergence, kind)});
  checks.push_back({"linear_divergence, short of memory", check_packed_weight_sums});
  if (target.has_wgmma) {
    checks.push_back(
        {"fused tree_attention", std::bind_front(check_tree_attention, Route::kFused)});
  }
  checks.push_back({"a shard, and scale_gradient", check_shard_and_scale});
  checks.push_back({"short of memory", std::bind_front(check_short_of_memory, false)});
  checks.push_back({"short of memory, frozen head", std::bind_front(check_short_of_memory, true)});
  for (const Route route : {Route::kSparse, Route::kPortable}) {
    checks.push_back({concat(name_of(route), " with a support, score ids and every statistic"),
                      std::bind_front(check_token_stats, route)});
  }
  for (const Route route : {Route::kDirect, Route::kPortable, Route::kFused}) {
    if (route == Route::kFused && !target.has_fused_gradients) continue;
    checks.push_back({concat(name_of(route), " sampler"), std::bind_front(check_sampler, route)});
    if (route == Route::kDirect) continue;
    checks.push_back({concat(name_of(route), " with a gradient tolerance"),
                      std::bind_front(check_tolerance, route)});
  }
  return checks;
}

std::vector<NamedCheck> fused_route_checks() {
  constexpr DType kType = DType::kBFloat16;
  std::vector<NamedCheck> checks = named({
      // Tiles that are not whole; then one block with no partner, under a bias and a cap.
      {Route::kFused,
       {.sequences = 6, .positions = 131, .hidden = 264, .vocab = 811, .dtype = kType},
       {.beta = 0.04}},
      {Route::kFused,
       {.positions = 30,
        .hidden = 72,
        .vocab = 300,
        .dtype = kType,
        .bias = true,
        .transform = {.temperature = 0.8, .logit_softcap = 30}},
       {.entropy_coef = 0.05}},
      // Every block takes many tiles, so that each ring goes round several times.
      {Route::kFused,
       {.sequences = 4,
        .positions = 160,
        .hidden = 136,
        .vocab = 50257,
        .dtype = kType,
        .masked = 0}},
  });
  checks.push_back({"fused sampler", std::bind_front(check_sampler, Route::kFused)});
  return checks;
}

}  // namespace grpojit::tools
