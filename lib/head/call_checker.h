// From an operation's arguments to its call, by the table of tensors.
#pragma once

#include "lib/head/call.h"
#include "lib/op/tensor_checker.h"

namespace grpojit::head {

// An operation's `check` calls the steps that it needs, in the order below. Each does nothing after
// an error.
class CallChecker : public op::TensorChecker {
 public:
  CallChecker(const op::Descriptor& operation, const Arguments& args, op::Purpose purpose,
              Call& call)
      : TensorChecker(args, purpose), call(call), required_(operation.required) {}

  Call& call;

  // The sizes, the dtype, the shard, the logit transform, and every tensor whose axes the table
  // gives. They also refuse a call that lacks a required tensor.
  void take_logits();
  void take_head();
  // Which gradients are wanted, and that they leave the inputs alone.
  void take_logit_gradient();
  void take_head_gradients();
  void take_saved_state();

  abi::Transform kernel_transform(const LogitTransform& transform) const;

  // Notes that some result depends on the entropy, which under a support may take dense work.
  void need_entropy(bool with_gradient);
  // Whether this tensor has one value for each sequence.
  bool is_per_sequence(tensor::Id id) const { return per_sequence_.contains(id); }

 private:
  int32_t take_rows(tensor::Id rows, const char* columns_name);
  void take_shard(int32_t width);
  void take_transform();
  void take_tensors();
  abi::IdLists take_id_lists(tensor::Id ids, tensor::Id offsets, int& total);
  void take_entries();
  void take_wanted_statistics();
  DTypes dtypes_of(const TensorInfo& info) const;
  abi::Field field_of(const TensorInfo& info);
  // The V of the caller's tensors.
  int32_t width() const { return call.shard.columns + call.shard.padding; }

  TensorSet required_;
  TensorSet per_sequence_;
};

}  // namespace grpojit::head
