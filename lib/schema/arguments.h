// The arguments of any operation in one flat form, which the C and C++ APIs both arrive at.
#pragma once

#include <array>
#include <concepts>
#include <memory>
#include <optional>
#include <type_traits>

#include "grpojit/operations.h"
#include "lib/schema/tensors.h"

namespace grpojit {

// A call has few of the many tensors, and clearing the rest would show in its time.
class GivenTensors {
 public:
  // NOLINTNEXTLINE(modernize-use-equals-default): that would clear them.
  GivenTensors() {}

  void set(tensor::Id id, const ConstTensor& given) {
    if (!given.present()) return;
    std::construct_at(&slots_[id].tensor, given);
    ids_.add(id);
  }
  const ConstTensor& operator[](tensor::Id id) const {
    return ids_.contains(id) ? slots_[id].tensor : kAbsent;
  }
  const TensorSet& ids() const { return ids_; }

 private:
  union Slot {
    Slot() {}  // NOLINT(modernize-use-equals-default)
    ConstTensor tensor;
  };

  static constexpr ConstTensor kAbsent{};

  TensorSet ids_;
  std::array<Slot, tensor::kCount> slots_;
};

// It points into what it was made from. A pointer is null if the operation has no such thing.
struct Arguments {
  Operation operation{};
  GivenTensors tensors;
  const LogitTransform* transform = nullptr;
  const Objective* objective = nullptr;
  const GroupAdvantagesArgs* advantages = nullptr;  // Only its settings are read.
  const Sampling* sampling = nullptr;               // Likewise.
  const Head* head = nullptr;                       // Likewise.
  const Attention* attention = nullptr;             // Likewise.
  const Distillation* distillation = nullptr;
  const VocabShard* shard = nullptr;
  SavedState* saved = nullptr;
  int64_t max_seqlen = 0;
  bool accumulate = false;
  bool frozen_head = false;

  const ConstTensor& operator[](tensor::Id id) const { return tensors[id]; }
  bool has(tensor::Id id) const { return tensors.ids().contains(id); }
};

// The members of the operations' structs that hold tensors of their own.
#define GRPOJIT_TENSOR_GROUPS(X) \
  X(attention)                   \
  X(head)                        \
  X(teacher)                     \
  X(tokens)                      \
  X(rollout) X(objective) X(upstream) X(outputs) X(gradients) X(scored) X(stats) X(sampling)

template <typename Field>
concept HoldsTensor = std::same_as<Field, Tensor> || std::same_as<Field, ConstTensor> ||
                      std::same_as<Field, Scalar> || std::same_as<Field, std::optional<Scalar>>;

// Calls `visit(id, field)` for each field of an operation's struct that the table names.
template <typename Struct, typename Visit>
void for_each_tensor(Struct& args, Visit visit) {
#define GRPOJIT_VISIT(id, name, ...)                                     \
  if constexpr (requires { requires HoldsTensor<decltype(args.name)>; }) \
    visit(tensor::id, args.name);
  GRPOJIT_EVERY_TENSOR(GRPOJIT_VISIT)
#undef GRPOJIT_VISIT
#define GRPOJIT_ENTER(group) \
  if constexpr (requires { args.group; }) for_each_tensor(args.group, visit);
  GRPOJIT_TENSOR_GROUPS(GRPOJIT_ENTER)
#undef GRPOJIT_ENTER
}

struct TensorUse {
  TensorSet all;
  TensorSet outputs;
};

// The tensors that `for_each_tensor` visits.
template <typename Struct>
constexpr TensorUse tensors_of(TensorUse use = {}) {
#define GRPOJIT_ADD(id, name, ...)                                                   \
  if constexpr (requires { requires HoldsTensor<decltype(Struct::name)>; }) {        \
    use.all.add(tensor::id);                                                         \
    if (std::is_same_v<decltype(Struct::name), Tensor>) use.outputs.add(tensor::id); \
  }
  GRPOJIT_EVERY_TENSOR(GRPOJIT_ADD)
#undef GRPOJIT_ADD
#define GRPOJIT_ENTER(group) \
  if constexpr (requires { &Struct::group; }) use = tensors_of<decltype(Struct::group)>(use);
  GRPOJIT_TENSOR_GROUPS(GRPOJIT_ENTER)
#undef GRPOJIT_ENTER
  return use;
}

// `source` is an `Args`.
template <typename Args>
void flatten(const void* source, Arguments& flat) {
  const Args& args = *static_cast<const Args*>(source);
  flat.operation = Args::kOperation;
  for_each_tensor(args, [&]<typename Field>(tensor::Id id, const Field& field) {
    if constexpr (std::is_same_v<Field, Scalar>) {
      flat.tensors.set(id, field.tensor);
    } else if constexpr (std::is_same_v<Field, std::optional<Scalar>>) {
      if (field) flat.tensors.set(id, field->tensor);
    } else {
      flat.tensors.set(id, field);
    }
  });
  if constexpr (requires { args.transform; }) flat.transform = &args.transform;
  if constexpr (requires { args.objective; }) flat.objective = &args.objective;
  if constexpr (std::is_same_v<Args, GroupAdvantagesArgs>) flat.advantages = &args;
  if constexpr (requires { args.sampling; }) flat.sampling = &args.sampling;
  if constexpr (requires { args.head; }) flat.head = &args.head;
  if constexpr (requires { args.attention; }) flat.attention = &args.attention;
  if constexpr (requires { args.distillation; }) flat.distillation = &args.distillation;
  if constexpr (requires { args.shard; }) flat.shard = &args.shard;
  if constexpr (requires { args.saved; }) flat.saved = args.saved;
  if constexpr (requires { args.tokens; }) flat.max_seqlen = args.tokens.max_seqlen;
  if constexpr (requires { args.head; }) flat.frozen_head = args.head.frozen;
  if constexpr (requires { args.gradients; }) flat.accumulate = args.gradients.accumulate;
}

}  // namespace grpojit
