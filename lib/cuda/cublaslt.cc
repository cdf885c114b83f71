#include "lib/cuda/cublaslt.h"

#include <cublasLt.h>

#include <algorithm>
#include <array>
#include <cstdint>
#include <span>

#include "lib/base/errors.h"
#include "lib/cuda/toolkit.h"

// The `Init` forms fill descriptors on the stack, so a product allocates nothing.
// clang-format off
#define GRPOJIT_CUBLASLT_FUNCTIONS(X) \
  X(cublasLtGetVersion) \
  X(cublasLtGetStatusName) \
  X(cublasLtCreate) \
  X(cublasLtMatmulDescInit_internal) \
  X(cublasLtMatmulDescSetAttribute) \
  X(cublasLtMatrixLayoutInit_internal) \
  X(cublasLtMatmulPreferenceInit_internal) \
  X(cublasLtMatmulPreferenceSetAttribute) \
  X(cublasLtMatmulAlgoGetHeuristic) \
  X(cublasLtMatmulAlgoConfigGetAttribute) \
  X(cublasLtMatmul)
// clang-format on

namespace grpojit::cuda {
namespace {

struct Api {
#define GRPOJIT_DECLARE(name) \
  decltype(::name)* name = nullptr;  // NOLINT(bugprone-macro-parentheses)
  GRPOJIT_CUBLASLT_FUNCTIONS(GRPOJIT_DECLARE)
#undef GRPOJIT_DECLARE
  std::string path;

  absl::Status check(cublasStatus_t status, const char* action) const {
    if (status == CUBLAS_STATUS_SUCCESS) return absl::OkStatus();
    return absl::InternalError(
        concat("cuBLASLt failed ", action, ": ", cublasLtGetStatusName(status)));
  }
};

absl::StatusOr<Api> open_api() {
  GRPOJIT_ASSIGN_OR_RETURN(SharedLibrary library, open_toolkit_library(kCublasLtPart));
  Api api;
#define GRPOJIT_BIND(name) library.bind(#name, api.name);
  GRPOJIT_CUBLASLT_FUNCTIONS(GRPOJIT_BIND)
#undef GRPOJIT_BIND
  GRPOJIT_RETURN_IF_ERROR(library.status());
  GRPOJIT_RETURN_IF_ERROR(
      check_driver_runs(kCublasLtPart, static_cast<int>(api.cublasLtGetVersion() / 10000)));
  api.path = library.path();
  return api;
}

const absl::StatusOr<Api>& loaded_api() {
  static const auto* const kApi = new absl::StatusOr<Api>(open_api());
  return *kApi;
}

cudaDataType data_type(abi::Element element) {
  switch (element) {
    case abi::Element::kBF16:
      return CUDA_R_16BF;
    case abi::Element::kF16:
      return CUDA_R_16F;
    case abi::Element::kF64:
      return CUDA_R_64F;
    default:
      return CUDA_R_32F;
  }
}

// cuBLASLt assumes 256 bytes unless it is told.
uint32_t alignment_of(const jit::Matrix& matrix) {
  const uint64_t bits = reinterpret_cast<uintptr_t>(matrix.data) |
                        matrix.pitch * abi::element_bytes(matrix.element) | 256;
  return bits & -bits;
}

// cuBLASLt is column-major, so it is given the transposed product: out^T = b^T a^T.
struct Descriptors {
  cublasLtMatmulDescOpaque_t operation{};
  cublasLtMatrixLayoutOpaque_t first{};
  cublasLtMatrixLayoutOpaque_t second{};
  cublasLtMatrixLayoutOpaque_t out{};
  cublasLtMatmulPreferenceOpaque_t preference{};
};

absl::Status describe(const Api& api, const jit::Product& product, Descriptors& described) {
  absl::Status status;
  const auto keep = [&](cublasStatus_t result) {
    status.Update(api.check(result, "to describe a product"));
  };
  const auto set = [&](cublasLtMatmulDescAttributes_t name, auto value) {
    keep(api.cublasLtMatmulDescSetAttribute(&described.operation, name,
                                            static_cast<const void*>(&value), sizeof(value)));
  };
  const auto prefer = [&](cublasLtMatmulPreferenceAttributes_t name, auto value) {
    keep(api.cublasLtMatmulPreferenceSetAttribute(&described.preference, name, &value,
                                                  sizeof(value)));
  };
  const auto lay_out = [&](cublasLtMatrixLayoutOpaque_t& layout, const jit::Matrix& matrix) {
    keep(api.cublasLtMatrixLayoutInit_internal(&layout, sizeof(layout), data_type(matrix.element),
                                               matrix.columns, matrix.rows, matrix.pitch));
  };

  const bool wide = product.a.element == abi::Element::kF64;
  cublasComputeType_t compute = wide ? CUBLAS_COMPUTE_64F : CUBLAS_COMPUTE_32F;
  if (product.allow_tf32 && product.a.element == abi::Element::kF32)
    compute = CUBLAS_COMPUTE_32F_FAST_TF32;
  keep(api.cublasLtMatmulDescInit_internal(&described.operation, sizeof(described.operation),
                                           compute, wide ? CUDA_R_64F : CUDA_R_32F));
  set(CUBLASLT_MATMUL_DESC_TRANSA, product.transpose_b ? CUBLAS_OP_T : CUBLAS_OP_N);
  set(CUBLASLT_MATMUL_DESC_TRANSB, product.transpose_a ? CUBLAS_OP_T : CUBLAS_OP_N);
  if (product.scalars != nullptr)
    set(CUBLASLT_MATMUL_DESC_POINTER_MODE, CUBLASLT_POINTER_MODE_DEVICE);
  if (product.bias != nullptr) {
    set(CUBLASLT_MATMUL_DESC_EPILOGUE, CUBLASLT_EPILOGUE_BIAS);
    set(CUBLASLT_MATMUL_DESC_BIAS_POINTER, product.bias);
  }
  lay_out(described.first, product.b);
  lay_out(described.second, product.a);
  lay_out(described.out, product.out);

  keep(api.cublasLtMatmulPreferenceInit_internal(&described.preference,
                                                 sizeof(described.preference)));
  prefer(CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, uint64_t{product.scratch_bytes});
  // Otherwise the parts of a split sum may be added in 16 bits.
  prefer(CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK,
         uint32_t{CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE});
  prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, alignment_of(product.b));
  prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, alignment_of(product.a));
  prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, alignment_of(product.out));
  prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, alignment_of(product.out));
  return status;
}

