#include "lib/jit/elf.h"

#include <llvm/ADT/StringExtras.h>
#include <llvm/Object/ELF.h>
#include <llvm/Support/MemoryBuffer.h>
#include <llvm/Support/Path.h>

#include <algorithm>

namespace grpojit::jit {

bool is_whole_elf(std::string_view binary) {
  if (!binary.starts_with("\177ELF\2")) return false;
  const auto file = llvm::expectedToOptional(llvm::object::ELF64LEFile::create(binary));
  if (!file) return false;
  const auto sections = llvm::expectedToOptional(file->sections());
  const auto segments = llvm::expectedToOptional(file->program_headers());
  const auto inside = [&](uint64_t offset, uint64_t size) {
    return offset <= binary.size() && size <= binary.size() - offset;
  };
  // A processor's own kinds of section, such as CUDA's shared memory, may take no room in the file.
  const auto section_inside = [&](const auto& section) {
    return section.sh_type == llvm::ELF::SHT_NOBITS || section.sh_type >= llvm::ELF::SHT_LOPROC ||
           inside(section.sh_offset, section.sh_size);
  };
  const auto segment_inside = [&](const auto& segment) {
    return inside(segment.p_offset, segment.p_filesz);
  };
  return sections && segments && !sections->empty() &&
         std::ranges::all_of(*sections, section_inside) &&
         std::ranges::all_of(*segments, segment_inside);
}

std::string build_id_of(const std::string& path) {
  const auto bytes = llvm::MemoryBuffer::getFile(path, false, /*RequiresNullTerminator=*/false);
  if (!bytes) return path;
  const auto file =
      llvm::expectedToOptional(llvm::object::ELF64LEFile::create((*bytes)->getBuffer()));
  const auto segments = file ? llvm::expectedToOptional(file->program_headers()) : std::nullopt;
  for (const auto& segment : segments.value_or(llvm::object::ELF64LE::PhdrRange())) {
    if (segment.p_type != llvm::ELF::PT_NOTE) continue;
    llvm::Error error = llvm::Error::success();
    std::string id;
    for (const auto& note : file->notes(segment, error)) {
      if (note.getType() == llvm::ELF::NT_GNU_BUILD_ID)
        id = llvm::toHex(note.getDesc(segment.p_align), /*LowerCase=*/true);
    }
    llvm::consumeError(std::move(error));
    if (!id.empty()) return id;
  }
  return llvm::sys::path::filename(path).str() + ":" + std::to_string((*bytes)->getBufferSize());
}

}  // namespace grpojit::jit
