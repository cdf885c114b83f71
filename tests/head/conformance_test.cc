// The worked cases, whose answers come from TRL, verl and the definition.

#include <filesystem>

#include "tests/support/venue.h"

namespace grpojit::test {
namespace {

std::map<std::string, Case> worked_cases() {
  std::map<std::string, Case> cases;
  for (const auto& file : std::filesystem::directory_iterator(test_data("cases"))) {
    if (file.path().extension() == ".safetensors")
      cases[file.path().stem()] = must(tools::read_case(file.path()));
  }
  EXPECT_GE(cases.size(), 40);
  return cases;
}

TEST(Reference, AgreesWithTheWorkedCases) {
  for (const auto& [name, source] : worked_cases()) {
    SCOPED_TRACE(name);
    expect_close(reference::loss(source), source.expected, DType::kFloat32);
  }
}

using Conformance = VenueTest;

TEST_P(Conformance, WorkedCasesPass) {
  int taken = 0;
  for (const auto& [name, source] : worked_cases()) {
    if (source.is_linear() != is_linear() ||
        (is_wgmma() && source.rows().dtype != DType::kBFloat16))
      continue;
    SCOPED_TRACE(name);
    expect_close(run_loss(source), source.expected, source.rows().dtype);
    expect_close(run_loss(source, squeezed(source, 0)), source.expected, source.rows().dtype);
    ++taken;
  }
  EXPECT_GE(taken, 3);
}

GRPOJIT_TEST_ON(Conformance, all_venues());

}  // namespace
}  // namespace grpojit::test
