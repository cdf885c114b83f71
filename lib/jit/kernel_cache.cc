#include "lib/jit/kernel_cache.h"

#include <absl/strings/str_format.h>
#include <absl/strings/str_join.h>

#include <chrono>

#include "lib/base/errors.h"
#include "lib/base/fork_guard.h"
#include "lib/jit/deep_stack.h"
#include "lib/jit/templates.h"

namespace grpojit::jit {
namespace {

// An entry that was compiled on demand gives way to another build of the compiler.
bool is_current(const cache::Entry& entry, const Compiler& compiler) {
  if (entry.pinned) return true;
  const absl::StatusOr<std::string> identity = compiler.identity();
  return !identity.ok() || *identity == entry.producer;
}

}  // namespace

const std::string& templates_digest() {
  return made_once([] {
    std::string all;
    for (const TemplateFile& file : template_files()) {
      all += cache::to_hex(cache::make_key({file.path, file.text}));
    }
    return cache::to_hex(cache::digest(all));
  });
}

cache::Key key_of(const ModuleSource& source, const Compiler& compiler, const Target& target) {
  return cache::make_key({"kernel", templates_digest(),
                          absl::StrJoin(compiler.flags(source.compiled_for(target)), " "),
                          source.text});
}

absl::StatusOr<cache::Entry> KernelCache::compile(const cache::Key& key, const ModuleSource& source,
                                                  const Compiler& compiler, const Target& target) {
  const auto start = std::chrono::steady_clock::now();
  absl::StatusOr<Compiled> compiled;
  const auto run = [&] {
    compiled = compiler.compile(source.text, source.compiled_for(target), /*listing=*/false);
  };
  if (source.has_user_code) {
    GRPOJIT_RETURN_IF_ERROR(run_on_deep_stack(run));
  } else {
    run();
  }
  if (absl::IsInvalidArgument(compiled.status())) {
    const absl::string_view log = compiled.status().message();
    if (source.has_user_code) return invalid("the surrogate does not compile:\n", log);
    return absl::InternalError(
        concat(source.label, " does not compile for ", target.name, ":\n", log));
  }
  if (!compiled.ok()) return compiled.status();
  GRPOJIT_ASSIGN_OR_RETURN(std::string producer, compiler.identity());
  const std::chrono::duration<double> elapsed = std::chrono::steady_clock::now() - start;

  cache::Entry entry{key, concat(target.name, " ", source.label), std::move(producer), false,
                     std::move(compiled->binary)};
  telemetry_.count([&](Counters& counters) {
    ++counters.compiles;
    counters.compile_seconds += elapsed.count();
  });
  telemetry_.log(LogLevel::kInfo,
                 absl::StrFormat("compiled %s in %.2f s", entry.label, elapsed.count()));
  return entry;
}

absl::StatusOr<cache::Entry> KernelCache::find_or_compile(const cache::Key& key,
                                                          const ModuleSource& source,
                                                          const Compiler& compiler,
                                                          const Target& target) {
  std::optional<cache::Entry> stored = store_.find(key, [&](const cache::Entry& entry) {
    return compiler.is_loadable(entry.payload) && (!may_compile_ || is_current(entry, compiler));
  });
  if (stored) {
    telemetry_.count([](Counters& counters) { ++counters.disk_hits; });
    telemetry_.log(LogLevel::kInfo, concat("found ", stored->label, " in the cache"));
    return *std::move(stored);
  }
  if (!may_compile_)
    return absl::NotFoundError(concat(target.name, " ", source.label, " is not in the cache"));
  absl::StatusOr<cache::Entry> entry = compile(key, source, compiler, target);
  // The bytes in memory are used from here on: a network disk may not show the new file yet.
  if (entry.ok()) store_.put(*entry).IgnoreError();
  return entry;
}

absl::StatusOr<KernelCache::Pinned> KernelCache::pin(const ModuleSource& source,
                                                     const Compiler& compiler,
                                                     const Target& target) {
  const cache::Key key = key_of(source, compiler, target);
  const auto usable = [&](const cache::Entry& entry) {
    return compiler.is_loadable(entry.payload) && is_current(entry, compiler);
  };
  std::optional<cache::Entry> entry = store_.find_in_writable(key, usable);
  if (entry && entry->pinned) return Pinned{key, encode_entry(*entry).size(), false};
  if (!entry) entry = store_.find(key, usable);
  if (const cache::Entry* in_memory = binaries_.find(key); !entry && in_memory != nullptr)
    entry = *in_memory;
  const bool compiles = !entry;
  if (compiles) {
    GRPOJIT_ASSIGN_OR_RETURN(entry, compile(key, source, compiler, target));
  }
  entry->pinned = true;
  binaries_.get(key, [&] { return *entry; }).IgnoreError();
  GRPOJIT_RETURN_IF_ERROR(store_.put(*entry));
  return Pinned{key, encode_entry(*entry).size(), compiles};
}

absl::Status KernelCache::compile_ahead(const ModuleSource& source, const Compiler& compiler,
                                        const Target& target) {
  const cache::Key key = key_of(source, compiler, target);
  if (binaries_.find(key) != nullptr) return absl::OkStatus();
  GRPOJIT_ASSIGN_OR_RETURN(cache::Entry entry, find_or_compile(key, source, compiler, target));
  binaries_.offer(key, std::move(entry));
  return absl::OkStatus();
}

absl::StatusOr<const std::vector<KernelHandle>*> KernelCache::load(const ModuleSource& source,
                                                                   Device& device) {
  const Compiler& compiler = device.compiler();
  const Target& target = device.info().target;
  const cache::Key key = key_of(source, compiler, target);
  return modules_.get({key, &device}, [&]() -> absl::StatusOr<std::vector<KernelHandle>> {
    GRPOJIT_ASSIGN_OR_RETURN(const cache::Entry* entry, binaries_.get(key, [&] {
      return find_or_compile(key, source, compiler, target);
    }));
    auto kernels = device.load(entry->payload, source.kernels, source.shared_bytes);
    if (kernels.ok() || !may_compile_) return kernels;
    // An entry from a newer compiler may be too new for this driver.
    const absl::StatusOr<std::string> identity = compiler.identity();
    if (!identity.ok() || *identity == entry->producer) return kernels;
    GRPOJIT_ASSIGN_OR_RETURN(const cache::Entry fresh, compile(key, source, compiler, target));
    store_.put(fresh).IgnoreError();
    return device.load(fresh.payload, source.kernels, source.shared_bytes);
  });
}

}  // namespace grpojit::jit
