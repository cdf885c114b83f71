#include "lib/tune/record.h"

#include "lib/base/json.h"

namespace grpojit::tune {
namespace {

constexpr int kRecordVersion = 1;
constexpr size_t kMaxRecordBytes = size_t{64} << 10;

}  // namespace

int bucket_of(int tokens) {
  // They are few, since each new one stalls a call.
  for (const int most : {64, 256, 1024, 4096}) {
    if (tokens <= most) return most;
  }
  return 0;
}

std::string subject_of(kernels::Family family, const Problem& problem, Route route, int bucket,
                       const jit::DeviceInfo& device) {
  std::string subject =
      concat("tuning ", device.model, "/", device.multiprocessors, " ", name_of(family),
             " route=", name_of(route), " vocab=", problem.vocab);
  if (problem.is_linear()) subject += concat(" hidden=", problem.hidden);
  subject += concat(" ", name_of(problem.dtype));
  if (!problem.aligned) subject += " unaligned";
  if (problem.softcap) subject += " softcap";
  if (problem.bias) subject += " bias";
  if (family == kernels::Family::kScores && route == Route::kFused &&
      (problem.has_gradient() || problem.saved))
    subject += " stored";
  return subject + (bucket == 0 ? " tokens=many" : concat(" tokens=", bucket));
}

cache::Key record_key(const std::string& subject) { return cache::make_key({"tuning", subject}); }

cache::Entry encode_record(const std::string& subject, const Contest& contest) {
  llvm::json::Object seconds;
  for (const Candidate& candidate : contest.candidates) {
    if (candidate.seconds > 0) seconds[candidate.loaded.config.text()] = candidate.seconds;
  }
  return {record_key(subject), subject, jit::templates_digest(), false,
          format_json(llvm::json::Object{{"tuning_version", kRecordVersion},
                                         {"config", contest.winner().loaded.config.text()},
                                         {"seconds", std::move(seconds)}})};
}

absl::StatusOr<kernels::Config> decode_record(std::string_view payload) {
  if (payload.size() > kMaxRecordBytes) return invalid("it is larger than 64 KiB");
  GRPOJIT_ASSIGN_OR_RETURN(const llvm::json::Value value, parse_json(payload));
  const llvm::json::Object* record = value.getAsObject();
  if (record == nullptr || record->getInteger("tuning_version") != kRecordVersion ||
      !record->getString("config")) {
    return invalid("it is not a tuning record of version ", kRecordVersion);
  }
  return kernels::parse_config(*record->getString("config"));
}

}  // namespace grpojit::tune
