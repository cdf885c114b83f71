// The part of the reference that goes from the inputs to each token's statistics, and back.
#pragma once

#include <vector>

#include "tools/case/case_file.h"

namespace grpojit::reference {

class Model {
 public:
  explicit Model(const tools::Case& source);

  int64_t tokens() const { return tokens_; }
  bool live(int64_t token) const { return live_[token]; }
  const std::vector<double>& logprobs() const { return logprobs_; }
  const std::vector<double>& entropy() const { return entropy_; }

  tools::Arrays outputs() const;
  // It also takes the case's grad_score_logprobs.
  void add_gradients(const std::vector<double>& by_logprob, const std::vector<double>& by_entropy,
                     tools::Arrays& results) const;

 private:
  struct Row {
    std::vector<double> logits;  // After the transform.
    std::vector<double> slopes;  // Of those, by the raw ones.
    std::vector<double> log_vocabulary;
    // Under the call's normalisation. Outside a support these are no log-probs.
    std::vector<double> log_normalised;
    std::vector<bool> in_support;
  };

  Row row(int64_t token) const;
  int64_t target_of(int64_t token) const;
  double temperature_of(int64_t token) const;
  // The indices into `name`_ids of a token's list.
  std::vector<int64_t> list_of(const std::string& name, int64_t token) const;
  // The log-prob of a column in the distribution whose entropy is taken.
  double entropy_logprob(const Row& row, int64_t column) const;
  std::vector<double> logit_gradient(int64_t token, double by_logprob, double by_entropy) const;
  void add_extra_statistics(tools::Arrays& results) const;

  const tools::Case& case_;
  std::vector<double> rows_;
  std::vector<double> weight_;
  std::vector<double> bias_;
  int64_t width_;
  int64_t vocab_;
  int64_t tokens_;
  std::vector<bool> live_;
  std::vector<Row> softmaxes_;
  std::vector<double> logprobs_;
  std::vector<double> entropy_;
};

// Empty if there is no such input.
std::vector<double> values_of(const tools::Case& source, const std::string& name);
tools::Array to_array(const std::vector<double>& values, const std::vector<int64_t>& shape);

}  // namespace grpojit::reference
