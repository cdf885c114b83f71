// Loads and stores of a few neighbouring elements of a row, as floats. `count` is how many elements
// the row has left; an aligned run that is whole takes one vector access.
#pragma once

#include "templates/device/portability.h"

namespace grpojit::kernel {

inline constexpr int kRun = 8;

template <typename T>
struct alignas(16) Run {
  T values[kRun];
};

GRPOJIT_INLINE bool is_whole_run(const void* address, int count) {
  return count >= kRun && reinterpret_cast<u64>(address) % 16 == 0;
}

template <typename T>
GRPOJIT_INLINE void load_whole_run(const T* address, float (&values)[kRun]) {
  const Run<T> run = *reinterpret_cast<const Run<T>*>(address);
#pragma unroll
  for (int i = 0; i < kRun; ++i) values[i] = to_float(run.values[i]);
}

template <typename T>
GRPOJIT_INLINE void load_run_as(const char* row, int column, int count, float (&values)[kRun]) {
  const T* address = reinterpret_cast<const T*>(row) + column;
  if (is_whole_run(address, count)) return load_whole_run(address, values);
#pragma unroll
  for (int i = 0; i < kRun; ++i) values[i] = i < count ? to_float(address[i]) : 0.0F;
}

// These two keep the elements' bits.
template <typename T>
GRPOJIT_INLINE Run<T> read_run(const T* address) {
  if (is_whole_run(address, kRun)) return *reinterpret_cast<const Run<T>*>(address);
  Run<T> run;
#pragma unroll
  for (int i = 0; i < kRun; ++i) run.values[i] = address[i];
  return run;
}

template <typename T>
GRPOJIT_INLINE void write_run(T* address, int count, const Run<T>& run) {
  if (is_whole_run(address, count)) {
    *reinterpret_cast<Run<T>*>(address) = run;
    return;
  }
#pragma unroll
  for (int i = 0; i < kRun; ++i) {
    if (i < count) address[i] = run.values[i];
  }
}

template <typename T>
GRPOJIT_INLINE void store_run_as(char* row, int column, int count, const float (&values)[kRun]) {
  Run<T> run;
#pragma unroll
  for (int i = 0; i < kRun; ++i) assign(run.values[i], values[i]);
  write_run(reinterpret_cast<T*>(row) + column, count, run);
}

GRPOJIT_INLINE void load_run(const char* row, Element element, int column, int count,
                             float (&values)[kRun]) {
  if (element == Element::kBF16) return load_run_as<BFloat16>(row, column, count, values);
  if (element == Element::kF16) return load_run_as<Float16>(row, column, count, values);
  load_run_as<float>(row, column, count, values);
}

GRPOJIT_INLINE void store_run(char* row, Element element, int column, int count,
                              const float (&values)[kRun]) {
  if (element == Element::kBF16) return store_run_as<BFloat16>(row, column, count, values);
  if (element == Element::kF16) return store_run_as<Float16>(row, column, count, values);
  store_run_as<float>(row, column, count, values);
}

}  // namespace grpojit::kernel
