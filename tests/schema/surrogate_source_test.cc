// A surrogate past the limits is refused before a compiler sees it, and one at the limits compiles.

#include "lib/schema/surrogate_source.h"

#include <pthread.h>

#include "lib/head/kernels.h"
#include "tests/support/venue.h"

namespace grpojit::test {
namespace {

std::string repeated(std::string_view text, size_t times) {
  std::string result;
  for (size_t i = 0; i < times; ++i) result += text;
  return result;
}

std::string refusal_of_source(const std::string& source) {
  return message_of(check_surrogate_source(source).status());
}

TEST(SurrogateSource, EachLimitIsNamed) {
  EXPECT_THAT(refusal_of_source("return ratio" + repeated("+ratio", 2000) + ";"),
              HasSubstr("more than 2048 words and symbols"));
  EXPECT_THAT(refusal_of_source("return " + repeated("(", 65) + "ratio" + repeated(")", 65) + ";"),
              HasSubstr("nest more than 64 deep"));
  EXPECT_THAT(refusal_of_source("return ratio;" + repeated(" ", 65536)),
              HasSubstr("the limit is 65536"));
  EXPECT_THAT(refusal_of_source("# include \"other.h\"\nreturn ratio;"), HasSubstr("#include"));
  EXPECT_THAT(refusal_of_source("\xFF\xFEr"), HasSubstr("UTF-16"));
  EXPECT_THAT(refusal_of_source("// A comment.\rreturn ratio;"), HasSubstr("end in CR alone"));
}

TEST(SurrogateSource, DirectivesAreRefused) {
  for (const std::string line : {"#define A ratio", "/* */ # if 1", "%:define A ratio"})
    EXPECT_THAT(refusal_of_source(line + "\nreturn ratio;"), HasSubstr("directives are refused"));
}

TEST(SurrogateSource, AByteOrderMarkIsLeftOut) {
  EXPECT_EQ(must(check_surrogate_source("\xEF\xBB\xBFreturn 0; // \xCE\xB5")),
            "return 0; // \xCE\xB5");
}

TEST(SurrogateSource, CommentsAreNotCode) {
  EXPECT_EQ(
      refusal_of_source("// #include " + repeated("((a ", 3000) + "\n/* #include */ return 0;"),
      "");
  EXPECT_FALSE(mentions("ratio2 /* ratio */ // ratio", "ratio"));
  EXPECT_TRUE(mentions("/* a */ratio", "ratio"));
}

// Runs `work` as a thread of a pool might, with a stack of 1 MiB.
void on_a_small_stack(std::function<void()> work) {
  pthread_attr_t attributes;
  pthread_attr_init(&attributes);
  pthread_attr_setstacksize(&attributes, size_t{1} << 20);
  const auto run = [](void* function) -> void* {
    (*static_cast<std::function<void()>*>(function))();
    return nullptr;
  };
  pthread_t thread{};
  ASSERT_EQ(pthread_create(&thread, &attributes, run, &work), 0);
  pthread_join(thread, nullptr);
  pthread_attr_destroy(&attributes);
}

class DeepSurrogate : public ::testing::TestWithParam<std::string> {};

TEST_P(DeepSurrogate, CompilesAtTheLimitsAndEndlessRecursionIsAnError) {
  const Target target = must(parse_target(GetParam()));
  const auto compile = [&](const std::string& source) {
    const head::Problem problem{
        .vocab = 96, .objective = must(form_of({.surrogate = UserSurrogate{source}}, false))};
    const op::Family family = head::family::kObjective;
    const op::Specialisation built =
        specialise(family, problem, target, family->configs(problem, target).front());
    const TemporaryDirectory directory;
    Engine engine({.cache_dir = directory.path()});
    absl::Status status;
    on_a_small_stack([&] {
      status = engine.kernel_cache().pin(built.source, compiler_for(target), target).status();
    });
    return status;
  };
  EXPECT_OK(compile("return ratio" + repeated("+ratio", 1020) + ";"));
  EXPECT_OK(compile("return " + repeated("- ", 1900) + repeated("(", 64) + "advantage" +
                    repeated(")", 64) + ";"));
  EXPECT_THAT(message_of(compile("const auto f = [](auto self, auto x) -> Dual { return self(self, "
                                 "&x); };\nreturn f(f, 0);")),
              HasSubstr("the surrogate does not compile"));
}

INSTANTIATE_TEST_SUITE_P(, DeepSurrogate, ::testing::Values("host", "sm_90"),
                         [](const auto& info) { return info.param; });

}  // namespace
}  // namespace grpojit::test
