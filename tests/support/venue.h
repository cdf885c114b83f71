// Runs each test of a suite on every device and route, and skips those that this machine lacks.
#pragma once

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include "lib/head/routes.h"
#include "tools/case/compare.h"
#include "tools/case/staged_case.h"
#include "tools/reference/random_case.h"
#include "tools/reference/reference.h"

#define ASSERT_OK(expression) ASSERT_EQ((expression), absl::OkStatus())
#define EXPECT_OK(expression) EXPECT_EQ((expression), absl::OkStatus())

namespace grpojit::test {

using reference::CaseShape;
using reference::random_case;
using ::testing::HasSubstr;
using tools::Array;
using tools::Arrays;
using tools::Case;
using tools::Stage;
using tools::StagedCase;

// A failure ends the test, by an exception that GoogleTest reports.
template <typename T>
T must(absl::StatusOr<T> result) {
  if (!result.ok()) throw std::runtime_error(result.status().ToString());
  return *std::move(result);
}

inline std::string message_of(const absl::Status& status) { return std::string(status.message()); }

// A new, empty directory that is removed with this.
class TemporaryDirectory {
 public:
  TemporaryDirectory();
  ~TemporaryDirectory();
  TemporaryDirectory(const TemporaryDirectory&) = delete;
  TemporaryDirectory& operator=(const TemporaryDirectory&) = delete;

  const std::string& path() const { return path_; }

 private:
  std::string path_;
};

// Shared by the tests of a process. It caches where $GRPOJIT_CACHE_DIR says, and otherwise nowhere.
RuntimeOptions runtime_options();
Engine& shared_engine();

// The folder tests/, which $GRPOJIT_TEST_DATA names.
std::string test_data(const std::string& relative);

void expect_close(const Arrays& results, const Arrays& expected, DType model_dtype);
void expect_same_bits(const Arrays& results, const Arrays& expected);

struct Venue {
  DeviceKind device;
  Route route;  // kDirect for the operations on logits.
};

std::ostream& operator<<(std::ostream& stream, const Venue& venue);
std::vector<Venue> all_venues();
std::vector<Venue> linear_venues();
std::vector<Venue> logits_venues();
std::vector<Venue> gpu_venues();

class VenueTest : public ::testing::TestWithParam<Venue> {
 protected:
  void SetUp() override;

  static bool is_linear() { return GetParam().route != Route::kDirect; }
  static bool is_wgmma() { return head::uses_wgmma(GetParam().route); }
  static bool is_lean() { return head::is_lean(GetParam().route); }
  static bool on_gpu() { return GetParam().device == DeviceKind::kCuda; }
  static jit::Device& device() { return *must(open_device({GetParam().device})); }
  static std::vector<DType> dtypes();

  // Makes a shape one that the venue takes.
  static CaseShape fitted(CaseShape shape);
  // Several tiles in each direction, none of them whole at the end.
  static CaseShape tiled();

  static PlanOptions options(std::optional<size_t> limit = {}) {
    return {{GetParam().device}, limit, GetParam().route};
  }
  // A limit that leaves this share of the way from the least that works to all that helps.
  static PlanOptions squeezed(ArgsRef args, double share);
  static PlanOptions squeezed(const Case& source, double share);

  static Arrays run_loss(const Case& source, const PlanOptions& plan = options(),
                         const tools::LayoutFor& layout = nullptr,
                         Engine& engine = shared_engine());
  // The forward, then the backward if the case has upstream gradients.
  static Arrays run_logprobs(const Case& source, const PlanOptions& plan = options(),
                             const tools::LayoutFor& layout = nullptr,
                             Engine& engine = shared_engine());
  static void check_loss(const Case& source, const PlanOptions& plan = options(),
                         const tools::LayoutFor& layout = nullptr);
  static void check_logprobs(const Case& source, const PlanOptions& plan = options(),
                             const tools::LayoutFor& layout = nullptr);
};

// The least limit that a refusal names.
size_t least_in(const absl::Status& refusal);
size_t least_limit(ArgsRef args, PlanOptions options, jit::Device& device);

}  // namespace grpojit::test

#define GRPOJIT_TEST_ON(suite, venues)                           \
  INSTANTIATE_TEST_SUITE_P(, suite, ::testing::ValuesIn(venues), \
                           ::testing::PrintToStringParamName())
