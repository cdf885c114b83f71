// The files of templates/, embedded when the library is built.
#pragma once

#include <span>

namespace grpojit::jit {

struct TemplateFile {
  const char* path;  // As it is included.
  const char* text;
};

std::span<const TemplateFile> template_files();

}  // namespace grpojit::jit
