#include "lib/tune/record.h"

#include "lib/base/json.h"
#include "lib/schema/names.h"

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

std::string subject_of(op::Family family, const op::Plan& plan, const jit::DeviceInfo& device) {
  const int bucket = bucket_of(plan.tokens_at_once);
  return concat("tuning ", device.model, "/", device.multiprocessors, " ", family->name,
                " route=", name_of(plan.route), plan.problem.sizes,
                family->variant != nullptr ? family->variant(plan.problem, plan.route) : "",
                " tokens=", bucket == 0 ? "many" : concat(bucket));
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

absl::StatusOr<op::Config> decode_record(std::string_view payload) {
  if (payload.size() > kMaxRecordBytes) return invalid("it is larger than 64 KiB");
  GRPOJIT_ASSIGN_OR_RETURN(const llvm::json::Value value, parse_json(payload));
  const llvm::json::Object* record = value.getAsObject();
  if (record == nullptr || record->getInteger("tuning_version") != kRecordVersion ||
      !record->getString("config")) {
    return invalid("it is not a tuning record of version ", kRecordVersion);
  }
  return op::parse_config(*record->getString("config"));
}

}  // namespace grpojit::tune
