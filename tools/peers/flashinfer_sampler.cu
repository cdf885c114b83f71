// FlashInfer's sampling kernels as C functions, for sampling.py. The arguments are the defaults of
// its Python package.
#include <flashinfer/sampling.cuh>

using namespace flashinfer::sampling;

extern "C" int softmax(float* logits, float* probs, int rows, int vocab, cudaStream_t stream) {
  return OnlineSoftmax<float>(logits, probs, rows, vocab, nullptr, 1.0F, nullptr, 0,
                              /*enable_pdl=*/true, stream);
}

extern "C" int from_logits(float* logits, int* ids, int rows, int vocab, int seed,
                           cudaStream_t stream) {
  return SamplingFromLogits<float, int>(logits, ids, nullptr, rows, vocab, /*deterministic=*/true,
                                        nullptr, seed, nullptr, 0, stream);
}

extern "C" int top_p_from_probs(float* probs, int* ids, bool* valid, int rows, int vocab,
                                float top_p, int seed, cudaStream_t stream) {
  return TopPSamplingFromProb<float, int>(probs, ids, valid, nullptr, nullptr, rows, top_p, vocab,
                                          /*deterministic=*/true, nullptr, seed, nullptr, 0,
                                          stream);
}
