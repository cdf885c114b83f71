// libFuzzer's entry. It is built once for each target.

#include <cstdint>

#include "tests/fuzz/targets.h"

// NOLINTNEXTLINE(readability-identifier-naming): libFuzzer's name.
extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  static const grpojit::test::FuzzTarget kTarget =
      grpojit::test::fuzz_targets().at(GRPOJIT_FUZZ_TARGET);
  kTarget({reinterpret_cast<const char*>(data), size});
  return 0;
}
