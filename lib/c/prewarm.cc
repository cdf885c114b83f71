#include "lib/c/handles.h"
#include "lib/jit/target.h"
#include "lib/prewarm/manifest.h"

// NOLINTBEGIN(readability-identifier-naming): these are C's names.
struct grpojit_manifest {
  grpojit::Manifest manifest;
};

struct grpojit_prewarm {
  grpojit::Prewarm prewarm;
};
// NOLINTEND(readability-identifier-naming)

namespace grpojit::c {
namespace {

absl::Status add_problem(Manifest& manifest, PrewarmProblem problem,
                         const grpojit_settings* settings) {
  problem.objective = or_defaults(settings).objective;
  problem.softcap |= or_defaults(settings).transform.logit_softcap.has_value();
  GRPOJIT_RETURN_IF_ERROR(check_problem(problem));
  manifest.problems.push_back(std::move(problem));
  return absl::OkStatus();
}

}  // namespace
}  // namespace grpojit::c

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
  return guarded([&] {
    GRPOJIT_RETURN_IF_ERROR(require({{"manifest", manifest}}));
    return grpojit::c::add_problem(
        manifest->manifest,
        {.vocab = vocab, .hidden = hidden, .dtype = static_cast<DType>(dtype), .bias = bias != 0},
        settings);
  });
}

grpojit_error* grpojit_manifest_add_model(grpojit_manifest* manifest, const char* path,
                                          int32_t dtype, const grpojit_settings* settings) {
  return guarded([&] {
    GRPOJIT_RETURN_IF_ERROR(require({{"manifest", manifest}, {"path", path}}));
    GRPOJIT_ASSIGN_OR_RETURN(grpojit::PrewarmProblem problem,
                             from_public(grpojit::read_model_config(path)));
    if (dtype != -1) problem.dtype = static_cast<DType>(dtype);
    return grpojit::c::add_problem(manifest->manifest, std::move(problem), settings);
  });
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
