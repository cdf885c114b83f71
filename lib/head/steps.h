// The launches that every route shares, over one call's buffers.
#pragma once

#include <algorithm>

#include "lib/head/buffers.h"
#include "lib/jit/device.h"
#include "lib/kernels/kernel_set.h"

namespace grpojit::head {

// Keeps the first error, and does nothing after it, so that a route reads as a list of steps.
class Steps {
 public:
  Steps(const Call& call, const Schedule& schedule, Buffers& buffers,
        const kernels::KernelSet& kernels, jit::Device& device, jit::Stream stream)
      : call(call),
        problem(call.problem),
        schedule(schedule),
        buffers(buffers),
        kernels(kernels),
        device(device),
        stream(stream),
        dense_route(kernels::dense_route(problem, device.info().target, schedule.route)),
        grad_input(call.grad_input()) {}

  const Call& call;
  const Problem& problem;
  const Schedule& schedule;
  Buffers& buffers;  // A lean route points some of them at memory that it borrows.
  const kernels::KernelSet& kernels;
  jit::Device& device;
  jit::Stream stream;
  Route dense_route;
  // Where the kernels write it: the caller's tensor, or a buffer that the ranks will sum.
  abi::Field grad_input;
  // The saved state has every rank's shares, so a rank that computes its scores again need not ask.
  bool has_shares = false;
  bool inactive_rows_are_clear = false;  // Of the hidden gradient.
  bool has_work_tally = false;  // Whether the summary counts the work that this call left out.

  const absl::Status& status() const { return status_; }
  bool ok() const { return status_.ok(); }
  void keep(const absl::Status& result) { status_.Update(result); }

  template <typename Args>
  void launch(const kernels::Kernel<Args>& kernel, int64_t blocks, const Args& args,
              int cluster = 1) {
    if (!ok() || blocks == 0) return;
    const kernels::LoadedFamily& family = kernels[kernel.family];
    keep(device.launch(family.kernels[kernel.index],
                       {.blocks = blocks,
                        .threads = family.threads,
                        .shared_bytes = family.shared_bytes,
                        .cluster = cluster},
                       &args, stream));
  }

  // For a kernel in which one thread takes one item.
  template <typename Args>
  void launch_threads(const kernels::Kernel<Args>& kernel, int items, const Args& args) {
    launch(kernel, abi::ceil_div(items, std::max(kernels[kernel.family].threads, 1)), args);
  }

  // Under a support, the dense kernels' log-probs and entropy are not the call's.
  abi::TokenOutputs dense_outputs() const {
    return problem.support ? abi::TokenOutputs{} : call.outputs();
  }

  // A list's `limit` is the most rows that it can have, as far as the host knows.
  abi::RowList live_rows() const;

  void prepare_batch();
  // Finds where each chunk starts, if chunks must hold whole sequences.
  void cut_chunks(const Schedule& chunks);
  // A log-prob with no upstream gradient takes `otherwise`.
  void load_upstream(float otherwise = 0);
  // Takes the statistics of `rows` to their coefficients. Those of a backward call are there. A
  // shard calls it once, for all rows.
  void apply_objective(const abi::RowList& rows);
  // The rows that have a gradient.
  abi::RowList select_active(const abi::RowList& rows);
  // The two in one launch, where `merges_chunk_objective`.
  abi::RowList apply_objective_and_select(const abi::RowList& rows);
  // Once the gradients are written, since bad data must spoil them too. So a backward calls it.
  void publish_loss();
  void publish_work();
  // Takes this rank's statistics in `batch` to the whole vocabulary's.
  void merge_shards(const abi::Batch& batch, const abi::TokenOutputs& outputs, bool scaled_anchors);
  void all_reduce(void* floats, size_t count);

  abi::RowArgs row_args(const abi::Field& logits, const abi::Field& gradient) const;
  void launch_rows(const kernels::Kernel<abi::RowArgs>& kernel, abi::RowArgs args, int rows);

  abi::MatrixArgs matrix_args(const abi::RowList& rows, const abi::Field& source,
                              const abi::Field& destination, int columns) const;
  // The rows' hidden states, into a matrix. `scaled` multiplies each by its row scale.
  void gather(const abi::RowList& rows, const abi::Field& destination, bool scaled);
  void gather_scaled(const abi::RowList& rows, const abi::Field& destination, const float* scales);
  // As `abi::MatrixArgs` has it.
  int pad_multiple() const;
  // An empty source stands for zeros.
  void convert(const abi::Field& source, const abi::Field& destination, int rows, int columns,
               bool add = false);

 private:
  abi::SelectArgs select_args(const abi::RowList& rows) const;
  abi::RowList active_rows(const abi::RowList& rows) const;

  absl::Status status_;
};

// Whether nothing else has to run between a chunk's objective and the selection of its rows.
bool merges_chunk_objective(const Problem& problem, Route route);

// At most `rows` rows of a list, from its `first`.
abi::RowList part_of(abi::RowList list, int first, int rows);

}  // namespace grpojit::head
