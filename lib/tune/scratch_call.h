// A call like the caller's, on made-up data in memory of its own, for the tuner to run.
#pragma once

#include <memory>

#include "lib/head/buffers.h"
#include "lib/tune/search.h"

namespace grpojit::tune {

// The tokens that go through the call's heavy kernels together.
int rows_at_once(const head::Call& call, const head::Schedule& schedule);

// How many of those a trial takes.
int trial_tokens(const head::Call& call, const head::Schedule& schedule);

// Timings need more memory, with which to empty L2.
enum class TrialUse : uint8_t { kChecksAndTimings, kChecksOnly };

// It reads only the settings of `call`. `defaults` must also hold the scratch family. Use the
// trial only inside the device's `aside`, which gives `stream`.
absl::StatusOr<std::unique_ptr<Trial>> make_scratch_call(
    const head::Call& call, const head::Schedule& schedule, const kernels::KernelSet& defaults,
    jit::Device& device, jit::Stream stream, TrialUse use = TrialUse::kChecksAndTimings);

}  // namespace grpojit::tune
