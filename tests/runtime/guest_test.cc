// Compiling leaves the process as it was. Each test runs in a fresh one, since NVRTC's first
// compile is the one that meddles.

#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include <atomic>
#include <csignal>
#include <filesystem>
#include <fstream>
#include <latch>
#include <thread>

#include "lib/base/fork_guard.h"
#include "tests/support/venue.h"

namespace grpojit::test {
namespace {

bool compiles(const std::string& source = "#include \"templates/head/tokens.h\"") {
  const Target target = must(parse_target("sm_90"));
  return compiler_for(target).compile(source, target, /*listing=*/false).ok();
}

void expect_in_fresh_process(bool (*holds)()) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  EXPECT_EXIT(std::exit(holds() ? 0 : 1), ::testing::ExitedWithCode(0), "^$");
}

bool holds_in_child(bool (*holds)()) {
  const pid_t child = fork();
  if (child == 0) {
    alarm(60);
    _exit(holds() ? 0 : 1);
  }
  int status = 0;
  return waitpid(child, &status, 0) == child && status == 0;
}

void compile_for_ever_in_the_background() {
  std::thread([] {
    while (compiles()) continue;
  }).detach();
}

void ignore_signal(int /*number*/) {}

TEST(Guest, SignalHandlersAndTheStackLimitAreKept) {
  expect_in_fresh_process([] {
    for (const int number : {SIGINT, SIGTERM}) std::signal(number, ignore_signal);
    rlimit before{};
    rlimit after{};
    getrlimit(RLIMIT_STACK, &before);
    if (!compiles() || !compiles()) return false;
    getrlimit(RLIMIT_STACK, &after);
    return before.rlim_cur == after.rlim_cur && std::signal(SIGINT, SIG_DFL) == ignore_signal &&
           std::signal(SIGTERM, SIG_DFL) == ignore_signal;
  });
}

TEST(Guest, HeadersInTheCurrentDirectoryAreNotRead) {
  expect_in_fresh_process([] {
    const TemporaryDirectory directory;
    std::filesystem::current_path(directory.path());
    std::ofstream("planted.h") << "\n";
    return compiles() && !compiles("#include \"planted.h\"");
  });
}

TEST(Guest, AChildForkedDuringACompileCanCompile) {
  expect_in_fresh_process([] {
    compile_for_ever_in_the_background();
    for (int i = 0; i < 8; ++i) {
      std::this_thread::sleep_for(std::chrono::milliseconds(7 * i));
      if (!holds_in_child([] { return compiles(); })) return false;
    }
    return true;
  });
}

TEST(Guest, AForkDuringACpuProductHangsNeitherProcess) {
  expect_in_fresh_process([] {
    // The BLAS reads this as it loads, and only its own threads hang.
    setenv("OPENBLAS_NUM_THREADS", "2", 1);
    alarm(60);
    static constexpr auto kMultiplies = [] {
      constexpr int kSide = 256;
      std::vector<double> ones(size_t{kSide} * kSide, 1);
      std::vector<double> out(ones.size());
      const jit::Matrix in{ones.data(), abi::Element::kF64, kSide, kSide, kSide};
      jit::Product product{.a = in, .b = in, .out = in};
      product.out.data = out.data();
      return must(open_device(Device::cpu()))->multiply(product, nullptr).ok() &&
             out.back() == kSide;
    };
    if (!kMultiplies()) return false;
    std::atomic<bool> stop = false;
    std::thread worker([&] {
      while (!stop) kMultiplies();
    });
    bool held = true;
    for (int i = 0; i < 20; ++i) {
      std::this_thread::sleep_for(std::chrono::milliseconds(2));
      held = held && holds_in_child(kMultiplies);
    }
    stop = true;
    worker.join();
    return held;
  });
}

TEST(Guest, AForkWaitsForAStaticThatIsBeingMade) {
  expect_in_fresh_process([] {
    static std::latch started(1);
    static constexpr auto kSlowStatic = [] {
      return made_once([] {
        started.count_down();
        std::this_thread::sleep_for(std::chrono::milliseconds(50));
        // This one starts while the fork waits.
        return made_once([] { return true; });
      });
    };
    std::thread(kSlowStatic).detach();
    started.wait();
    return holds_in_child(kSlowStatic);
  });
}

TEST(Guest, AnExitDuringACompileIsClean) {
  expect_in_fresh_process([] {
    const bool first = compiles();
    compile_for_ever_in_the_background();
    std::this_thread::sleep_for(std::chrono::milliseconds(20));
    return first;
  });
}

}  // namespace
}  // namespace grpojit::test
