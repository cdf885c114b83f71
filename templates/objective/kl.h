// Estimators of the KL divergence from the reference policy. Each takes e = ref - logprob.
#pragma once

#include "templates/objective/dual.h"

namespace grpojit::kernel {

struct NoKl {
  static Dual estimate(Dual /*e*/) { return 0; }
};

struct K1 {
  static Dual estimate(Dual e) { return -e; }
};

struct K2 {
  static Dual estimate(Dual e) { return e * e * 0.5F; }
};

struct K3 {
  static Dual estimate(Dual e) { return chain(e, expm1(e.value) - e.value, expm1(e.value)); }
};

struct K3Clamped {
  static Dual estimate(Dual e) { return clamp(K3::estimate(clamp(e, -20, 20)), -10, 10); }
};

struct Abs {
  static Dual estimate(Dual e) { return abs(e); }
};

// The value of one estimator with the gradient of k2, which is unbiased.
template <typename Estimator>
struct WithK2Gradient {
  static Dual estimate(Dual e) { return with_value(K2::estimate(e), Estimator::estimate(e).value); }
};

}  // namespace grpojit::kernel
