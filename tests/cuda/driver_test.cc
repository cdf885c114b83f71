// What the library asks of the driver, seen from a fake one.

#include <sys/wait.h>
#include <unistd.h>

#include <future>
#include <thread>

#include "lib/cuda/driver.h"
#include "tests/cuda/fake_driver.h"
#include "tests/support/venue.h"

namespace grpojit::test {
namespace {

using ::testing::Contains;
using ::testing::IsEmpty;

constexpr int kVocab = 4096;

// Kernels never run here, so no pointer is followed.
Tensor somewhere(int place, DType dtype, std::initializer_list<int64_t> shape) {
  // NOLINTNEXTLINE(performance-no-int-to-ptr)
  return {reinterpret_cast<void*>(uintptr_t{1} << 40 | uintptr_t{1} << 32 << place), dtype, shape};
}

LogprobsArgs logprobs_of(int64_t tokens) {
  return {.logits = somewhere(0, DType::kBFloat16, {tokens, kVocab}),
          .tokens = {somewhere(1, DType::kInt32, {tokens})},
          .logprobs = somewhere(2, DType::kFloat32, {tokens})};
}

class Driver : public ::testing::Test {
 protected:
  void SetUp() override {
    fake() = {};
    fake().on_launch = [this](const std::string& kernel, const CUlaunchConfig& config) {
      if (kernel != "row_statistics") return 1e-3;
      last_threads_ = static_cast<int>(config.blockDimX);
      return seconds_.at(last_threads_);
    };
    options_ = {.cache_dir = directory_.path(),
                .log =
                    [this](LogLevel level, std::string_view message) {
                      (level == LogLevel::kWarning ? warnings_ : notes_).emplace_back(message);
                    },
                .autotune = Autotune::kOn};
  }

  void TearDown() override {
    EXPECT_THAT(fake().violations, IsEmpty());
    for (CUstream stream : streams_) cu().cuStreamDestroy(stream);
  }

  static FakeDriver& fake() { return *fake_driver(); }
  static const cuda::Driver& cu() { return *must(cuda::driver()); }

  CUstream new_stream(int ordinal = 0) {
    EXPECT_OK(must(open_device(Device::cuda(ordinal)))->enter(nullptr, [&] {
      cu().cuStreamCreate(&streams_.emplace_back(), 0);
      return absl::OkStatus();
    }));
    return streams_.back();
  }

  // Which config a call takes, by its threads.
  int threads_of(Runtime& runtime, int64_t tokens = 10, CUstream stream = nullptr,
                 int ordinal = 0) {
    const Status status = runtime.logprobs(logprobs_of(tokens), {Device::cuda(ordinal)}, {stream});
    EXPECT_EQ(status.message(), "");
    return last_threads_;
  }

  int threads_of_a_new_runtime(Autotune autotune) {
    options_.autotune = autotune;
    Runtime runtime(options_);
    const int threads = threads_of(runtime);
    counters_ = runtime.counters();
    return threads;
  }

  // Calls until `reached` holds, for at most three minutes.
  static void call_until(const std::function<void()>& call, const std::function<bool()>& reached) {
    for (int i = 0; i < 18000 && !reached(); ++i) {
      call();
      std::this_thread::sleep_for(std::chrono::milliseconds(10));
    }
    EXPECT_TRUE(reached());
  }
  void call_until(Runtime& runtime, const std::function<bool()>& reached) {
    call_until([&] { threads_of(runtime); }, reached);
  }

