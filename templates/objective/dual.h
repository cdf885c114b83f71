// A number with its derivatives, so that no objective's gradient is written by hand.
#pragma once

#include "templates/device/portability.h"

namespace grpojit::kernel {

struct Dual {
  enum Variable {
    kLogprob,       // The token's.
    kEntropy,       // The token's.
    kMeanLogRatio,  // Its sequence's.
    kOwnMean,       // The sequence's mean of a term that the surrogate defines.
    kVariables,
  };

  float value = 0;
  float by[kVariables] = {};

  Dual() = default;
  Dual(double constant) : value(static_cast<float>(constant)) {}
};

inline bool is_nan(Dual x) { return x.value != x.value; }

inline Dual variable(float value, Dual::Variable which) {
  Dual x = value;
  x.by[which] = 1;
  return x;
}

// f(x), given its value and its slope there. What does not move x does not move f(x), even where
// the slope is infinite, as that of sqrt is at 0.
inline Dual chain(Dual x, float value, float slope) {
  Dual result = value;
#pragma unroll
  for (int i = 0; i < Dual::kVariables; ++i) result.by[i] = x.by[i] == 0 ? 0.0F : slope * x.by[i];
  return result;
}

inline Dual stop_gradient(Dual x) { return x.value; }
inline Dual with_value(Dual x, float value) { return chain(x, value, 1); }

inline Dual operator-(Dual x) { return chain(x, -x.value, -1); }
inline Dual operator+(Dual a, Dual b) {
  Dual sum = a.value + b.value;
#pragma unroll
  for (int i = 0; i < Dual::kVariables; ++i) sum.by[i] = a.by[i] + b.by[i];
  return sum;
}
inline Dual operator-(Dual a, Dual b) { return a + -b; }
inline Dual operator*(Dual a, Dual b) {
  return chain(a, a.value * b.value, b.value) + chain(b, 0, a.value);
}
inline Dual operator/(Dual a, Dual b) {
  const float quotient = a.value / b.value;
  return chain(a, quotient, 1 / b.value) + chain(b, 0, -quotient / b.value);
}
inline Dual& operator+=(Dual& a, Dual b) { return a = a + b; }
inline Dual& operator-=(Dual& a, Dual b) { return a = a - b; }
inline Dual& operator*=(Dual& a, Dual b) { return a = a * b; }
inline Dual& operator/=(Dual& a, Dual b) { return a = a / b; }

inline bool operator<(Dual a, Dual b) { return a.value < b.value; }
inline bool operator>(Dual a, Dual b) { return a.value > b.value; }
inline bool operator<=(Dual a, Dual b) { return a.value <= b.value; }
inline bool operator>=(Dual a, Dual b) { return a.value >= b.value; }
inline bool operator==(Dual a, Dual b) { return a.value == b.value; }

// A tie takes the first argument's gradient, so a clamp passes it at its bounds. A NaN in either
// argument is passed on.
inline Dual min(Dual a, Dual b) { return b < a || is_nan(b) ? b : a; }
inline Dual max(Dual a, Dual b) { return b > a || is_nan(b) ? b : a; }
inline Dual clamp(Dual x, Dual low, Dual high) { return min(max(x, low), high); }

inline Dual exp(Dual x) {
  const float value = exp(x.value);
  return chain(x, value, value);
}
inline Dual expm1(Dual x) { return chain(x, expm1(x.value), exp(x.value)); }
inline Dual log(Dual x) { return chain(x, log(x.value), 1 / x.value); }
inline Dual log1p(Dual x) { return chain(x, log1p(x.value), 1 / (1 + x.value)); }
inline Dual sqrt(Dual x) { return chain(x, sqrt(x.value), 0.5F / sqrt(x.value)); }
inline Dual pow(Dual x, float power) {
  return chain(x, pow(x.value, power), power == 0 ? 0.0F : power * pow(x.value, power - 1));
}
inline Dual tanh(Dual x) {
  const float value = tanh(x.value);
  return chain(x, value, 1 - value * value);
}
inline Dual sigmoid(Dual x) {
  const float small = exp(-abs(x.value));
  const float large = 1 / (1 + small);
  return chain(x, x.value < 0 ? small * large : large, small * large * large);
}
inline Dual abs(Dual x) {
  return chain(x, abs(x.value), (x.value > 0 ? 1.0F : 0.0F) - (x.value < 0 ? 1.0F : 0.0F));
}

}  // namespace grpojit::kernel
