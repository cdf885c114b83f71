#include "tests/support/venue.h"

#include <cstdlib>
#include <filesystem>

#include "lib/base/shared_library.h"

namespace grpojit::test {

TemporaryDirectory::TemporaryDirectory() : path_(::testing::TempDir() + "grpojit-XXXXXX") {
  if (mkdtemp(path_.data()) == nullptr) throw std::runtime_error("cannot make " + path_);
}

TemporaryDirectory::~TemporaryDirectory() {
  std::error_code ignored;
  std::filesystem::remove_all(path_, ignored);
}

RuntimeOptions runtime_options() {
  return {.cache_dir = environment_variable("GRPOJIT_CACHE_DIR"), .autotune = Autotune::kOff};
}

Engine& shared_engine() {
  static auto* const kEngine = new Engine(runtime_options());
  return *kEngine;
}

std::string test_data(const std::string& relative) {
  const std::string root = environment_variable("GRPOJIT_TEST_DATA");
  return (root.empty() ? "tests" : root) + "/" + relative;
}

void expect_close(const Arrays& results, const Arrays& expected, DType model_dtype) {
  EXPECT_FALSE(expected.empty());
  for (const tools::Comparison& comparison : tools::compare(results, expected, model_dtype)) {
    EXPECT_TRUE(comparison.passed()) << comparison.text();
  }
}

void expect_same_bits(const Arrays& results, const Arrays& expected) {
  EXPECT_FALSE(expected.empty());
  for (const auto& [name, array] : expected)
    EXPECT_TRUE(results.at(name).bytes == array.bytes) << name << " differs";
}

std::ostream& operator<<(std::ostream& stream, const Venue& venue) {
  return stream << (venue.device == DeviceKind::kCuda ? "gpu_" : "cpu_") << name_of(venue.route);
}

std::vector<Venue> all_venues() {
  std::vector<Venue> venues;
  for (const DeviceKind device : {DeviceKind::kCpu, DeviceKind::kCuda}) {
    for (const Route route :
         {Route::kDirect, Route::kPortable, Route::kPortableLean, Route::kFused, Route::kLean}) {
      if (device == DeviceKind::kCuda || !head::uses_wgmma(route))
        venues.push_back({device, route});
    }
  }
  return venues;
}

namespace {

std::vector<Venue> venues_where(bool (*keep)(const Venue&)) {
  std::vector<Venue> venues = all_venues();
  std::erase_if(venues, std::not_fn(keep));
  return venues;
}

}  // namespace

std::vector<Venue> linear_venues() {
  return venues_where([](const Venue& venue) { return venue.route != Route::kDirect; });
}
std::vector<Venue> logits_venues() {
  return venues_where([](const Venue& venue) { return venue.route == Route::kDirect; });
}
std::vector<Venue> gpu_venues() {
  return venues_where([](const Venue& venue) { return venue.device == DeviceKind::kCuda; });
}

size_t least_in(const absl::Status& refusal) {
  const std::string message = message_of(refusal);
  const std::string marker = "needs at least ";
  if (message.find(marker) == std::string::npos)
    throw std::runtime_error("not a refusal: " + message);
  return std::stoull(message.substr(message.find(marker) + marker.size()));
}

size_t least_limit(ArgsRef args, PlanOptions options, jit::Device& device) {
  options.workspace_limit = 0;
  return least_in(shared_engine().plan(args, options, device).status());
}

void VenueTest::SetUp() {
  if (on_gpu() && cuda_device_count() == 0) GTEST_SKIP() << "no GPU";
  if (is_wgmma() && !device().info().target.has_wgmma) GTEST_SKIP() << "not a Hopper GPU";
}

std::vector<DType> VenueTest::dtypes() {
  if (is_wgmma()) return {DType::kBFloat16};
  return {DType::kFloat32, DType::kBFloat16, DType::kFloat16};
}

CaseShape VenueTest::fitted(CaseShape shape) {
  if (!is_linear()) shape.hidden = 0;
  if (is_linear() && shape.hidden == 0) shape.hidden = 24;
  if (is_wgmma()) {
    shape.dtype = DType::kBFloat16;
    shape.hidden = abi::round_up<int64_t>(shape.hidden, 8);
  }
  return shape;
}

CaseShape VenueTest::tiled() {
  if (!is_linear())
    return {.sequences = 5, .positions = 9, .vocab = 5003, .dtype = DType::kBFloat16};
  // The CPU has no tiles but those that it converts, and the reference is slow.
  return {.sequences = 6,
          .positions = on_gpu() ? 131 : 23,
          .hidden = on_gpu() ? 264 : 40,
          .vocab = 811,
          .dtype = DType::kBFloat16};
}

PlanOptions VenueTest::squeezed(ArgsRef args, double share) {
  const Plan roomy = must(shared_engine().plan(args, options(), device()));
  const size_t least = least_limit(args, options(), device());
  const size_t most = std::max(roomy.workspace_bytes() + roomy.saved_bytes(), least);
  return options(least + static_cast<size_t>(share * static_cast<double>(most - least)));
}

PlanOptions VenueTest::squeezed(const Case& source, double share) {
  if (!is_linear()) return options();
  Stage stage(device());
  return squeezed(StagedCase(source, stage).linear_grpo_loss(), share);
}

Arrays VenueTest::run_loss(const Case& source, const PlanOptions& plan,
                           const tools::LayoutFor& layout, Engine& engine) {
  Stage stage(device(), layout);
  return must(run_case(engine, source, plan, stage)).results;
}

Arrays VenueTest::run_logprobs(const Case& source, const PlanOptions& plan,
                               const tools::LayoutFor& layout, Engine& engine) {
  Stage stage(device(), layout);
  return must(run_case_logprobs(engine, source, plan, stage)).results;
}

void VenueTest::check_loss(const Case& source, const PlanOptions& plan,
                           const tools::LayoutFor& layout) {
  expect_close(run_loss(source, plan, layout), reference::loss(source), source.rows().dtype);
}

void VenueTest::check_logprobs(const Case& source, const PlanOptions& plan,
                               const tools::LayoutFor& layout) {
  expect_close(run_logprobs(source, plan, layout), reference::logprobs(source),
               source.rows().dtype);
}

}  // namespace grpojit::test
