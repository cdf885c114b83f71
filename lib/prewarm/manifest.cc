#include "lib/prewarm/manifest.h"

#include <absl/strings/numbers.h>
#include <absl/strings/str_split.h>

#include <map>

#include "cache/files.h"
#include "lib/base/json.h"
#include "lib/jit/target.h"
#include "lib/schema/objective_form.h"
#include "lib/schema/setting_json.h"
#include "lib/schema/tensors.h"

namespace grpojit {
namespace {

namespace json = llvm::json;

// A string as it is, and any other value as it is written.
std::string text_of(const json::Value& value) {
  return value.getAsString() ? value.getAsString()->str() : format_json(value);
}

// By the names that they spell, in order, so that the first error is always the same one.
absl::StatusOr<std::map<std::string_view, const json::Value*>> fields_of(const json::Value& value,
                                                                         Names names) {
  if (value.getAsObject() == nullptr) return invalid("it is not a JSON object");
  std::map<std::string, const json::Value*> as_written;
  for (const auto& [name, field] : *value.getAsObject()) as_written[name.str()] = &field;
  std::map<std::string_view, const json::Value*> fields;
  for (const auto& [name, field] : as_written) {
    GRPOJIT_ASSIGN_OR_RETURN(const size_t index, find_name("field", name, names));
    if (!fields.emplace(names[index], field).second)
      return invalid(names[index], " is given twice");
  }
  return fields;
}

absl::Status within(const std::string& place, const absl::Status& status) {
  return status.ok() ? status : invalid(place, ": ", status.message());
}

absl::StatusOr<UserSurrogate> decode_surrogate(const json::Value& value) {
  static constexpr std::string_view kFields[] = {"source", "parameters"};
  GRPOJIT_ASSIGN_OR_RETURN(auto fields, fields_of(value, kFields));
  if (fields["source"] == nullptr || !fields["source"]->getAsString())
    return invalid("source is not a string");
  UserSurrogate surrogate{text_of(*fields["source"])};
  if (fields["parameters"] == nullptr) return surrogate;
  if (fields["parameters"]->getAsArray() == nullptr)
    return invalid("parameters is not a list of names");
  for (const json::Value& name : *fields["parameters"]->getAsArray())
    surrogate.parameters.push_back({text_of(name)});
  return surrogate;
}

absl::Status set_field(std::string_view name, const json::Value& value, PrewarmProblem& problem) {
  if (name == "vocab" || name == "hidden") {
    GRPOJIT_ASSIGN_OR_RETURN((name == "vocab" ? problem.vocab : problem.hidden),
                             parse_size(name, value));
  } else if (name == "head_size" || name == "value_size") {
    GRPOJIT_ASSIGN_OR_RETURN((name == "head_size" ? problem.head_size : problem.value_size),
                             parse_size(name, value));
  } else if (name == "windowed" || name == "capped_attention") {
    GRPOJIT_ASSIGN_OR_RETURN((name == "windowed" ? problem.windowed : problem.capped_attention),
                             parse_flag(name, text_of(value)));
  } else if (name == "dtype") {
    GRPOJIT_ASSIGN_OR_RETURN(problem.dtype, parse_model_dtype(name, text_of(value)));
  } else if (name == "bias" || name == "softcap") {
    GRPOJIT_ASSIGN_OR_RETURN(const bool set, parse_flag(name, text_of(value)));
    (name == "bias" ? problem.bias : problem.softcap) |= set;
  } else if (name == "surrogate") {
    absl::StatusOr<UserSurrogate> surrogate = decode_surrogate(value);
    GRPOJIT_RETURN_IF_ERROR(within("surrogate", surrogate.status()));
    problem.objective.surrogate = *std::move(surrogate);
  } else {
    LogitTransform transform;
    GRPOJIT_RETURN_IF_ERROR(
        from_public(set_option(name, text_of(value), problem.objective, transform)));
    problem.softcap |= transform.logit_softcap.has_value();
  }
  return absl::OkStatus();
}

absl::Status decode_problem(const json::Value& value, PrewarmProblem& problem) {
  std::vector<std::string_view> names{"vocab",    "hidden",          "dtype",     "bias",
                                      "softcap",  "surrogate",       "head_size", "value_size",
                                      "windowed", "capped_attention"};
  names.insert(names.end(), option_names().begin(), option_names().end());
  GRPOJIT_ASSIGN_OR_RETURN(const auto fields, fields_of(value, names));
  for (const auto& [name, field] : fields) {
    if (!field->getAsNull()) GRPOJIT_RETURN_IF_ERROR(set_field(name, *field, problem));
  }
  return check_problem(problem);
}

absl::Status decode_archs(const json::Value& value, std::vector<std::string>& archs) {
  if (value.getAsNull()) return absl::OkStatus();
  const json::Array one(std::vector{value});
  for (const json::Value& arch : value.getAsArray() != nullptr ? *value.getAsArray() : one) {
    // As text, the capability 9.0 would be 9, and 8.6 would be 8.5999999999999996.
    const double number = arch.getAsNumber().value_or(0);
    const std::string text =
        number >= 1 && number < 80 ? concat("sm_", std::lround(number * 10)) : text_of(arch);
    for (const absl::string_view name : absl::StrSplit(text, ','))
      GRPOJIT_RETURN_IF_ERROR(parse_target(archs.emplace_back(name)).status());
  }
  if (archs.size() <= kMaxManifestArchs) return absl::OkStatus();
  return invalid("it has ", archs.size(), " items, and the limit is ", kMaxManifestArchs);
}

}  // namespace

absl::StatusOr<int64_t> parse_size(std::string_view field, const json::Value& value) {
  int64_t size = 0;
  if (absl::SimpleAtoi(text_of(value), &size) && size >= 0 && size <= kMaxColumns) return size;
  return invalid(field, " is ", format_json(value).substr(0, 80),
                 "; wanted a whole number from 1 to ", kMaxColumns);
}

absl::Status check_problem(const PrewarmProblem& problem) {
  if (problem.vocab < (problem.head_size > 0 && problem.hidden == 0 ? 0 : 1) ||
      problem.vocab > kMaxColumns)
    return invalid("vocab is ", problem.vocab == 0 ? "missing" : concat(problem.vocab),
                   "; wanted from 1 to ", kMaxColumns);
  if (problem.hidden < 0 || problem.hidden > kMaxColumns)
    return invalid("hidden is ", problem.hidden, "; wanted from 0 to ", kMaxColumns);
  GRPOJIT_RETURN_IF_ERROR(parse_model_dtype("dtype", name_of(problem.dtype)).status());
  return form_of(problem.objective, /*has_ref_logprobs=*/true).status();
}

absl::StatusOr<Manifest> decode_manifest(std::string_view text) {
  if (text.size() > kMaxManifestBytes) return invalid("it is larger than 1 MiB");
  GRPOJIT_ASSIGN_OR_RETURN(const json::Value root, parse_json(text));
  // The version comes first, since a later one may have fields that this release does not know.
  if (const json::Value* version =
          root.getAsObject() != nullptr ? root.getAsObject()->get("manifest_version") : nullptr;
      version != nullptr && text_of(*version) != "1" &&
      text_of(*version) != concat(kManifestVersion)) {
    return invalid("manifest_version is ", text_of(*version).substr(0, 80),
                   ", and this release reads up to ", kManifestVersion);
  }
  static constexpr std::string_view kFields[] = {"manifest_version", "arch", "problems"};
  GRPOJIT_ASSIGN_OR_RETURN(auto fields, fields_of(root, kFields));
  Manifest manifest;
  if (fields["arch"] != nullptr)
    GRPOJIT_RETURN_IF_ERROR(within("arch", decode_archs(*fields["arch"], manifest.archs)));
  const json::Array* problems =
      fields["problems"] != nullptr ? fields["problems"]->getAsArray() : nullptr;
  if (problems == nullptr) return invalid("problems is missing, or is not a list");
  if (problems->size() > kMaxManifestProblems)
    return invalid("problems has ", problems->size(), " items, and the limit is ",
                   kMaxManifestProblems);
  for (const json::Value& problem : *problems) {
    const std::string place = concat("problems[", manifest.problems.size(), "]");
    GRPOJIT_RETURN_IF_ERROR(
        within(place, decode_problem(problem, manifest.problems.emplace_back())));
  }
  return manifest;
}

Result<Manifest> read_manifest(const std::string& path) {
  return at_boundary([&]() -> Result<Manifest> {
    const absl::StatusOr<std::string> text = cache::read_file(path, kMaxManifestBytes);
    if (!text.ok()) return to_public(invalid(text.status().message()));
    absl::StatusOr<Manifest> manifest = decode_manifest(*text);
    if (!manifest.ok()) return to_public(within(path, manifest.status()));
    return *std::move(manifest);
  });
}

json::Object manifest_entry(const PrewarmProblem& problem) {
  json::Object entry{{"dtype", std::string(name_of(problem.dtype))}};
  if (problem.vocab != 0) entry["vocab"] = problem.vocab;
  if (problem.hidden != 0) entry["hidden"] = problem.hidden;
  if (problem.bias) entry["bias"] = true;
  if (problem.softcap) entry["softcap"] = true;
  if (problem.head_size != 0) entry["head_size"] = problem.head_size;
  if (problem.value_size != 0) entry["value_size"] = problem.value_size;
  if (problem.windowed) entry["windowed"] = true;
  if (problem.capped_attention) entry["capped_attention"] = true;
  const SettingSet covering{.objective = problem.objective};
  for (const SettingInfo& setting : all_settings()) {
    if (const SettingValue value = covering.get(setting); value != SettingSet().get(setting))
      entry[std::string(setting.name)] = setting_to_json(setting, value);
  }
  if (const auto& surrogate = problem.objective.surrogate) {
    json::Array names;
    for (const SurrogateParameter& parameter : surrogate->parameters)
      names.emplace_back(parameter.name);
    entry["surrogate"] =
        json::Object{{"source", surrogate->source}, {"parameters", std::move(names)}};
  }
  return entry;
}

std::string prewarm_arguments(const PrewarmProblem& problem) {
  json::Object entry = manifest_entry(problem);
  if (problem.objective.surrogate || problem.head_size != 0) return "";
  std::string arguments;
  for (const std::string name : {"vocab", "hidden", "dtype", "loss_type", "bias", "softcap"}) {
    const json::Value* value = entry.get(name);
    if (value == nullptr) continue;
    arguments += concat(" --", name == "loss_type" ? "loss-type" : name,
                        value->getAsBoolean() ? "" : " " + text_of(*value));
  }
  for (const std::string_view name : option_names()) {
    const json::Value* value = entry.get(name);
    if (value != nullptr && name != "loss_type")
      arguments += concat(" --set ", name, "=", text_of(*value));
  }
  return arguments.substr(1);
}

}  // namespace grpojit