  // The default is 128.
  std::map<int, double> seconds_{{128, 0.010}, {160, 0.012}, {256, 0.008}};
  int last_threads_ = 0;
  TemporaryDirectory directory_;
  RuntimeOptions options_;
  Counters counters_;
  std::vector<std::string> warnings_;
  std::vector<std::string> notes_;
  std::vector<CUstream> streams_;
};

TEST_F(Driver, TheWinnerIsRecordedAndEachModeTreatsTheRecordAsItShould) {
  EXPECT_EQ(threads_of_a_new_runtime(Autotune::kCached), 128);
  EXPECT_EQ(fake().calls["cuEventRecord"], 0);
  EXPECT_EQ(threads_of_a_new_runtime(Autotune::kOn), 256);
  EXPECT_EQ(counters_.tunings, 1);
  EXPECT_THAT(notes_, Contains(HasSubstr("threads=256,blocks=4 wins")));
  for (const Autotune autotune : {Autotune::kOn, Autotune::kCached}) {
    EXPECT_EQ(threads_of_a_new_runtime(autotune), 256);
    EXPECT_EQ(std::tuple(counters_.tunings, counters_.tuning_hits, counters_.compiles),
              std::tuple(0, 1, 0));
  }
  EXPECT_EQ(threads_of_a_new_runtime(Autotune::kOff), 128);
  EXPECT_THAT(warnings_, IsEmpty());
}

TEST_F(Driver, EachBucketAndDeviceModelIsTunedOnceAndCompilesNothingNew) {
  Runtime runtime(options_);
  threads_of(runtime, 1);
  const int64_t compiles = runtime.counters().compiles;
  for (int64_t tokens = 2; tokens <= 64; ++tokens) threads_of(runtime, tokens);
  EXPECT_EQ(runtime.counters().tunings, 1);
  seconds_[160] = 0.001;
  EXPECT_EQ(threads_of(runtime, 65), 160);
  EXPECT_EQ(threads_of(runtime, 64), 256);
  EXPECT_EQ(threads_of(runtime, 64, nullptr, 1), 160);
  const Counters counters = runtime.counters();
  EXPECT_EQ(std::tuple(counters.tunings, counters.compiles, counters.memory_hits),
            std::tuple(3, compiles, 64));
  EXPECT_EQ(counters.calls_by_route[static_cast<size_t>(Route::kDirect)], 67);
}

TEST_F(Driver, TheDefaultStaysInANearTie) {
  seconds_[256] = seconds_[128] * 0.988;
  EXPECT_EQ(threads_of_a_new_runtime(Autotune::kOn), 128);
  EXPECT_EQ(counters_.tunings, 1);
}

TEST_F(Driver, TuningGivesItsScratchBack) {
  Runtime runtime(options_);
  ASSERT_TRUE(runtime.plan(logprobs_of(10), {Device::cuda()}).ok());
  EXPECT_EQ(fake().calls["cuMemFreeAsync"], 1);
  EXPECT_EQ(fake().pooled_bytes, 0);
}

TEST_F(Driver, WithNoScratchOrNoTimeTheBestGuessRunsAndNothingIsRecorded) {
  fake().free_bytes = 10 * kVocab;
  EXPECT_EQ(threads_of_a_new_runtime(Autotune::kOn), 128);
  EXPECT_THAT(warnings_, ::testing::ElementsAre(HasSubstr("out of memory")));
  fake().free_bytes = SIZE_MAX;
  options_.autotune_seconds = 0;
  EXPECT_EQ(threads_of_a_new_runtime(Autotune::kOn), 128);
  options_.autotune_seconds.reset();
  EXPECT_EQ(threads_of_a_new_runtime(Autotune::kOn), 256);
}

TEST_F(Driver, ACaptureRunsTheBestGuessAndALaterCallTunes) {
  Runtime runtime(options_);
  CUstream stream = fake().capturing = new_stream();
  EXPECT_EQ(threads_of(runtime, 10, stream), 128);
  EXPECT_TRUE(runtime.plan(logprobs_of(100), {.device = Device::cuda(), .stream = stream}).ok());
  EXPECT_EQ(fake().calls["cuStreamSynchronize"] + fake().calls["cuEventRecord"], 0);
  // Nor does a tuning for another stream break the capture.
  EXPECT_EQ(threads_of(runtime, 10, new_stream()), 256);
  EXPECT_EQ(threads_of(runtime, 10, stream), 256);
}

TEST_F(Driver, WithCompilingForbiddenOnlyCachedConfigsAreTried) {
  threads_of_a_new_runtime(Autotune::kOn);
  const cache::Directory directory(directory_.path());
  const auto remove_labelled = [&](const char* part) {
    for (const cache::StoredFile& file : must(directory.files())) {
      if (must(directory.read(file.key)).label.find(part) != std::string::npos)
        std::remove(file.path.c_str());
    }
  };
  options_.no_compile = true;
  remove_labelled("row_statistics Threads=256");
  EXPECT_EQ(threads_of_a_new_runtime(Autotune::kCached), 128);
  remove_labelled("tuning");
  seconds_[160] = 0.009;
  EXPECT_EQ(threads_of_a_new_runtime(Autotune::kOn), 160);
  EXPECT_EQ(counters_.compiles, 0);
}

TEST_F(Driver, ARecordOfOtherKernelsIsUsedUntilItIsReplaced) {
  threads_of_a_new_runtime(Autotune::kOn);
  const cache::Directory directory(directory_.path());
  for (const cache::StoredFile& file : must(directory.files())) {
    cache::Entry entry = must(directory.read(file.key));
    if (entry.label.starts_with("tuning")) entry.producer = "an earlier release";
    ASSERT_OK(directory.write(entry));
  }
  seconds_[160] = 0.001;
  EXPECT_EQ(threads_of_a_new_runtime(Autotune::kCached), 256);
  EXPECT_EQ(threads_of_a_new_runtime(Autotune::kOn), 160);
}

TEST_F(Driver, ManyThreadsAskingForOneColdPlanTuneItOnce) {
  Runtime runtime(options_);
  std::vector<std::future<bool>> results(32);
  for (auto& result : results)
    result = std::async(std::launch::async,
                        [&] { return runtime.plan(logprobs_of(10), {Device::cuda()}).ok(); });
  for (auto& result : results) EXPECT_TRUE(result.get());
  // The batch kernels, three configs, and the tuner's own.
  EXPECT_EQ(std::tuple(runtime.counters().tunings, runtime.counters().compiles), std::tuple(1, 5));
}

TEST_F(Driver, InTheBackgroundTheBestGuessRunsAtOnceAndTheWinnerLater) {
  options_.autotune = Autotune::kBackground;
  // Too little for a tuning on scratch memory, which needs twice the size of L2.
  fake().free_bytes = size_t{16} << 20;
  Runtime runtime(options_);
  EXPECT_EQ(threads_of(runtime), 128);
  EXPECT_EQ(fake().calls["cuLibraryLoadData"], 2);

  // No call waits for a timing, and none is taken from or during a capture.
  fake().busy = true;
  call_until(runtime, [] { return fake().calls["cuEventQuery"] > 3; });
  EXPECT_EQ(fake().calls["cuEventSynchronize"], 0);
  EXPECT_EQ(fake().calls["cuMemAllocFromPoolAsync"], fake().calls["cuMemFreeAsync"]);
  fake().busy = false;
  const int waits = fake().calls["cuStreamSynchronize"];
  const int marks = fake().calls["cuEventRecord"];
  CUstream captured = fake().capturing = new_stream();
  EXPECT_EQ(threads_of(runtime, 10, captured), 128);
  EXPECT_EQ(fake().calls["cuEventRecord"], marks);

  call_until(runtime, [&] { return runtime.counters().tunings == 1; });
  EXPECT_EQ(fake().calls["cuStreamSynchronize"], waits);
  fake().calls.clear();
  EXPECT_EQ(threads_of(runtime, 10, captured), 256);
  EXPECT_EQ(threads_of(runtime, 11), 256);
  fake().capturing = nullptr;
  EXPECT_EQ(threads_of_a_new_runtime(Autotune::kBackground), 256);
  EXPECT_EQ(threads_of_a_new_runtime(Autotune::kOn), 256);
  EXPECT_EQ(fake().calls["cuEventRecord"], 0);
  EXPECT_EQ(threads_of(runtime, 65), 128);
  EXPECT_THAT(warnings_, IsEmpty());
}

// The weight alone takes twice the limit, so no stand-in of the call's own size fits.
TEST_F(Driver, TuningKeepsToTheWorkspaceLimitAndStillEnds) {
  constexpr size_t kLimit = size_t{32} << 20;
  const Tensor hidden = somewhere(0, DType::kBFloat16, {8, 1024, 1024});
  const LinearLogprobsArgs args{.head = {hidden, somewhere(1, DType::kBFloat16, {32768, 1024})},
                                .tokens = {somewhere(2, DType::kInt32, {8, 1024})},
                                .logprobs = somewhere(3, DType::kFloat32, {8, 1024})};
  const PlanOptions limited{.device = Device::cuda(), .workspace_limit = kLimit};
  const jit::Memory whole_limit =
      must(jit::Memory::allocate(*must(open_device(Device::cuda())), kLimit));
  for (const Autotune autotune : {Autotune::kOn, Autotune::kBackground}) {
    // The caller's workspace leaves nothing of the limit, and the library's leaves some.
    for (const Buffer& workspace : {Buffer{whole_limit.data(), kLimit}, Buffer{}}) {
      options_.autotune = autotune;
      Engine engine(options_, {.ignore_stored_records = true});
      jit::Device& device = *must(open_device(Device::cuda()));
      fake().peak_bytes = kLimit;
      ASSERT_OK(engine.plan(args, limited, device).status());
      call_until([&] { EXPECT_OK(engine.run(args, limited, {nullptr, workspace}, device)); },
                 [&] { return engine.counters().tunings == 1 || !warnings_.empty(); });
      EXPECT_LE(fake().peak_bytes - kLimit, workspace.data != nullptr ? 0 : kLimit);
      EXPECT_THAT(warnings_, IsEmpty());
    }
  }
}

TEST_F(Driver, ALimitWithNoRoomForAnyTrialLeavesTheBestGuess) {
  Runtime runtime(options_);
  const PlanOptions limited{.device = Device::cuda(), .workspace_limit = 1 << 16};
  call_until([&] { EXPECT_EQ(runtime.logprobs(logprobs_of(10), limited).message(), ""); },
             [&] { return !warnings_.empty(); });
  EXPECT_THAT(warnings_, ::testing::ElementsAre(HasSubstr("workspace_limit has no room")));
  EXPECT_LE(fake().peak_bytes, 1 << 16);
  EXPECT_EQ(last_threads_, 128);
}

TEST_F(Driver, ABackgroundTuningWithNoMemoryGivesUpAndFailsNoCall) {
  options_.autotune = Autotune::kBackground;
  options_.log = nullptr;
  fake().free_bytes = 10 * kVocab;
  Runtime runtime(options_);
  call_until(runtime, [] { return fake().calls["cuStreamCreate"] > 0; });
  for (int i = 0; i < 50; ++i) EXPECT_EQ(threads_of(runtime), 128);
  EXPECT_EQ(std::tuple(fake().calls["cuStreamCreate"], fake().calls["cuEventRecord"]),
            std::tuple(1, 0));
}

TEST_F(Driver, ARuntimeMayBeForkedDestroyedOrLeftDuringABackgroundCompile) {
  options_.autotune = Autotune::kBackground;
  options_.log = nullptr;
  std::optional<Runtime> runtime(options_);
  threads_of(*runtime);
  std::fflush(nullptr);
  const pid_t child = fork();
  if (child == 0) {
    alarm(180);
    runtime.reset();
    threads_of(*new Runtime(options_));
    std::exit(HasFailure() ? 1 : 0);
  }
  runtime.reset();
  int status = -1;
  waitpid(child, &status, 0);
  EXPECT_EQ(status, 0);
}

TEST_F(Driver, ACallRunsInItsStreamsContextAndLeavesTheCallersAsItWas) {
  options_.autotune = Autotune::kOff;
  Runtime runtime(options_);
  const auto current = [] {
    CUcontext context = nullptr;
    cu().cuCtxGetCurrent(&context);
    return context;
  };
  CUstream stream = new_stream();
  threads_of(runtime);
  threads_of(runtime, 10, stream);
  EXPECT_EQ(current(), nullptr);
  ASSERT_OK(must(open_device(Device::cuda(1)))->enter(nullptr, [&] {
    CUcontext other = current();
    threads_of(runtime);
    threads_of(runtime, 10, stream);
    EXPECT_EQ(current(), other);
    return absl::OkStatus();
  }));
  EXPECT_THAT(runtime.logprobs(logprobs_of(1), {Device::cuda(1)}, {stream}).message(),
              HasSubstr("does not belong to cuda:1"));
}

TEST_F(Driver, TheFusedRouteAsksForItsSharedMemoryAndNeverWaits) {
  Runtime runtime(runtime_options());
  const LinearGrpoLossArgs args{
      .head = {somewhere(0, DType::kBFloat16, {2, 200, 64}),
               somewhere(1, DType::kBFloat16, {kVocab, 64})},
      .tokens = {somewhere(2, DType::kInt32, {2, 200}), somewhere(3, DType::kBool, {2, 200})},
      .rollout = {somewhere(4, DType::kFloat32, {2})},
      .gradients = {somewhere(5, DType::kBFloat16, {2, 200, 64}),
                    somewhere(6, DType::kBFloat16, {kVocab, 64})}};
  EXPECT_EQ(runtime.linear_grpo_loss(args, {Device::cuda()}).message(), "");
  EXPECT_EQ(runtime.counters().calls_by_route[static_cast<size_t>(Route::kFused)], 1);
  EXPECT_GT(fake().calls["cuTensorMapEncodeTiled"], 0);
  EXPECT_EQ(fake().calls["cuStreamSynchronize"], 0);
}

TEST_F(Driver, AGreenContextGetsClustersThatItCanRunAndIsNotTuned) {
  constexpr int kLongRow = 151936;
  const GrpoLossArgs args{.logits = somewhere(0, DType::kBFloat16, {2, 8, kLongRow}),
                          .tokens = {somewhere(1, DType::kInt32, {2, 8})},
                          .rollout = {somewhere(2, DType::kFloat32, {2})},
                          .grad_logits = somewhere(3, DType::kBFloat16, {2, 8, kLongRow})};
  unsigned blocks_a_row = 0;
  fake().on_launch = [&](const std::string& kernel, const CUlaunchConfig& config) {
    if (kernel == "row_one_pass") blocks_a_row = config.gridDimX / 16;
    return 1e-3;
  };
  Runtime runtime(options_);
  const PlanOptions untuned{.device = Device::cuda(), .autotune = Autotune::kOff};
  const Result<Plan> whole = runtime.plan(args, untuned);
  const Buffer workspace{somewhere(4, DType::kInt8, {1}).data, whole->workspace_bytes()};
  ASSERT_EQ(whole->run(args, {nullptr, workspace}).message(), "");
  EXPECT_GT(blocks_a_row, 3);

  for (const int largest : {3, 2}) {
    fake().green_cluster = largest;
    CUstream stream = new_stream();
    for (const PlanOptions& options : {untuned, PlanOptions{Device::cuda()}}) {
      EXPECT_EQ(runtime.grpo_loss(args, options, {stream}).message(), "");
      EXPECT_EQ(blocks_a_row, largest == 3 ? 3 : 1);
    }
    EXPECT_THAT(whole->run(args, {stream, workspace}).message(), HasSubstr("PlanOptions::stream"));
  }
  EXPECT_EQ(runtime.counters().tunings, 0);
}

TEST(DriverStart, SmallTensorMapsAreMendedOnBlackwellUpToCuda131) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  // One bit for a matrix just under 128 KiB, and one for a matrix of that size.
  const auto bit_85_of_both = [](const char* capability, const char* version) {
    setenv("FAKE_DRIVER_CAPABILITY", capability, 1);
    setenv("FAKE_DRIVER_VERSION", version, 1);
    int bits = 0;
    for (const int64_t columns : {1016, 1024}) {
      abi::TensorMap map{};
      const jit::Matrix matrix{nullptr, abi::Element::kBF16, 64, columns, 1024};
      EXPECT_OK(must(open_device(Device::cuda()))->encode_tensor_map(matrix, 64, map));
      bits = bits << 1 | static_cast<int>(map.opaque[1] >> 21 & 1);
    }
    return bits;
  };
  using ::testing::ExitedWithCode;
  EXPECT_EXIT(std::exit(bit_85_of_both("100", "13010")), ExitedWithCode(0b01), "");
  EXPECT_EXIT(std::exit(bit_85_of_both("100", "13020")), ExitedWithCode(0b11), "");
  EXPECT_EXIT(std::exit(bit_85_of_both("90", "13010")), ExitedWithCode(0b11), "");
}

TEST(DriverStart, APrewarmDoesNotStartCuda) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  const auto prewarm_and_count = [] {
    Runtime runtime({.cache_dir = ""});
    const Result<Prewarm> prewarm = runtime.prewarm({.archs = {"sm_90"}});
    return prewarm.ok() && prewarm->wait().ok() && prewarm->progress().compiled > 0
               ? fake_driver()->calls["cuInit"]
               : -1;
  };
  EXPECT_EXIT(std::exit(prewarm_and_count()), ::testing::ExitedWithCode(0), "");
}

TEST(DriverStart, AMissingFunctionIsNamed) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  const auto open_and_print = [] {
    setenv("FAKE_DRIVER_LACKS", "cuLaunchKernelEx", 1);
    std::cerr << open_device(Device::cuda()).status();
    return cuda_device_count();
  };
  EXPECT_EXIT(std::exit(open_and_print()), ::testing::ExitedWithCode(0), "lacks cuLaunchKernelEx");
}

}  // namespace
}  // namespace grpojit::test
