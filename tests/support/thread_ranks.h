// A vocabulary split across ranks, each of which is a thread.
#pragma once

#include <barrier>

#include "tests/support/venue.h"

namespace grpojit::test {

class ThreadRanks {
 public:
  ThreadRanks(int ranks, jit::Device& device) : device_(device), terms_(ranks), barrier_(ranks) {}

  AllReduce all_reduce_of(int rank) {
    return [this, rank](float* data, size_t count, void* stream) {
      terms_[rank].resize(count);
      EXPECT_OK(device_.copy(terms_[rank].data(), data, count * sizeof(float), stream));
      EXPECT_OK(device_.synchronize(stream));
      barrier_.arrive_and_wait();
      std::vector<float> sum(count);
      for (const std::vector<float>& term : terms_)
        std::ranges::transform(sum, term, sum.begin(), std::plus());
      if (rank == 0) floats_ += count;
      barrier_.arrive_and_wait();
      EXPECT_OK(device_.copy(data, sum.data(), count * sizeof(float), stream));
      return to_public(device_.synchronize(stream));
    };
  }

  void leave() { barrier_.arrive_and_drop(); }
  size_t floats() const { return floats_; }

 private:
  jit::Device& device_;
  std::vector<std::vector<float>> terms_;
  std::barrier<> barrier_;
  size_t floats_ = 0;
};

// Columns [offset, offset + width) of the tensors that have a V axis, with `padding` past the end.
inline Arrays cut(Arrays arrays, int64_t offset, int64_t width, double padding) {
  for (auto& [name, array] : arrays) {
    if (name == "mean_logits") continue;
    if (!name.ends_with("logits") && !name.ends_with("weight") && !name.ends_with("bias")) continue;
    const Array whole = array;
    const int64_t inner = name.ends_with("weight") ? whole.shape[1] : 1;
    int64_t& size = name.ends_with("weight") ? array.shape.front() : array.shape.back();
    const int64_t vocab = std::exchange(size, width);
    array = Array(whole.dtype, array.shape);
    for (int64_t i = 0; i < array.size(); ++i) {
      const int64_t column = offset + i / inner % width;
      array.set(i, column < vocab
                       ? whole.get((i / inner / width * vocab + column) * inner + i % inner)
                       : padding);
    }
  }
  return arrays;
}

}  // namespace grpojit::test
