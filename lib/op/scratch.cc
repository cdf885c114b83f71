#include "lib/op/scratch.h"

#include "lib/base/elements.h"
#include "templates/scratch/args.h"

namespace grpojit::op {
namespace {

constexpr size_t kGuardBytes = 4096;
constexpr uint8_t kNanByte = 0xff;

constexpr const char* kScratchKernels[] = {"fill_scratch", "hash_scratch"};
constexpr Kernel<abi::FillArgs> kFillScratch{kScratchFamily, 0};
constexpr Kernel<abi::HashArgs> kHashScratch{kScratchFamily, 1};

}  // namespace

constexpr FamilyInfo kScratchFamily{.name = "scratch",
                                    .kernels = kScratchKernels,
                                    .configs = one_config<256, 4>,
                                    .headers = {"scratch/scratch.h"}};

Scratch::Scratch(char* memory, LoadedFamily kernels, jit::Device& device, jit::Stream stream)
    : memory_(memory),
      kernels_(std::move(kernels)),
      device_(device),
      stream_(stream),
      hashes_(take(abi::kScratchBlocks * sizeof(abi::u64))) {}

template <typename Args>
absl::Status Scratch::launch(const Kernel<Args>& kernel, const Args& args) {
  return device_.launch(kernels_.kernels[kernel.index],
                        {.blocks = abi::kScratchBlocks, .threads = kernels_.threads}, &args,
                        stream_);
}

Buffer Scratch::take(size_t bytes) {
  const size_t offset = used_;
  used_ += abi::round_up(bytes, kBufferAlignment) + kGuardBytes;
  return {memory_ == nullptr ? nullptr : memory_ + offset, bytes};
}

abi::Field Scratch::matrix(int64_t rows, int64_t columns, DType dtype) {
  return {.data = static_cast<char*>(take(rows * columns * size_of(dtype)).data),
          .position_stride = columns * size_of(dtype),
          .element = to_element(dtype)};
}

abi::Field Scratch::random(int64_t rows, int64_t columns, DType dtype, float low, float high) {
  const abi::Field field = matrix(rows, columns, dtype);
  const auto seed = static_cast<abi::u32>(used_);
  if (memory_ != nullptr) {
    status_.Update(
        launch(kFillScratch, {field.data, rows * columns, field.element, low, high, seed}));
  }
  return field;
}

Buffer Scratch::workspace(size_t bytes) {
  workspace_begin_ = used_;
  const Buffer buffer = take(bytes);
  outputs_begin_ = used_ - kGuardBytes;
  return buffer;
}

absl::Status Scratch::poison() {
  return device_.fill(memory_ + workspace_begin_, kNanByte, used_ - workspace_begin_, stream_);
}

absl::Status Scratch::read(const Buffer& buffer) {
  return launch(kHashScratch, {.words = static_cast<abi::u64*>(buffer.data),
                               .count = static_cast<abi::i64>(buffer.bytes / sizeof(abi::u64)),
                               .hashes = static_cast<abi::u64*>(hashes_.data)});
}

absl::StatusOr<cache::Key> Scratch::digest() {
  GRPOJIT_RETURN_IF_ERROR(read({memory_ + outputs_begin_, used_ - outputs_begin_}));
  std::string hashes(hashes_.bytes, '\0');
  GRPOJIT_RETURN_IF_ERROR(device_.copy(hashes.data(), hashes_.data, hashes.size(), stream_));
  GRPOJIT_RETURN_IF_ERROR(device_.synchronize(stream_));
  return cache::digest(hashes);
}

}  // namespace grpojit::op
