#include "tools/case/compare.h"

#include <absl/strings/str_format.h>

#include <cmath>
#include <limits>

#include "lib/base/errors.h"
#include "lib/op/tensor_checker.h"

namespace grpojit::tools {
namespace {

void compare_norms(const Array& got, const Array& want, DType model_dtype, Comparison& result) {
  double difference = 0;
  double norm = 0;
  for (int64_t i = 0; i < want.size(); ++i) {
    const double wanted = want.get(i);
    const double error = got.get(i) - wanted;
    difference += error * error;
    norm += wanted * wanted;
  }
  result.error = std::sqrt(norm == 0 ? difference : difference / norm);
  if (norm != 0) result.tolerance = model_dtype == DType::kFloat32 ? 1e-4 : 5e-3;
}

void compare_elements(const Array& got, const Array& want, double absolute, double relative,
                      Comparison& result) {
  result.tolerance = absolute;
  for (int64_t i = 0; i < want.size() && !std::isnan(result.error); ++i) {
    const double wanted = want.get(i);
    if (got.get(i) == wanted) continue;
    const double error = std::abs(got.get(i) - wanted);
    const double tolerance = absolute + (std::isfinite(wanted) ? relative * std::abs(wanted) : 0);
    if (error / tolerance <= result.error / result.tolerance) continue;
    result.error = error;
    result.tolerance = tolerance;
  }
}

}  // namespace

std::string Comparison::text() const {
  if (!mismatch.empty()) return absl::StrFormat("FAIL %-16s %s", name, mismatch);
  return absl::StrFormat("%-4s %-16s error %.2e, tolerance %.2e", passed() ? "ok" : "FAIL", name,
                         error, tolerance);
}

std::vector<Comparison> compare(const Arrays& results, const Arrays& expected, DType model_dtype) {
  std::vector<Comparison> comparisons;
  for (const auto& [name, want] : expected) {
    Comparison& result = comparisons.emplace_back(Comparison{name});
    const auto found = results.find(name);
    if (found == results.end()) {
      result.mismatch = "is expected, but this case does not produce it";
      continue;
    }
    const Array& got = found->second;
    if (got.shape != want.shape && (got.size() != 1 || want.size() != 1)) {
      result.mismatch = concat("has shape ", op::format_shape(got.shape), ", but ",
                               op::format_shape(want.shape), " is expected");
    } else if (name.starts_with("grad_") || name == "output") {
      compare_norms(got, want, model_dtype, result);
    } else if (name.ends_with("logprobs") || name == "entropy" || name == "log_sum_sq_probs" ||
               name == "mean_logits" || name == "log_sum_exp") {
      compare_elements(got, want, 2e-4, 1e-5, result);
    } else {
      compare_elements(got, want, 1e-5, 2e-4, result);
    }
  }
  return comparisons;
}

absl::Status check_close(const Arrays& results, const Arrays& expected, DType model_dtype) {
  for (const Comparison& comparison : compare(results, expected, model_dtype)) {
    if (!comparison.passed()) return absl::AbortedError(comparison.text());
  }
  return absl::OkStatus();
}

}  // namespace grpojit::tools
