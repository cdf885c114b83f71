#include "lib/c/handles.h"
#include "lib/jit/target.h"
#include "lib/prewarm/model_config.h"
#include "lib/prewarm/vocab_shards.h"

// NOLINTBEGIN(readability-identifier-naming): these are C's names.
struct grpojit_manifest {
  grpojit::Manifest manifest;
  std::string notes;
};

struct grpojit_prewarm {
  grpojit::Prewarm prewarm;
};
// NOLINTEND(readability-identifier-naming)

using grpojit::DType;
using grpojit::from_public;
using grpojit::c::guarded;
using grpojit::c::require;

grpojit_error* grpojit_manifest_create(grpojit_manifest** manifest) {
  return guarded([&] {
    GRPOJIT_RETURN_IF_ERROR(require({{"manifest", static_cast<void*>(manifest)}}));
    *manifest = new grpojit_manifest;
    return absl::OkStatus();
  });
}

void grpojit_manifest_destroy(grpojit_manifest* manifest) { delete manifest; }

grpojit_error* grpojit_manifest_add_arch(grpojit_manifest* manifest, const char* arch) {
  return guarded([&] {
    GRPOJIT_RETURN_IF_ERROR(require({{"manifest", manifest}, {"arch", arch}}));
    GRPOJIT_RETURN_IF_ERROR(grpojit::parse_target(arch).status());
    manifest->manifest.archs.emplace_back(arch);
    return absl::OkStatus();
  });
}

grpojit_error* grpojit_manifest_add_file(grpojit_manifest* manifest, const char* path) {
  return guarded([&] {
    GRPOJIT_RETURN_IF_ERROR(require({{"manifest", manifest}, {"path", path}}));
    GRPOJIT_ASSIGN_OR_RETURN(const grpojit::Manifest read,
                             from_public(grpojit::read_manifest(path)));
    std::ranges::copy(read.problems, std::back_inserter(manifest->manifest.problems));
    std::ranges::copy(read.archs, std::back_inserter(manifest->manifest.archs));
    return absl::OkStatus();
  });
}

grpojit_error* grpojit_manifest_add_problem(grpojit_manifest* manifest, int64_t vocab,
                                            int64_t hidden, int32_t dtype, int32_t bias,
                                            const grpojit_settings* settings) {
  return grpojit_manifest_add_head(manifest, nullptr, vocab, hidden, dtype, bias, 1, settings);
}

grpojit_error* grpojit_manifest_add_model(grpojit_manifest* manifest, const char* path,
                                          int32_t dtype, const grpojit_settings* settings) {
  if (path == nullptr) return guarded([&] { return require({{"path", path}}); });
  return grpojit_manifest_add_head(manifest, path, 0, 0, dtype, 0, 1, settings);
}

grpojit_error* grpojit_manifest_add_head(grpojit_manifest* manifest, const char* model,
                                         int64_t vocab, int64_t hidden, int32_t dtype, int32_t bias,
                                         int32_t tensor_parallel,
                                         const grpojit_settings* settings) {
  return guarded([&] {
    GRPOJIT_RETURN_IF_ERROR(require({{"manifest", manifest}}));
    grpojit::HeadOverrides given{.vocab = vocab, .hidden = hidden};
    if (dtype != -1) given.dtype = static_cast<DType>(dtype);
    std::vector<grpojit::PrewarmProblem> problems{
        {.vocab = vocab, .hidden = hidden, .dtype = given.dtype.value_or(DType::kBFloat16)}};
    if (model != nullptr) {
      GRPOJIT_ASSIGN_OR_RETURN(problems, grpojit::load_model(model, given, manifest->notes));
    }
    const auto& loss = grpojit::c::or_defaults(settings);
    for (grpojit::PrewarmProblem& problem : problems) {
      problem.bias |= bias != 0;
      problem.softcap |= loss.transform.logit_softcap.has_value();
      problem.objective = loss.objective;
    }
    GRPOJIT_RETURN_IF_ERROR(grpojit::split_vocabularies(problems, tensor_parallel));
    std::ranges::move(problems, std::back_inserter(manifest->manifest.problems));
    return absl::OkStatus();
  });
}

const char* grpojit_manifest_notes(const grpojit_manifest* manifest) {
  return manifest != nullptr ? manifest->notes.c_str() : "";
}

grpojit_error* grpojit_prewarm_start(grpojit_runtime* runtime, const grpojit_manifest* manifest,
                                     int32_t jobs, grpojit_prewarm** prewarm) {
  return guarded([&] {
    GRPOJIT_RETURN_IF_ERROR(require(
        {{"runtime", runtime}, {"manifest", manifest}, {"prewarm", static_cast<void*>(prewarm)}}));
    GRPOJIT_ASSIGN_OR_RETURN(grpojit::Prewarm started,
                             runtime->prewarm(manifest->manifest, {.jobs = jobs}));
    *prewarm = new grpojit_prewarm{std::move(started)};
    return absl::OkStatus();
  });
}

void grpojit_prewarm_destroy(grpojit_prewarm* prewarm) { delete prewarm; }

grpojit_error* grpojit_prewarm_poll(const grpojit_prewarm* prewarm,
                                    grpojit_prewarm_progress* progress) {
  return guarded([&] {
    GRPOJIT_RETURN_IF_ERROR(require({{"prewarm", prewarm}}));
    const bool done = prewarm->prewarm.done();
    const grpojit::PrewarmProgress now = prewarm->prewarm.progress();
    return grpojit::c::write_struct("progress", progress,
                                    {.total = now.total,
                                     .compiled = now.compiled,
                                     .cached = now.cached,
                                     .failed = now.failed,
                                     .done = done ? 1 : 0});
  });
}

grpojit_error* grpojit_prewarm_wait(const grpojit_prewarm* prewarm) {
  return guarded([&] {
    GRPOJIT_RETURN_IF_ERROR(require({{"prewarm", prewarm}}));
    return from_public(prewarm->prewarm.wait());
  });
}

void grpojit_prewarm_cancel(const grpojit_prewarm* prewarm) {
  if (prewarm != nullptr) prewarm->prewarm.cancel();
}