// A green context is made of pairs of multiprocessors, so every one has room for these.
bool has_small_clusters(const Api& api, const cublasLtMatmulAlgo_t& algorithm) {
  uint16_t shape = CUBLASLT_CLUSTER_SHAPE_AUTO;
  size_t written = 0;
  api.cublasLtMatmulAlgoConfigGetAttribute(&algorithm, CUBLASLT_ALGO_CONFIG_CLUSTER_SHAPE_ID,
                                           &shape, sizeof(shape), &written);
  return shape == CUBLASLT_CLUSTER_SHAPE_AUTO || shape == CUBLASLT_CLUSTER_SHAPE_1x1x1 ||
         shape == CUBLASLT_CLUSTER_SHAPE_2x1x1 || shape == CUBLASLT_CLUSTER_SHAPE_1x2x1;
}

}  // namespace

absl::StatusOr<std::string> describe_cublaslt() {
  if (!loaded_api().ok()) return loaded_api().status();
  return concat(loaded_api()->cublasLtGetVersion(), " at ", loaded_api()->path);
}

absl::StatusOr<Cublaslt> Cublaslt::create() {
  if (!loaded_api().ok()) return loaded_api().status();
  cublasLtHandle_t handle = nullptr;
  GRPOJIT_RETURN_IF_ERROR(loaded_api()->check(loaded_api()->cublasLtCreate(&handle), "to start"));
  return Cublaslt(handle);
}

absl::Status Cublaslt::multiply(const jit::Product& product, jit::Stream stream,
                                bool partitioned) const {
  const Api& api = *loaded_api();
  auto* handle = static_cast<cublasLtHandle_t>(handle_);
  Descriptors d;
  GRPOJIT_RETURN_IF_ERROR(describe(api, product, d));

  // cuBLASLt remembers its own answers, so asking again is cheap.
  std::array<cublasLtMatmulHeuristicResult_t, 17> ranked;
  const int wanted = partitioned ? static_cast<int>(ranked.size()) - 1 : 1;
  int found = 0;
  GRPOJIT_RETURN_IF_ERROR(api.check(
      api.cublasLtMatmulAlgoGetHeuristic(handle, &d.operation, &d.first, &d.second, &d.out, &d.out,
                                         &d.preference, wanted, ranked.data(), &found),
      "to choose a kernel"));
  if (found == 0) return api.check(CUBLAS_STATUS_NOT_SUPPORTED, "to choose a kernel");
  if (partitioned) {
    // All of those may need large clusters. A kernel for rows that TMA cannot read needs none.
    const uint32_t alignment = std::min(alignment_of(product.b), uint32_t{8});
    api.cublasLtMatmulPreferenceSetAttribute(
        &d.preference, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, &alignment, sizeof(alignment));
    int more = 0;
    api.cublasLtMatmulAlgoGetHeuristic(handle, &d.operation, &d.first, &d.second, &d.out, &d.out,
                                       &d.preference, 1, ranked.data() + found, &more);
    found += more;
  }
  // Its ranking ignores which thread block clusters a green context has room for.
  const std::span candidates(ranked.data(), found);
  if (partitioned) {
    std::ranges::stable_partition(
        candidates, [&](const auto& candidate) { return has_small_clusters(api, candidate.algo); });
  }

  static constexpr float kScalars[] = {1, 0, 1};
  static constexpr double kWideScalars[] = {1, 0, 1};
  const int beta = product.add ? 2 : 1;
  const auto scalar = [&](int index) -> const void* {
    if (product.a.element == abi::Element::kF64) return &kWideScalars[index];
    return (product.scalars != nullptr ? product.scalars : kScalars) + index;
  };
  // A kernel that leaves its cluster's shape open may still be refused at its launch.
  cublasStatus_t status = CUBLAS_STATUS_SUCCESS;
  for (const cublasLtMatmulHeuristicResult_t& candidate : candidates) {
    status = api.cublasLtMatmul(handle, &d.operation, scalar(0), product.b.data, &d.first,
                                product.a.data, &d.second, scalar(beta), product.out.data, &d.out,
                                product.out.data, &d.out, &candidate.algo, product.scratch,
                                product.scratch_bytes, static_cast<cudaStream_t>(stream));
    if (status != CUBLAS_STATUS_EXECUTION_FAILED) break;
  }
  return api.check(status, "to multiply");
}

}  // namespace grpojit::cuda
