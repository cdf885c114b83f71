#include <algorithm>

#include "lib/c/handles.h"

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
    return settings->set(name, value);
  });
}

grpojit_error* grpojit_settings_set_number(grpojit_settings* settings, const char* name,
                                           double value) {
  return guarded([&] {
    GRPOJIT_RETURN_IF_ERROR(require({{"settings", settings}, {"name", name}}));
    return settings->set(name, value);
  });
}

grpojit_error* grpojit_settings_set_surrogate(grpojit_settings* settings, const char* source) {
  return guarded([&] {
    GRPOJIT_RETURN_IF_ERROR(require({{"settings", settings}}));
    settings->objective.surrogate.reset();
    if (source != nullptr) settings->objective.surrogate = grpojit::UserSurrogate{.source = source};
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
    (found != parameters.end() ? *found : parameters.emplace_back()) = {.name = name,
                                                                        .value = value};
    return absl::OkStatus();
  });
}
