#pragma once

namespace grpojit::jit {

// Held for each compile. A fork or an exit waits for the compiles under way, since a compiler's
// locks would stay held in the child, and its statics would be destroyed beneath it.
class CompileGuard {
 public:
  CompileGuard();
  ~CompileGuard();
  CompileGuard(const CompileGuard&) = delete;
  CompileGuard& operator=(const CompileGuard&) = delete;

  // False once the process is exiting.
  bool admitted() const { return admitted_; }

  // Call after a compiler's first compile: exit handlers run last to first, and this one must run
  // before those that the compiler registered.
  static void wait_at_exit();

 private:
  bool admitted_ = false;
};

// Differs in each child of a fork.
int fork_generation();

}  // namespace grpojit::jit
