// The interface of libgrpojit_host.so, which holds Clang, ORC and the BLAS. They weigh 200 MB, so
// only a process that uses the CPU opens it. It is built with the library, and speaks its C++.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "lib/jit/templates.h"

namespace grpojit::host {

inline constexpr int kPluginVersion = 1;

template <typename T>
struct BlasProduct {
  bool transpose_a;
  bool transpose_b;
  int m;
  int n;
  int k;
  const T* a;
  int a_pitch;
  const T* b;
  int b_pitch;
  bool add;
  T* out;
  int out_pitch;
};

// A function that returns false has put the reason in `log`.
struct Plugin {
  int version;
  const char* identity;
  bool (*compile)(const std::string& source, std::span<const jit::TemplateFile> headers,
                  const std::vector<std::string>& flags, bool assembly, std::string& output,
                  std::string& log);
  bool (*load)(const std::string& object, std::span<const char* const> names,
               std::vector<void*>& functions, std::string& log);
  void (*multiply)(const BlasProduct<float>& product);
  void (*multiply_wide)(const BlasProduct<double>& product);
};

}  // namespace grpojit::host

extern "C" __attribute__((visibility("default"))) const grpojit::host::Plugin*
grpojit_host_plugin();
