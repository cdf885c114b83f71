// The functions behind `Plugin`.
#pragma once

#include "lib/host/plugin.h"

namespace grpojit::host {

bool compile_with_clang(const std::string& source, std::span<const jit::TemplateFile> headers,
                        const std::vector<std::string>& flags, bool assembly, std::string& output,
                        std::string& log);

bool load_with_orc(const std::string& object, std::span<const char* const> names,
                   std::vector<void*>& functions, std::string& log);

}  // namespace grpojit::host
