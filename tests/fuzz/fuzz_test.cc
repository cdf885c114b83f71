// Replays the fuzzers' seeds and findings, whole and with seeded damage.

#include <filesystem>
#include <random>

#include "cache/files.h"
#include "tests/fuzz/targets.h"
#include "tests/support/venue.h"

namespace grpojit::test {
namespace {

TEST(Fuzz, NoKeptInputCrashesItsTarget) {
  std::mt19937 random(1);
  for (const auto& [name, target] : fuzz_targets()) {
    int inputs = 0;
    for (const auto& file : std::filesystem::directory_iterator(test_data("fuzz/inputs/" + name))) {
      const std::string bytes = must(cache::read_file(file.path(), 1 << 20));
      EXPECT_NO_THROW(target(bytes)) << file.path();
      for (int i = 0; i < 200; ++i) {
        std::string damaged = bytes;
        damaged[random() % damaged.size()] = static_cast<char>(random());
        EXPECT_NO_THROW(target(damaged)) << file.path();
      }
      ++inputs;
    }
    EXPECT_GT(inputs, 0) << name;
  }
}

}  // namespace
}  // namespace grpojit::test
