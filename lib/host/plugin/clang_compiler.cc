#include <clang/Basic/Diagnostic.h>
#include <clang/CodeGen/CodeGenAction.h>
#include <clang/Frontend/CompilerInstance.h>
#include <clang/Frontend/TextDiagnosticPrinter.h>
#include <llvm/Support/VirtualFileSystem.h>

#include "lib/host/plugin/parts.h"

namespace grpojit::host {

bool compile_with_clang(const std::string& source, std::span<const jit::TemplateFile> headers,
                        const std::vector<std::string>& flags, bool assembly, std::string& output,
                        std::string& log) {
  // The compiler sees these files and no others.
  const auto files = llvm::makeIntrusiveRefCnt<llvm::vfs::InMemoryFileSystem>();
  if (files->setCurrentWorkingDirectory("/")) return false;
  files->addFile("kernel.cc", 0, llvm::MemoryBuffer::getMemBuffer(source));
  for (const jit::TemplateFile& header : headers) {
    files->addFile(header.path, 0, llvm::MemoryBuffer::getMemBuffer(header.text));
  }

  std::vector<const char*> arguments{"-I.", "kernel.cc"};
  for (const std::string& flag : flags) arguments.push_back(flag.c_str());
  llvm::raw_string_ostream messages(log);
  clang::CompilerInstance clang;
  clang.setVerboseOutputStream(messages);
  const auto printing = llvm::makeIntrusiveRefCnt<clang::DiagnosticOptions>();
  printing->ShowPresumedLoc = true;
  clang.createDiagnostics(new clang::TextDiagnosticPrinter(messages, printing.get()));
  if (!clang::CompilerInvocation::CreateFromArgs(clang.getInvocation(), arguments,
                                                 clang.getDiagnostics())) {
    return false;
  }
  clang.getDiagnostics().setIgnoreAllWarnings(true);
  clang.createFileManager(files);

  llvm::SmallString<0> bytes;
  clang.setOutputStream(std::make_unique<llvm::raw_svector_ostream>(bytes));
  clang::EmitObjAction emit_object;
  clang::EmitAssemblyAction emit_assembly;
  if (!(assembly ? clang.ExecuteAction(emit_assembly) : clang.ExecuteAction(emit_object)))
    return false;
  output = bytes.str();
  return true;
}

}  // namespace grpojit::host
