// Reads and writes of single elements of any dtype, on the host.
#pragma once

#include <cstddef>
#include <cstdint>

#include "grpojit/tensor.h"
#include "templates/device/basics.h"

namespace grpojit {

inline abi::Element to_element(DType dtype) { return static_cast<abi::Element>(dtype); }
inline int64_t size_of(DType dtype) { return abi::element_bytes(to_element(dtype)); }

// Converts a run of fp32, bf16 or fp16 values. Narrowing rounds to nearest, ties to even.
void widen(const void* source, abi::Element element, size_t count, float* destination);
void narrow(const float* source, size_t count, abi::Element element, void* destination);

double read_element(const void* address, DType dtype);
void write_element(void* address, DType dtype, double value);

}  // namespace grpojit
