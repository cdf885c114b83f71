// The fused route as Blackwell has it, and the gate before it, rehearsed on Hopper.

#include "cache/files.h"
#include "tests/support/venue.h"
#include "tools/selftest/rehearsal_device.h"

namespace grpojit::test {
namespace {

TEST(GateRecord, VersionOneStaysReadable) {
  const cache::Entry entry =
      must(cache::decode_entry(must(cache::read_file(test_data("golden/gate-v1.grpojit"), 4096))));
  EXPECT_EQ(decode_gate_record(entry.payload), true);
  EXPECT_EQ(decode_gate_record(R"({"gate_version": 2, "fused": true})"), std::nullopt);
  EXPECT_EQ(decode_gate_record(entry.payload.substr(1)), std::nullopt);
}

// With no row count read back, as under a graph's capture.
class CapturingDevice final : public jit::ForwardingDevice {
 public:
  using ForwardingDevice::ForwardingDevice;
  bool is_capturing(jit::Stream /*stream*/) override { return true; }
};

// Its clock moves only with each GEMM of the matrix library, of which the portable route has one
// more. So the fused route is the faster, however busy the card is.
class SlowLibraryDevice final : public jit::ForwardingDevice {
 public:
  using ForwardingDevice::ForwardingDevice;

  absl::Status multiply(const jit::Product& product, jit::Stream stream) override {
    ++products_;
    return inner_.multiply(product, stream);
  }
  std::unique_ptr<jit::Stopwatch> stopwatch(jit::Stream /*stream*/) override {
    return std::make_unique<ProductCounter>(products_);
  }

 private:
  class ProductCounter final : public jit::Stopwatch {
   public:
    explicit ProductCounter(const int& products) : products_(products) {}

    absl::Status mark() override {
      marks_.push_back(products_);
      return absl::OkStatus();
    }
    bool finished() override { return true; }
    absl::StatusOr<std::vector<double>> laps() override {
      std::vector<double> seconds;
      for (size_t i = 1; i < marks_.size(); ++i)
        seconds.push_back(1e-6 + (marks_[i] - marks_[i - 1]));
      return seconds;
    }

   private:
    const int& products_;
    std::vector<int> marks_;
  };

  int products_ = 0;
};

class Gate : public VenueTest {
 protected:
  static tools::RehearsalDevice& rehearsed() {
    static auto* const kDevice = new tools::RehearsalDevice(device(), tools::Rehearsal::kRight);
    return *kDevice;
  }

  RuntimeOptions own_cache(Autotune autotune) const {
    return {.cache_dir = directory_.path(),
            .read_only_cache_dirs = std::vector{*runtime_options().cache_dir},
            .autotune = autotune};
  }

  // The route that a new runtime takes, or its refusal.
  std::string outcome(Route wanted, Autotune autotune) {
    const Tensor hidden(nullptr, DType::kBFloat16, {2, 1024, 128});
    const Tensor weight(nullptr, DType::kBFloat16, {100000, 128});
    const LinearGrpoLossArgs args{.head = {hidden, weight},
                                  .tokens = {Tensor(nullptr, DType::kInt32, {2, 1024})},
                                  .rollout = {Tensor(nullptr, DType::kFloat32, {2})},
                                  .gradients = {hidden, weight}};
    static auto* const kDevice = new SlowLibraryDevice(rehearsed());
    const absl::StatusOr<Plan> plan =
        Engine(own_cache(autotune)).plan(args, {.route = wanted}, *kDevice);
    return plan.ok() ? std::string(name_of(plan->route())) : message_of(plan.status());
  }

  void record(bool passed) {
    ASSERT_OK(Engine(own_cache(Autotune::kOff)).fused_gate().record_self_test(rehearsed(), passed));
  }

  TemporaryDirectory directory_;
};

TEST_P(Gate, OpensOnlyAfterAPassAndThenTheTunerDecides) {
  EXPECT_EQ(outcome(Route::kAuto, Autotune::kCached), "portable");
  EXPECT_THAT(outcome(Route::kFused, Autotune::kOff), HasSubstr("selftest"));
  record(true);
  EXPECT_EQ(outcome(Route::kFused, Autotune::kOff), "fused");
  EXPECT_THAT(outcome(Route::kLean, Autotune::kOff), HasSubstr("cannot run"));
  EXPECT_EQ(outcome(Route::kAuto, Autotune::kCached), "portable");
  EXPECT_EQ(outcome(Route::kAuto, Autotune::kOn), "fused");
  EXPECT_EQ(outcome(Route::kAuto, Autotune::kCached), "fused");
  EXPECT_EQ(outcome(Route::kAuto, Autotune::kOff), "portable");
  record(false);
  EXPECT_EQ(outcome(Route::kAuto, Autotune::kOn), "portable");
}

TEST_P(Gate, TheRouteWithTheLibrarysGradientProductsIsRight) {
  static auto* const kCapturing = new CapturingDevice(rehearsed());
  Engine engine(runtime_options(), {.trust_fused = true});
  CaseShape shape = tiled();
  shape.bias = true;
  for (const double masked : {0.3, 1.0}) {
    shape.masked = masked;
    Case source = random_case(shape, 1);
    reference::add_per_token(source, "grad_logprobs", -1, 1, 1);
    for (jit::Device* on : std::initializer_list<jit::Device*>{&rehearsed(), kCapturing}) {
      for (const size_t limit : {size_t{5} << 20, size_t{1} << 30}) {
        Stage stage(*on);
        expect_close(must(run_case(engine, source, options(limit), stage)).results,
                     reference::loss(source), shape.dtype);
      }
      Stage stage(*on);
      expect_close(must(run_case_logprobs(engine, source, options(), stage)).results,
                   reference::logprobs(source), shape.dtype);
    }
  }
}

GRPOJIT_TEST_ON(Gate, (std::vector<Venue>{{DeviceKind::kCuda, Route::kFused}}));

}  // namespace
}  // namespace grpojit::test
