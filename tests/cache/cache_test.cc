// The entry format, and when the kernel cache compiles.

#include <filesystem>

#include "cache/bundle.h"
#include "cache/files.h"
#include "tests/support/venue.h"

namespace grpojit::test {
namespace {

cache::Entry golden_entry() {
  return {cache::make_key({"golden"}), "a label", "a producer", true, std::string("pay\0load", 8)};
}

TEST(Entry, VersionOneStaysReadableAndUnchanged) {
  const std::string bytes = must(cache::read_file(test_data("golden/entry-v1.grpojit"), 4096));
  EXPECT_TRUE(must(cache::decode_entry(bytes)) == golden_entry());
  EXPECT_EQ(encode_entry(golden_entry()), bytes);
}

TEST(Entry, AnyChangedOrMissingByteIsFound) {
  const std::string bytes = encode_entry(golden_entry());
  for (size_t i = 0; i < bytes.size(); ++i) {
    std::string flipped = bytes;
    flipped[i] ^= 0x10;
    EXPECT_FALSE(cache::decode_entry(flipped).ok()) << i;
    EXPECT_FALSE(cache::decode_entry(bytes.substr(0, i)).ok()) << i;
  }
  EXPECT_FALSE(cache::decode_entry(bytes + "x").ok());
}

std::vector<cache::Entry> golden_bundle() {
  return {golden_entry(), {cache::make_key({"second"}), "", "", false, "another payload"}};
}

TEST(Bundle, VersionOneStaysReadableAndUnchanged) {
  const std::string bytes =
      must(cache::read_file(test_data("golden/bundle-v1.grpojit-bundle"), 4096));
  EXPECT_TRUE(must(cache::decode_bundle(bytes)) == golden_bundle());
  EXPECT_EQ(must(cache::encode_bundle(golden_bundle())), bytes);
}

TEST(Bundle, AnyChangedOrMissingByteIsFound) {
  const std::string bytes = must(cache::encode_bundle(golden_bundle()));
  for (size_t i = 0; i < bytes.size(); ++i) {
    std::string flipped = bytes;
    flipped[i] ^= 0x10;
    EXPECT_FALSE(cache::decode_bundle(flipped).ok()) << i;
    EXPECT_FALSE(cache::decode_bundle(bytes.substr(0, i)).ok()) << i;
  }
}

TEST(Store, TheLeastRecentlyUsedEntriesGoOnceItIsFull) {
  const TemporaryDirectory directory;
  const auto entry = [](int i) {
    return cache::Entry{.key = cache::make_key({concat(i)}), .payload = std::string(1000, 'x')};
  };
  const auto any = [](const cache::Entry& /*entry*/) { return true; };
  const cache::Directory files(directory.path());
  for (int i = 0; i < 4; ++i) {
    ASSERT_OK(files.write(entry(i)));
    std::filesystem::last_write_time(
        files.path_of(entry(i).key),
        std::filesystem::file_time_type::clock::now() - std::chrono::hours(9 - i));
  }
  {
    cache::Store store({.directory = directory.path(), .size_limit = 3500});
    EXPECT_TRUE(store.find(entry(0).key, any));
    ASSERT_OK(store.put(entry(4)));
  }
  for (int i = 0; i < 5; ++i) EXPECT_EQ(files.read(entry(i).key).ok(), i != 1 && i != 2) << i;
}

TEST(Key, CoversTheSourceAndTheTarget) {
  const auto key = [](const char* text, const char* arch) {
    const Target target = must(parse_target(arch));
    return jit::key_of({.text = text}, compiler_for(target), target);
  };
  EXPECT_EQ(key("a", "sm_90"), key("a", "9.0"));
  EXPECT_NE(key("a", "sm_90"), key("b", "sm_90"));
  EXPECT_NE(key("a", "sm_90"), key("a", "sm_100"));
  EXPECT_NE(cache::make_key({"ab", "c"}), cache::make_key({"a", "bc"}));
}

class KernelCache : public ::testing::Test {
 protected:
  static absl::Status plan(Engine& engine) {
    const GroupAdvantagesArgs args{.rewards = Tensor(nullptr, DType::kFloat32, {4}),
                                   .group_size = 2,
                                   .advantages = Tensor(nullptr, DType::kFloat32, {4})};
    return engine.plan(args, {}, *must(open_device(Device::cpu()))).status();
  }

  int64_t compiles_of_a_new_engine() {
    Engine engine({.cache_dir = directory_.path()});
    EXPECT_OK(plan(engine));
    return engine.counters().compiles;
  }

  void edit_entry(const std::function<void(cache::Entry&)>& edit) {
    const std::string path = std::filesystem::directory_iterator(directory_.path())->path();
    cache::Entry entry =
        must(cache::decode_entry(must(cache::read_file(path, cache::kMaxEntryBytes))));
    edit(entry);
    ASSERT_OK(cache::Directory(directory_.path()).write(entry));
  }

  TemporaryDirectory directory_;
};

TEST_F(KernelCache, AnotherCompilersEntryIsCompiledAgainUnlessPinned) {
  EXPECT_EQ(compiles_of_a_new_engine(), 1);
  edit_entry([](cache::Entry& entry) { entry.producer = "another build"; });
  EXPECT_EQ(compiles_of_a_new_engine(), 1);
  edit_entry([](cache::Entry& entry) {
    entry.producer = "another build";
    entry.pinned = true;
  });
  EXPECT_EQ(compiles_of_a_new_engine(), 0);
}

TEST_F(KernelCache, ABinaryThatIsCutShortNeverReachesTheLoader) {
  EXPECT_EQ(compiles_of_a_new_engine(), 1);
  edit_entry([](cache::Entry& entry) { entry.payload.resize(entry.payload.size() - 100); });
  EXPECT_EQ(compiles_of_a_new_engine(), 1);
}

}  // namespace
}  // namespace grpojit::test
