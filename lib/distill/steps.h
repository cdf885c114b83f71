// One run of a divergence's plan, and what each step launches.
#pragma once

#include "lib/distill/schedule.h"

namespace grpojit::distill {

struct Choices {
  Request request;
  Schedule schedule;
  bool allow_tf32 = false;
};

// Calls with one text can share a public plan.
std::string text_of(const Request& request);
op::Plan list_steps(const Choices& choices, const Target& target);

class Steps : public op::Queue {
 public:
  explicit Steps(const op::Run& run);

  const Call& call;
  const Choices& choices;
  const Schedule& schedule;

  void prepare();

  // The loops. Each runs at least once, since even no rows have a gradient to write.
  void for_each_slab();
  void for_each_chunk();
  void for_each_part();  // Of the chunk.

  void multiply_logits();
  // The step's `count` has its `abi::Sweeps`.
  void sweep_rows();
  void clear_shares();
  void share_sums();
  void share_kls();

  void apply_coefficients();
  void hidden_product();
  void sum_bias_gradient();
  // Of the first columns of the slab, as many as the step's `count`.
  void weight_product();
  void round_weight_sums();

  void finish_gradients();
  void publish();

 private:
  abi::DivergenceArgs row_args() const;
  abi::DivergenceTokenArgs token_args() const;
  abi::MatrixArgs matrix_args(const abi::Field& source, const abi::Field& destination,
                              int columns) const;
  abi::Gradients gradients() const;
  jit::Matrix weight_slab(tensor::Id weight, int hidden) const;
  int weight_columns() const { return std::min(step().count, columns_); }
  float* scales() const { return tables_.scales + rows_.skip; }

  // Without the shared memory that the family's row kernel may take.
  template <typename Args>
  void launch_uncached(const op::Kernel<Args>& kernel, int blocks, const Args& args);
  void launch_over_tokens(const op::Kernel<abi::DivergenceTokenArgs>& kernel);
  void multiply_weight_gradient(int first_id, int ids, const abi::Field& out, bool add);
  void multiply(jit::Product product);
  // An empty source stands for zeros.
  void convert(const abi::Field& source, const abi::Field& destination, int rows, int columns,
               bool add = false);
  void all_reduce(void* floats, size_t bytes);

  const head::Call& student_;
  const head::Problem& problem_;
  const Tables tables_;
  const abi::Field grad_input_;  // The caller's, or this rank's term of it.

  // What a step works on. A list's `limit` is the most rows that it can have, as far as the host
  // knows.
  abi::RowList live_;
  abi::RowList chunk_;
  abi::RowList rows_;  // The chunk, or a part of it.
  int first_column_ = 0;
  int columns_;
};

}  // namespace grpojit::distill
