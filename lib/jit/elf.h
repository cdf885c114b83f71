#pragma once

#include <string_view>

namespace grpojit::jit {

// Whether `binary` is a 64-bit ELF file whose tables, sections and segments all lie inside it.
bool is_whole_elf(std::string_view binary);

}  // namespace grpojit::jit
