#include "tests/fuzz/targets.h"

#include "cache/bundle.h"
#include "lib/jit/elf.h"
#include "lib/prewarm/manifest.h"
#include "lib/prewarm/model_config.h"
#include "lib/tune/record.h"
#include "tools/case/staged_case.h"

namespace grpojit::test {
namespace {

void insist(bool holds) {
  if (!holds) __builtin_trap();
}

// A fuzzer would never find a checksum, so the last bytes are replaced with the right one.
std::string resealed(std::string_view bytes) {
  std::string body(bytes.substr(0, bytes.size() - std::min(bytes.size(), sizeof(cache::Key))));
  const cache::Key checksum = cache::digest(body);
  return body.append(checksum.begin(), checksum.end());
}

void fuzz_entry(std::string_view bytes) {
  const std::string sealed = resealed(bytes);
  const absl::StatusOr<cache::Entry> entry = cache::decode_entry(sealed);
  if (!entry.ok()) return;
  insist(encode_entry(*entry) == sealed);
  jit::is_whole_elf(entry->payload);
  tune::decode_record(entry->payload).IgnoreError();
}

void fuzz_bundle(std::string_view bytes) {
  const std::string sealed = resealed(bytes);
  const auto entries = cache::decode_bundle(sealed);
  if (entries.ok()) insist(*cache::encode_bundle(*entries) == sealed);
}

void fuzz_manifest(std::string_view bytes) {
  const absl::StatusOr<Manifest> manifest = decode_manifest(bytes);
  if (!manifest.ok()) return;
  for (const PrewarmProblem& problem : manifest->problems) insist(check_problem(problem).ok());
}

void fuzz_model_config(std::string_view bytes) {
  const absl::StatusOr<ModelHead> model = decode_model_config(bytes, {});
  if (model.ok()) insist(check_problem(model->problem).ok());
}

// On to the checks of the call that the case stands for.
void fuzz_case(std::string_view bytes) {
  const absl::StatusOr<tools::Case> source = tools::decode_case(bytes);
  if (!source.ok()) return;
  tools::Stage stage(**open_device(Device::cpu()));
  tools::StagedCase staged(*source, stage);
  const auto check = [](ArgsRef args) {
    registry::check_call(registry::flatten(args), op::Purpose::kRun).IgnoreError();
  };
  source->is_linear() ? check(staged.linear_grpo_loss()) : check(staged.grpo_loss());
}

}  // namespace

const std::map<std::string, FuzzTarget>& fuzz_targets() {
  static const std::map<std::string, FuzzTarget> kTargets{{"entry", fuzz_entry},
                                                          {"bundle", fuzz_bundle},
                                                          {"manifest", fuzz_manifest},
                                                          {"model_config", fuzz_model_config},
                                                          {"case", fuzz_case}};
  return kTargets;
}

}  // namespace grpojit::test
