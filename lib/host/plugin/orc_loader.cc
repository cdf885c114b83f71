#include <llvm/ExecutionEngine/Orc/ExecutionUtils.h>
#include <llvm/ExecutionEngine/Orc/LLJIT.h>

#include <mutex>

#include "lib/host/plugin/parts.h"

namespace grpojit::host {
namespace {

// Never destroyed, since plans may run until the process ends.
struct Loader {
  std::mutex mutex;
  std::unique_ptr<llvm::orc::LLJIT> jit;
  std::string reports;
  int modules = 0;
};

llvm::Error load(Loader& loader, const std::string& object, std::span<const char* const> names,
                 std::vector<void*>& functions) {
  if (loader.jit == nullptr) {
    auto jit =
        llvm::orc::LLJITBuilder().setPlatformSetUp(llvm::orc::setUpInactivePlatform).create();
    if (!jit) return jit.takeError();
    loader.jit = std::move(*jit);
    // The default prints to stderr.
    loader.jit->getExecutionSession().setErrorReporter([&loader](llvm::Error error) {
      loader.reports += llvm::toString(std::move(error)) + "\n";
    });
  }
  auto library = loader.jit->createJITDylib("kernels" + std::to_string(loader.modules++));
  if (!library) return library.takeError();
  // The application may have opened these privately, or not at all.
  for (const char* runtime : {"libm.so.6", "libgcc_s.so.1"}) {
    auto symbols = llvm::orc::DynamicLibrarySearchGenerator::Load(runtime, '\0');
    if (!symbols) return symbols.takeError();
    library->addGenerator(std::move(*symbols));
  }
  if (llvm::Error error =
          loader.jit->addObjectFile(*library, llvm::MemoryBuffer::getMemBufferCopy(object))) {
    return error;
  }
  for (const char* name : names) {
    auto address = loader.jit->lookup(*library, name);
    if (!address) return address.takeError();
    functions.push_back(address->toPtr<void*>());
  }
  return llvm::Error::success();
}

}  // namespace

bool load_with_orc(const std::string& object, std::span<const char* const> names,
                   std::vector<void*>& functions, std::string& log) {
  static auto* const kLoader = new Loader;
  const std::lock_guard lock(kLoader->mutex);
  llvm::Error error = load(*kLoader, object, names, functions);
  if (!error) return true;
  log = std::exchange(kLoader->reports, "") + llvm::toString(std::move(error));
  return false;
}

}  // namespace grpojit::host
