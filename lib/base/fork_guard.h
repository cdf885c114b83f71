#pragma once

#include <atomic>

namespace grpojit {

// Held for each compile and CPU product, and while a static is made. A fork or an exit waits for
// its holders, since their locks would stay held in the child, and a compiler's statics or the
// BLAS's threads would be destroyed beneath them. A thread may hold several.
class ForkGuard {
 public:
  ForkGuard();
  ~ForkGuard();
  ForkGuard(const ForkGuard&) = delete;
  ForkGuard& operator=(const ForkGuard&) = delete;

  // False once the process is exiting.
  bool admitted() const { return admitted_; }

  // Call after loading a library that has fork handlers of its own: they run last to first, and the
  // wait must come before the library's.
  static void wait_at_fork();

  // Call after a compiler's first compile: exit handlers run last to first, and this one must run
  // before those that the compiler registered.
  static void wait_at_exit();

 private:
  bool admitted_ = false;
};

// What this lambda makes on first need. It is never destroyed. Unlike a plain static, it cannot be
// left half made in the child of a fork.
template <typename Make>
auto& made_once(Make make) {
  using Value = decltype(make());
  static std::atomic<Value*> ready = nullptr;
  if (Value* value = ready.load(std::memory_order_acquire)) return *value;
  const ForkGuard guard;
  static auto* const kMade = new Value(make());
  ready.store(kMade, std::memory_order_release);
  return *kMade;
}

// Differs in each child of a fork.
int fork_generation();

}  // namespace grpojit
