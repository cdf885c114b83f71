#include "lib/tune/fused_gate.h"

#include "lib/base/json.h"

namespace grpojit {
namespace {

constexpr int kGateVersion = 1;

std::string subject_on(const jit::Device& device, const std::string& question) {
  return concat("fused route on ", device.info().model, "/", device.info().multiprocessors, ": ",
                question);
}

cache::Key gate_key(const std::string& subject) {
  return cache::make_key({"gate", jit::templates_digest(), subject});
}

}  // namespace

std::optional<bool> decode_gate_record(std::string_view payload) {
  const absl::StatusOr<llvm::json::Value> value = parse_json(payload);
  const llvm::json::Object* record = value.ok() ? value->getAsObject() : nullptr;
  if (record == nullptr || record->getInteger("gate_version") != kGateVersion) return std::nullopt;
  return record->getBoolean("fused");
}

std::optional<bool> FusedGate::stored(const std::string& subject) {
  std::optional<bool> fused;
  store_.find(gate_key(subject), [&](const cache::Entry& entry) {
    fused = decode_gate_record(entry.payload);
    return fused.has_value();
  });
  return fused;
}

absl::Status FusedGate::store(const std::string& subject, bool fused) {
  return store_.put(
      {gate_key(subject), subject, "", true,
       format_json(llvm::json::Object{{"gate_version", kGateVersion}, {"fused", fused}})});
}

absl::Status FusedGate::record_self_test(const jit::Device& device, bool passed) {
  return store(subject_on(device, "self-test"), passed);
}

absl::StatusOr<bool> FusedGate::is_faster(const op::Call& trial, op::Constraints constraints,
                                          jit::Device& device, jit::Stream stream) {
  std::array<double, 2> seconds{};  // For each token, since each route has its own chunks.
  for (const Route route : {Route::kFused, Route::kPortable}) {
    constraints.route = route;
    const absl::StatusOr<op::Plan> plan = trial.plan(device.info(), constraints);
    // The portable route's fp32 logits take twice the memory.
    if (route == Route::kPortable && absl::IsResourceExhausted(plan.status())) return true;
    GRPOJIT_RETURN_IF_ERROR(plan.status());
    GRPOJIT_ASSIGN_OR_RETURN(
        seconds[route == Route::kFused ? 0 : 1],
        tuner_.seconds_a_token({trial, *plan, constraints, Autotune::kOn, device, {stream}}));
  }
  return seconds[0] < seconds[1];
}

FusedGate::Verdict FusedGate::decide(const op::Call& call, const op::Constraints& constraints,
                                     Autotune autotune, jit::Device& device, jit::Stream stream) {
  const Target& target = device.info().target;
  if (!target.fused_needs_proof || trusts_all_) return {true};
  const std::unique_ptr<op::Call> trial = call.fused_trial(target);
  if (trial == nullptr) return {true};
  const std::string tested = subject_on(device, "self-test");
  const bool passed = **answers_.get(tested, [&] { return stored(tested).value_or(false); });
  if (!passed || constraints.route != Route::kAuto) return {passed};
  if (autotune == Autotune::kOff) return {false};

  // One answer serves every operation and token count, so that a row's bits do not depend on them.
  const PrewarmProblem model = trial->model().value_or(PrewarmProblem{});
  const std::string subject =
      subject_on(device, concat("vocab=", model.vocab, " hidden=", model.hidden));
  if (const bool* known = answers_.find(subject)) return {*known};
  const std::optional<bool> recorded = stored(subject);
  // The routes differ in their bits, so a winner cannot be adopted in the background.
  if (!recorded && autotune != Autotune::kOn) return {false};
  if (!recorded && (call.tokens() == 0 || device.is_capturing(stream))) return {false, false};
  return {**answers_.get(subject, [&] {
    if (recorded) return *recorded;
    const absl::StatusOr<bool> faster = is_faster(*trial, constraints, device, stream);
    if (faster.ok()) store(subject, *faster).IgnoreError();
    telemetry_.log(
        LogLevel::kInfo,
        concat(subject, faster.ok() ? (*faster ? " wins" : " loses")
                                    : concat(" cannot be timed: ", faster.status().message())));
    return faster.value_or(false);
  })};
}

}  // namespace grpojit
