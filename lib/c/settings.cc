#include <absl/strings/numbers.h>
#include <absl/strings/str_format.h>

#include "lib/c/handles.h"
#include "lib/schema/names.h"

namespace grpojit::c {
namespace {

absl::Status set_setting(grpojit_settings& settings, std::string_view name,
                         const std::string& value) {
  GroupAdvantagesArgs& advantages = settings.advantages;
  const std::string plain = normalise_name(name);
  if (plain == "advantage_estimator") {
    GRPOJIT_ASSIGN_OR_RETURN(advantages.estimator, parse_name<AdvantageEstimator>(plain, value));
  } else if (plain == "group_size") {
    if (!absl::SimpleAtoi(value, &advantages.group_size))
      return invalid("group_size is '", value, "'; wanted a whole number");
  } else if (plain == "advantage_epsilon") {
    if (!absl::SimpleAtod(value, &advantages.epsilon))
      return invalid("advantage_epsilon is '", value, "'; wanted a number");
  } else {
    return from_public(set_option(name, value, settings.objective, settings.transform));
  }
  return absl::OkStatus();
}

}  // namespace
}  // namespace grpojit::c

using grpojit::c::guarded;
using grpojit::c::require;

grpojit_error* grpojit_settings_create(grpojit_settings** settings) {
  return guarded([&] {
    GRPOJIT_RETURN_IF_ERROR(require({{"settings", static_cast<void*>(settings)}}));
    *settings = new grpojit_settings;
    return absl::OkStatus();
  });
}

void grpojit_settings_destroy(grpojit_settings* settings) { delete settings; }

grpojit_error* grpojit_settings_set(grpojit_settings* settings, const char* name,
                                    const char* value) {
  return guarded([&] {
    GRPOJIT_RETURN_IF_ERROR(require({{"settings", settings}, {"name", name}, {"value", value}}));
    return grpojit::c::set_setting(*settings, name, value);
  });
}

grpojit_error* grpojit_settings_set_number(grpojit_settings* settings, const char* name,
                                           double value) {
  return guarded([&] {
    GRPOJIT_RETURN_IF_ERROR(require({{"settings", settings}, {"name", name}}));
    return grpojit::c::set_setting(*settings, name, absl::StrFormat("%.17g", value));
  });
}

grpojit_error* grpojit_settings_set_surrogate(grpojit_settings* settings, const char* source) {
  return guarded([&] {
    GRPOJIT_RETURN_IF_ERROR(require({{"settings", settings}}));
    settings->objective.surrogate.reset();
    if (source != nullptr) settings->objective.surrogate = grpojit::UserSurrogate{source};
    return absl::OkStatus();
  });
}

grpojit_error* grpojit_settings_set_parameter(grpojit_settings* settings, const char* name,
                                              double value) {
  return guarded([&] {
    GRPOJIT_RETURN_IF_ERROR(require({{"settings", settings}, {"name", name}}));
    if (!settings->objective.surrogate)
      return grpojit::invalid("there is no surrogate to give the parameter ", name);
    std::vector<grpojit::SurrogateParameter>& parameters =
        settings->objective.surrogate->parameters;
    const auto found = std::ranges::find(parameters, name, &grpojit::SurrogateParameter::name);
    (found != parameters.end() ? *found : parameters.emplace_back()) = {name, value};
    return absl::OkStatus();
  });
}
