// Walks a plan, and queues the work of its steps on a stream.
#pragma once

#include "lib/op/arena.h"
#include "lib/op/kernel_set.h"

namespace grpojit::op {

class Call;

// One run of a plan.
struct Run {
  const Call& call;
  const Plan& plan;
  const KernelSet& kernels;
  jit::Device& device;
  jit::Stream stream;
  std::array<char*, kSpaces> memory;  // Where each space starts.
};

// It keeps the first error, and does nothing after it. An operation derives from it to carry state
// from step to step.
class Queue : public Run {
 public:
  explicit Queue(const Run& run) : Run(run) {}

  const absl::Status& status() const { return status_; }
  bool ok() const { return status_.ok(); }
  void keep(const absl::Status& result) { status_.Update(result); }

  void walk(std::span<const Step> steps) {
    for (size_t i = 0; i < steps.size() && ok(); i += 1 + steps[i].body) {
      enter(steps[i]);
      step_->action.run(*this);
    }
  }
  // For a loop's action: runs one round.
  void walk_body() {
    const Step* loop = step_;
    walk({loop + 1, static_cast<size_t>(loop->body)});
    enter(*loop);
  }

  const Step& step() const { return *step_; }
  // The step's value in this role. Both are empty if it lists none.
  const Region& region(uint8_t role) const {
    static constexpr Region kAbsent;
    return values_[role] == kNoValue ? kAbsent : plan.values[values_[role]].region;
  }
  abi::Field field(uint8_t role) const {
    const Region& own = region(role);
    if (own.pitch == 0) return {};
    return {.data = memory[own.space] + own.offset,
            .position_stride = own.pitch,
            .element = own.element};
  }
  template <typename T>
  T* array(uint8_t role) const {
    return reinterpret_cast<T*>(field(role).data);
  }

  const LoadedFamily& loaded(Family family) const { return kernels.at(family); }

  template <typename Args>
  void launch(const Kernel<Args>& kernel, int64_t blocks, const Args& args, int cluster = 1) {
    if (!ok() || blocks == 0) return;
    const LoadedFamily& family = loaded(kernel.family);
    keep(device.launch(family.kernels[kernel.index],
                       {blocks, family.threads, family.shared_bytes, cluster}, &args, stream));
  }

  // For a kernel in which one thread takes one item.
  template <typename Args>
  void launch_threads(const Kernel<Args>& kernel, int items, const Args& args) {
    launch(kernel, abi::ceil_div(items, std::max(loaded(kernel.family).threads, 1)), args);
  }

 private:
  void enter(const Step& step) {
    step_ = &step;
    values_.fill(kNoValue);
    for (const Use& use : step.uses) values_[use.role] = use.value;
  }

  const Step* step_ = nullptr;
  std::array<int, kMostRoles> values_{};  // The step's, by role.
  absl::Status status_;
};

}  // namespace grpojit::op
