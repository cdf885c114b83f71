#pragma once

#include <string>
#include <string_view>

namespace grpojit::jit {

// Whether `binary` is a 64-bit ELF file whose tables, sections and segments all lie inside it.
bool is_whole_elf(std::string_view binary);

// The build id of an ELF file, in hex; without one, the file's name and size.
std::string build_id_of(const std::string& path);

}  // namespace grpojit::jit
