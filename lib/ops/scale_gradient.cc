// Multiplies a gradient in place by a factor that lies on the device.

#include <algorithm>

#include "lib/ops/call_checker.h"

namespace grpojit::ops {
namespace {

void check_scale_gradient(CallChecker& checker) {
  abi::ScaleArgs& kernel = checker.call.scale;
  checker.take_tensors();
  kernel.factor.field = checker.call[tensor::kFactor];
  kernel.gradient = checker.dense(checker.named(tensor::kGradient),
                                  kTensors[tensor::kGradient].dtypes, kernel.count);
}

void run_scale_gradient(head::Steps& steps) {
  // As many blocks as run at once, so that a factor of 1 ends them all in one wave. Blocks
  // interleave, which would make CPU threads share cache lines.
  constexpr int kBlocksEach = 4;
  constexpr abi::i64 kLeastPerBlock = 2048;
  abi::ScaleArgs args = steps.call.scale;
  const jit::DeviceInfo& device = steps.device.info();
  const int most = device.target.is_gpu ? kBlocksEach * device.multiprocessors : 1;
  args.blocks =
      static_cast<int>(std::min<abi::i64>(abi::ceil_div(args.count, kLeastPerBlock), most));
  steps.launch(kernels::kScaleByFactor, args.blocks, args);
}

}  // namespace

constexpr Descriptor kScaleGradient{
    .kind = {.id = Operation::kScaleGradient, .name = "scale_gradient"},
    .signature = kSignatureOf<ScaleGradientArgs>,
    .required = {tensor::kGradient, tensor::kFactor},
    .check = check_scale_gradient,
    .plan = head::plan_direct,
    .families = only_family<kernels::Family::kMatrix>,
    .run = run_scale_gradient};

}  // namespace grpojit::ops
