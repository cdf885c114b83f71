// What the fuzzers feed. Each takes any bytes, and traps if a property of its format fails.
#pragma once

#include <map>
#include <string>
#include <string_view>

namespace grpojit::test {

using FuzzTarget = void (*)(std::string_view bytes);

const std::map<std::string, FuzzTarget>& fuzz_targets();

}  // namespace grpojit::test
