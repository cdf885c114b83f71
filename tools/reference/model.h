// The part of the reference that goes from the inputs to log-probs and entropy, and back.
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
  void add_gradients(const std::vector<double>& by_logprob, const std::vector<double>& by_entropy,
                     tools::Arrays& results) const;

 private:
  struct Row {
    std::vector<double> log_probabilities;
    std::vector<double> slopes;  // Of the transformed logits, by the raw ones.
  };

  Row row(int64_t token) const;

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
