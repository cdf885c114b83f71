#pragma once

#include <atomic>

namespace grpojit {

// Held for each compile, and while a static is made. A fork or an exit waits for its holders, since
// their locks would stay held in the child, and a compiler's statics would be destroyed beneath it.
// A thread may hold several.
class ForkGuard {
 public:
  ForkGuard();
  ~ForkGuard();
  ForkGuard(const ForkGuard&) = delete;
  ForkGuard& operator=(const ForkGuard&) = delete;

  // False once the process is exiting.
  bool admitted() const { return admitted_; }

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
