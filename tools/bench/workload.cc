#include "tools/bench/workload.h"

#include <algorithm>
#include <cmath>

#include "lib/jit/templates.h"

namespace grpojit::tools {

std::span<const jit::TemplateFile> bench_files();

namespace {

using Kind = WorkloadShape::Kind;

constexpr int kReferenceRows = 1024;
// As much as PyTorch gives cuBLAS on Hopper.
constexpr size_t kFloorScratchBytes = size_t{32} << 20;

template <typename T>
T* as(const Tensor& tensor) {
  return static_cast<T*>(tensor.data);
}

// `rows` of its rows, from `first` on.
jit::Matrix matrix(const Tensor& tensor, int rows, int first = 0) {
  const int64_t columns = tensor.shape[tensor.rank - 1];
  return {as<char>(tensor) + first * columns * size_of(tensor.dtype), to_element(tensor.dtype),
          rows, columns, columns};
}

// From [B, T, ...] to [B * T, ...].
Tensor in_one_run(const Tensor& tensor) {
  const std::array shape{tensor.shape[0] * tensor.shape[1], tensor.shape[2]};
  return {tensor.data, tensor.dtype, std::span(shape).first(tensor.rank - 1)};
}

}  // namespace

absl::StatusOr<std::unique_ptr<Workload>> Workload::create(const WorkloadShape& shape,
                                                           Engine& engine, jit::Device& device) {
  std::unique_ptr<Workload> workload(new Workload(shape, device));
  GRPOJIT_RETURN_IF_ERROR(workload->load_kernels(engine));
  GRPOJIT_RETURN_IF_ERROR(workload->place_inputs());
  GRPOJIT_RETURN_IF_ERROR(workload->reset_outputs());
  GRPOJIT_RETURN_IF_ERROR(workload->make_policy_and_answers());
  GRPOJIT_RETURN_IF_ERROR(workload->make_upstream());
  return workload;
}

absl::Status Workload::load_kernels(Engine& engine) {
  jit::ModuleSource source{
      "benchmark data",
      concat("namespace grpojit::kernel::spec {\ninline constexpr int kThreads = ",
             abi::kBenchThreads, ", kMinBlocks = 1;\n}\n"),
      {"fill_weight", "fill_policy", "widen_rows", "sample_rows", "compare_rows", "read_once"}};
  for (const jit::TemplateFile& file : bench_files()) source.text += file.text;
  GRPOJIT_ASSIGN_OR_RETURN(const auto* handles, engine.kernel_cache().load(source, device_));
  kernels_ = *handles;
  return absl::OkStatus();
}

absl::Status Workload::launch(Kernel kernel, int64_t blocks, const abi::BenchArgs& args) {
  return device_.launch(kernels_[static_cast<size_t>(kernel)], {blocks, abi::kBenchThreads}, &args,
                        nullptr);
}

absl::Status Workload::multiply(jit::Product product, jit::Stream stream) {
  product.scratch = product_scratch_.data;
  product.scratch_bytes = product_scratch_.bytes;
  return device_.multiply(product, stream);
}

absl::Status Workload::place_inputs() {
  const int64_t sequences = shape_.sequences;
  const int64_t positions = shape_.positions;
  Array mask(DType::kBool, {sequences, positions});
  Array ids(DType::kInt32, mask.shape);
  advantages_on_host_ = Array(DType::kFloat32, mask.shape);
  for (int token = 0; token < shape_.tokens(); ++token) {
    const int sequence = token / shape_.positions;
    const int position = token % shape_.positions;
    bool live = true;
    double advantage = (sequence % 2 == 0 ? 1 : -1) * (0.5 + 0.25 * (sequence % 5));
    if (shape_.recorded != nullptr) {
      const Arrays& inputs = shape_.recorded->inputs;
      live = inputs.at("mask").get(token) != 0;
      advantage = inputs.at("advantages").get(sequence);
      if (live) ids.set(token, inputs.at("token_ids").get(token));
    } else if (shape_.kind == Kind::kRollout) {
      // Lengths spread evenly about 60%.
      const double length =
          std::round((0.6 + 0.7 * ((sequence + 0.5) / sequences - 0.5)) * positions);
      live = position < length;
      if (position < 0.4 * length - 0.5) advantage = 0;
    }
    mask.set(token, live ? 1 : 0);
    advantages_on_host_.set(token, advantage);
    live_tokens_ += live ? 1 : 0;
  }
  mask_ = stage_.input("mask", mask);
  token_ids_ = stage_.input("token_ids", ids);
  advantages_ = stage_.input("advantages", advantages_on_host_);
  old_logprobs_ = stage_.output("old_logprobs", DType::kFloat32, mask.shape);
  if (shape_.recorded != nullptr) {
    input_ = stage_.input("input", shape_.recorded->inputs.at("hidden"));
    weight_ = stage_.input("weight", shape_.recorded->inputs.at("weight"));
  } else {
    input_ = stage_.output("input", shape_.input_dtype, {sequences, positions, columns()});
    weight_ = stage_.output("weight", shape_.weight_dtype, {shape_.vocab, shape_.hidden});
  }
  if (shape_.kind == Kind::kReplay)
    support_ids_ =
        stage_.output("support", DType::kInt32, {sequences, positions, abi::kReplayWidth});
  product_scratch_ = stage_.scratch("product_scratch", kFloorScratchBytes);
  return stage_.status();
}

absl::Status Workload::reset_outputs() {
  const int64_t sequences = shape_.sequences;
  const int64_t positions = shape_.positions;
  loss_ = stage_.output("loss", DType::kFloat32, {});
  logprobs_ = stage_.output("logprobs", DType::kFloat32, {sequences, positions});
  entropy_ = stage_.output("entropy", DType::kFloat32, {sequences, positions});
  grad_input_ = stage_.output("grad_input", shape_.input_dtype, {sequences, positions, columns()});
  grad_weight_ = stage_.output("grad_weight", shape_.weight_dtype, {shape_.vocab, shape_.hidden});
  return stage_.status();
}

absl::Status Workload::make_policy_and_answers() {
  constexpr DType kWide = DType::kFloat64;
  const bool generated = shape_.recorded == nullptr;
  const int tokens = shape_.tokens();
  const int hidden = shape_.hidden;
  const int vocab = shape_.vocab;
  const int chunk = hidden > 0 ? std::min(kReferenceRows, tokens) : 0;
  true_grad_input_ = stage_.output("true_grad_input", kWide, {tokens, columns()});
  true_grad_weight_ = stage_.output("true_grad_weight", kWide, {vocab, hidden});
  true_support_entropy_ = stage_.output("true_support_entropy", kWide, {tokens});
  row_results_ = stage_.output("row_results", kWide, {std::max(tokens, vocab), 2});
  Stage temporary(device_);
  const Tensor wide_weight = temporary.output("weight", kWide, {vocab, hidden});
  const Tensor wide_hidden = temporary.output("hidden", kWide, {chunk, hidden});
  const Tensor wide_logits = temporary.output("logits", kWide, {chunk, vocab});
  GRPOJIT_RETURN_IF_ERROR(stage_.status());
  GRPOJIT_RETURN_IF_ERROR(temporary.status());
  if (hidden > 0) {
    const abi::BenchArgs args{
        .matrix = field_of(weight_), .wide = as<double>(wide_weight), .columns = hidden};
    if (generated) GRPOJIT_RETURN_IF_ERROR(launch(Kernel::kFillWeight, vocab, args));
    GRPOJIT_RETURN_IF_ERROR(launch(Kernel::kWiden, vocab, args));
  }
  abi::BenchArgs args{.matrix = field_of(input_),
                      .weight = field_of(weight_),
                      .row_results = as<double>(row_results_),
                      .columns = columns(),
                      .vocab = vocab,
                      .token_ids = as<int>(token_ids_),
                      .old_logprobs = as<float>(old_logprobs_),
                      .advantages = as<float>(advantages_),
                      .mask = as<bool>(mask_),
                      .support_ids = as<int>(support_ids_),
                      .support_entropy = as<double>(true_support_entropy_),
                      .live_tokens = live_tokens_,
                      .keeps_ids = !generated,
                      .input_scale = shape_.kind == Kind::kFlat ? 0.1F : 1.0F};
  if (generated) GRPOJIT_RETURN_IF_ERROR(launch(Kernel::kFillPolicy, tokens, args));

  for (int first = 0; first < tokens; first += kReferenceRows) {
    const int rows = std::min(kReferenceRows, tokens - first);
    const jit::Matrix gradient = matrix(true_grad_input_, rows, first);
    args.first_row = first;
    args.wide = static_cast<double*>(hidden > 0 ? wide_hidden.data : gradient.data);
    GRPOJIT_RETURN_IF_ERROR(launch(Kernel::kWiden, rows, args));
    if (hidden == 0) {
      GRPOJIT_RETURN_IF_ERROR(launch(Kernel::kSample, rows, args));
      continue;
    }
    const jit::Matrix x = matrix(wide_hidden, rows);
    const jit::Matrix w = matrix(wide_weight, vocab);
    const jit::Matrix z = matrix(wide_logits, rows);
    abi::BenchArgs of_logits = args;
    of_logits.wide = as<double>(wide_logits);
    of_logits.columns = vocab;
    GRPOJIT_RETURN_IF_ERROR(multiply({.a = x, .b = w, .transpose_b = true, .out = z}));
    GRPOJIT_RETURN_IF_ERROR(launch(Kernel::kSample, rows, of_logits));
    GRPOJIT_RETURN_IF_ERROR(multiply({.a = z, .b = w, .out = gradient}));
    const jit::Matrix sums = matrix(true_grad_weight_, vocab);
    GRPOJIT_RETURN_IF_ERROR(
        multiply({.a = z, .transpose_a = true, .b = x, .out = sums, .add = first > 0}));
  }
  GRPOJIT_ASSIGN_OR_RETURN(true_statistics_, stage_.fetch("row_results"));
  return absl::OkStatus();
}

absl::Status Workload::make_upstream() {
  GRPOJIT_ASSIGN_OR_RETURN(const Array old_logprobs, stage_.fetch("old_logprobs"));
  Array upstream(DType::kFloat32, {shape_.tokens()});
  for (int64_t i = 0; i < upstream.size(); ++i) {
    const double ratio = std::exp(true_statistics_.get(2 * i) - old_logprobs.get(i));
    const double advantage = advantages_on_host_.get(i);
    const bool clipped = advantage > 0 ? ratio > 1.2 : ratio < 0.8;
    upstream.set(i, clipped ? 0 : -advantage * ratio / live_tokens_);
  }
  upstream_ = stage_.input("upstream", upstream);
  return stage_.status();
}

abi::Field Workload::field_of(const Tensor& tensor) const {
  return {.data = as<char>(tensor),
          .position_stride = columns() * size_of(tensor.dtype),
          .element = to_element(tensor.dtype)};
}

GrpoLossArgs Workload::grpo_loss() const {
  return {.logits = input_,
          .tokens = {token_ids_, mask_},
          .rollout = {advantages_, old_logprobs_},
          .outputs = {loss_, logprobs_, entropy_},
          .grad_logits = grad_input_};
}

LogprobsArgs Workload::logprobs() const {
  return {
      .logits = input_, .tokens = {token_ids_, mask_}, .logprobs = logprobs_, .entropy = entropy_};
}

LinearGrpoLossArgs Workload::linear_grpo_loss() const {
  return {.head = {input_, weight_},
          .tokens = {.token_ids = token_ids_, .mask = mask_, .support_ids = support_ids_},
          .rollout = {advantages_, old_logprobs_},
          .outputs = {loss_, logprobs_, entropy_},
          .gradients = {grad_input_, grad_weight_}};
}

LinearLogprobsArgs Workload::linear_logprobs() const {
  return {.head = {in_one_run(input_), weight_},
          .tokens = {in_one_run(token_ids_), in_one_run(mask_)},
          .logprobs = in_one_run(logprobs_),
          .entropy = in_one_run(entropy_)};
}

LinearLogprobsBackwardArgs Workload::linear_logprobs_backward() const {
  const LinearLogprobsArgs forward = linear_logprobs();
  return {.head = forward.head,
          .tokens = forward.tokens,
          .upstream = {upstream_},
          .gradients = {in_one_run(grad_input_), grad_weight_}};
}

absl::Status Workload::copy_logits() {
  const size_t bytes = size_of(input_.dtype) * shape_.tokens() * columns();
  return device_.copy(grad_input_.data, input_.data, bytes, nullptr);
}

absl::Status Workload::read_weight() {
  const abi::i64 packs = size_of(weight_.dtype) * shape_.vocab * shape_.hidden / 16;
  return launch(
      Kernel::kRead, abi::ceil_div<abi::i64>(packs, abi::kReadPacksPerBlock),
      {.weight = field_of(weight_), .row_results = as<double>(row_results_), .packs = packs});
}

absl::Status Workload::library_products(int count, jit::Stream stream) {
  const int tokens = shape_.tokens();
  if (!floor_logits_.present())
    floor_logits_ = stage_.output("floor_logits", DType::kBFloat16, {tokens, shape_.vocab});
  GRPOJIT_RETURN_IF_ERROR(stage_.status());
  const jit::Matrix x = matrix(input_, tokens);
  const jit::Matrix w = matrix(weight_, shape_.vocab);
  const jit::Matrix z = matrix(floor_logits_, tokens);
  const jit::Product products[] = {
      {.a = x, .b = w, .transpose_b = true, .out = z},
      {.a = z, .b = w, .out = matrix(grad_input_, tokens)},
      {.a = z, .transpose_a = true, .b = x, .out = matrix(grad_weight_, shape_.vocab)}};
  for (int i = 0; i < count; ++i) GRPOJIT_RETURN_IF_ERROR(multiply(products[i], stream));
  return absl::OkStatus();
}

absl::StatusOr<double> Workload::gradient_error(const Tensor& got, const Tensor& want, int rows) {
  GRPOJIT_RETURN_IF_ERROR(launch(Kernel::kCompare, rows,
                                 {.matrix = field_of(got),
                                  .wide = as<double>(want),
                                  .row_results = as<double>(row_results_),
                                  .columns = columns()}));
  GRPOJIT_ASSIGN_OR_RETURN(const Array by_row, stage_.fetch("row_results"));
  double totals[2] = {};
  for (int i = 0; i < 2 * rows; ++i) totals[i % 2] += by_row.get(i);
  return std::sqrt(totals[0] / totals[1]);
}

absl::StatusOr<Errors> Workload::errors(const Checks& checks) {
  GRPOJIT_ASSIGN_OR_RETURN(const Array logprobs, stage_.fetch("logprobs"));
  GRPOJIT_ASSIGN_OR_RETURN(const Array entropy, stage_.fetch("entropy"));
  GRPOJIT_ASSIGN_OR_RETURN(const Array over_support, stage_.fetch("true_support_entropy"));
  const int tokens = checks.tokens > 0 ? checks.tokens : shape_.tokens();
  Errors errors;
  for (int i = 0; i < tokens; ++i) {
    const double true_entropy = checks.entropy_over == EntropyOver::kSupport
                                    ? over_support.get(i)
                                    : true_statistics_.get(2 * i + 1);
    keep_worst(errors.logprob, logprobs.get(i) - true_statistics_.get(2 * i));
    keep_worst(errors.entropy, entropy.get(i) - true_entropy);
  }
  if (checks.grad_input) {
    GRPOJIT_ASSIGN_OR_RETURN(errors.grad_input,
                             gradient_error(grad_input_, true_grad_input_, tokens));
  }
  if (checks.grad_weight && shape_.hidden > 0) {
    GRPOJIT_ASSIGN_OR_RETURN(errors.grad_weight,
                             gradient_error(grad_weight_, true_grad_weight_, shape_.vocab));
  }
  return errors;
}

}  // namespace grpojit::tools
