// What a tuning leaves in the cache. docs/cache-format.md describes it.
#pragma once

#include "cache/entry.h"
#include "lib/op/plan.h"
#include "lib/tune/race.h"

namespace grpojit::tune {

// The most tokens of the bucket that `tokens` is in. The last bucket has no end, and is 0.
int bucket_of(int tokens);

// What a record is about. It leaves out what does not bear on the family's speed, such as the
// loss type, and all that changes between releases.
std::string subject_of(op::Family family, const op::Plan& plan, const jit::DeviceInfo& device);
cache::Key record_key(const std::string& subject);

cache::Entry encode_record(const std::string& subject, const Contest& contest);
// The winner.
absl::StatusOr<op::Config> decode_record(std::string_view payload);

}  // namespace grpojit::tune
