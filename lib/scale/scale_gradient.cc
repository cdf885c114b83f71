// Multiplies a gradient in place by a factor that lies on the device.

#include "lib/op/one_kernel.h"
#include "lib/op/tensor_checker.h"
#include "templates/scale/args.h"

namespace grpojit::scale {
namespace {

constexpr int kBlocksEach = 4;
constexpr const char* kKernels[] = {"scale_gradient"};
constexpr op::FamilyInfo kFamily{.name = "scale",
                                 .kernels = kKernels,
                                 .configs = op::one_config<256, kBlocksEach>,
                                 .headers = {"scale/scale.h"}};

void launch(op::Queue& queue, const abi::ScaleArgs& checked) {
  // As many blocks as run at once, so that a factor of 1 ends them all in one wave. Blocks
  // interleave, which would make CPU threads share cache lines.
  constexpr abi::i64 kLeastPerBlock = 2048;
  const jit::DeviceInfo& device = queue.device.info();
  const int most = device.target.is_gpu ? kBlocksEach * device.multiprocessors : 1;
  abi::ScaleArgs args = checked;
  args.blocks =
      static_cast<int>(std::min<abi::i64>(abi::ceil_div(args.count, kLeastPerBlock), most));
  queue.launch<abi::ScaleArgs>({kFamily}, args.blocks, args);
}

using Call = op::OneKernel<kFamily, abi::ScaleArgs, launch>;

op::CheckedCall check(const op::Descriptor& self, const Arguments& args, op::Purpose purpose) {
  op::TensorChecker checker(args, purpose);
  abi::ScaleArgs kernel{};
  checker.require(checker.named(tensor::kFactor));
  kernel.factor =
      checker.one_element(checker.named(tensor::kFactor), kTensors[tensor::kFactor].dtypes);
  kernel.gradient = checker.dense(checker.named(tensor::kGradient),
                                  kTensors[tensor::kGradient].dtypes, kernel.count);
  GRPOJIT_RETURN_IF_ERROR(checker.status());
  return std::make_unique<Call>(self.name, kernel);
}

}  // namespace

extern constexpr op::Descriptor kScaleGradient{.name = "scale_gradient",
                                               .signature = op::kSignatureOf<ScaleGradientArgs>,
                                               .required = {tensor::kGradient, tensor::kFactor},
                                               .check = check,
                                               .prewarm = Call::prewarm};

}  // namespace grpojit::scale
