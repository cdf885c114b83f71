#pragma once

#include <llvm/Support/JSON.h>

#include "lib/schema/settings.h"

namespace grpojit {

// A setting's value as a manifest or a binding spells it.
inline llvm::json::Value setting_to_json(const SettingInfo& setting, SettingValue value) {
  if (!value) return nullptr;
  switch (setting.field.type) {
    case SettingType::kEnum:
      return std::string(setting.field.choices()[static_cast<size_t>(*value)]);
    case SettingType::kBool:
      return *value != 0;
    default:
      return *value;
  }
}

}  // namespace grpojit
