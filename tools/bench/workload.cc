#include "tools/bench/workload.h"

#include <algorithm>
#include <cmath>

#include "lib/base/elements.h"
#include "lib/jit/templates.h"

namespace grpojit::tools {

std::span<const jit::TemplateFile> bench_files();

namespace {

using abi::Element;

constexpr int kReferenceRows = 1024;
// As much as PyTorch gives cuBLAS on Hopper.
constexpr size_t kFloorScratchBytes = size_t{32} << 20;

template <typename T>
T* as(const jit::Memory& memory) {
  return reinterpret_cast<T*>(memory.data());
}

jit::Matrix matrix(void* data, Element element, int rows, int columns) {
  return {data, element, rows, columns, columns};
}

template <typename T>
absl::StatusOr<std::vector<T>> download(const jit::Memory& memory) {
  std::vector<T> values(memory.bytes() / sizeof(T));
  GRPOJIT_RETURN_IF_ERROR(memory.download(values.data()));
  return values;
}

}  // namespace

absl::StatusOr<std::unique_ptr<Workload>> Workload::create(const WorkloadShape& shape,
                                                           Engine& engine, jit::Device& device) {
  std::unique_ptr<Workload> workload(new Workload(shape, device));
  GRPOJIT_RETURN_IF_ERROR(workload->load_kernels(engine));
  GRPOJIT_RETURN_IF_ERROR(workload->allocate());
  GRPOJIT_RETURN_IF_ERROR(shape.recorded != nullptr ? workload->upload_recorded()
                                                    : workload->make_rollout());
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

absl::Status Workload::multiply(jit::Product product) {
  product.scratch = product_scratch_.data();
  product.scratch_bytes = product_scratch_.bytes();
  return device_.multiply(product, nullptr);
}

absl::Status Workload::allocate() {
  const size_t tokens = shape_.tokens();
  const size_t inputs = tokens * columns();
  const size_t weights = static_cast<size_t>(shape_.vocab) * shape_.hidden;
  const std::pair<jit::Memory*, size_t> sizes[] = {
      {&input_, size_of(shape_.input_dtype) * inputs},
      {&weight_, size_of(shape_.weight_dtype) * weights},
      {&token_ids_, 4 * tokens},
      {&mask_, tokens},
      {&advantages_, 4 * tokens},
      {&old_logprobs_, 4 * tokens},
      {&upstream_, 4 * tokens},
      {&loss_, 4},
      {&work_, 8},
      {&logprobs_, 4 * tokens},
      {&entropy_, 4 * tokens},
      {&grad_input_, size_of(shape_.input_dtype) * inputs},
      {&grad_weight_, size_of(shape_.weight_dtype) * weights},
      {&true_grad_input_, 8 * inputs},
      {&true_grad_weight_, 8 * weights},
      {&row_results_, 16 * std::max<size_t>(tokens, shape_.vocab)},
      {&support_ids_, shape_.replay ? 4 * tokens * abi::kReplayWidth : 0},
      {&true_support_entropy_, 8 * tokens},
      {&product_scratch_, kFloorScratchBytes}};
  for (const auto& [memory, bytes] : sizes) {
    GRPOJIT_ASSIGN_OR_RETURN(*memory, jit::Memory::allocate(device_, bytes));
  }
  return absl::OkStatus();
}

absl::Status Workload::make_rollout() {
  std::vector<uint8_t> mask;
  for (int sequence = 0; sequence < shape_.sequences; ++sequence) {
    // Lengths spread evenly about 60%.
    const double share =
        shape_.rollout ? 0.6 + 0.7 * ((sequence + 0.5) / shape_.sequences - 0.5) : 1;
    const auto length = static_cast<int>(std::lround(share * shape_.positions));
    const auto advantage =
        static_cast<float>((sequence % 2 == 0 ? 1 : -1) * (0.5 + 0.25 * (sequence % 5)));
    for (int position = 0; position < shape_.positions; ++position) {
      mask.push_back(position < length ? 1 : 0);
      advantages_on_host_.push_back(shape_.rollout && position < 0.4 * length - 0.5 ? 0
                                                                                    : advantage);
    }
    live_tokens_ += length;
  }
  GRPOJIT_RETURN_IF_ERROR(mask_.upload(mask.data()));
  return advantages_.upload(advantages_on_host_.data());
}

absl::Status Workload::upload_recorded() {
  const Arrays& inputs = shape_.recorded->inputs;
  std::vector<uint8_t> mask;
  std::vector<int> ids;
  for (int token = 0; token < shape_.tokens(); ++token) {
    mask.push_back(inputs.at("mask").get(token) != 0 ? 1 : 0);
    ids.push_back(mask.back() != 0 ? static_cast<int>(inputs.at("token_ids").get(token)) : 0);
    advantages_on_host_.push_back(
        static_cast<float>(inputs.at("advantages").get(token / shape_.positions)));
    live_tokens_ += mask.back();
  }
  GRPOJIT_RETURN_IF_ERROR(input_.upload(inputs.at("hidden").bytes.data()));
  GRPOJIT_RETURN_IF_ERROR(weight_.upload(inputs.at("weight").bytes.data()));
  GRPOJIT_RETURN_IF_ERROR(token_ids_.upload(ids.data()));
  GRPOJIT_RETURN_IF_ERROR(mask_.upload(mask.data()));
  return advantages_.upload(advantages_on_host_.data());
}

absl::Status Workload::make_policy_and_answers() {
  const bool generated = shape_.recorded == nullptr;
  const int hidden = shape_.hidden;
  const int vocab = shape_.vocab;
  const bool linear = hidden > 0;
  const size_t chunk = linear ? std::min(kReferenceRows, shape_.tokens()) : 0;
  GRPOJIT_ASSIGN_OR_RETURN(const jit::Memory wide_weight,
                           jit::Memory::allocate(device_, true_grad_weight_.bytes()));
  GRPOJIT_ASSIGN_OR_RETURN(const jit::Memory wide_hidden,
                           jit::Memory::allocate(device_, 8 * chunk * hidden));
  GRPOJIT_ASSIGN_OR_RETURN(const jit::Memory wide_logits,
                           jit::Memory::allocate(device_, 8 * chunk * vocab));
  if (linear) {
    const abi::BenchArgs args{.matrix = field_of(weight_, shape_.weight_dtype),
                              .wide = as<double>(wide_weight),
                              .columns = hidden};
    if (generated) GRPOJIT_RETURN_IF_ERROR(launch(Kernel::kFillWeight, vocab, args));
    GRPOJIT_RETURN_IF_ERROR(launch(Kernel::kWiden, vocab, args));
  }
  abi::BenchArgs args{.matrix = field_of(input_, shape_.input_dtype),
                      .weight = field_of(weight_, shape_.weight_dtype),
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
                      .input_scale = shape_.flat ? 0.1F : 1.0F};
  if (generated) GRPOJIT_RETURN_IF_ERROR(launch(Kernel::kFillPolicy, shape_.tokens(), args));

  for (int first = 0; first < shape_.tokens(); first += kReferenceRows) {
    const int rows = std::min(kReferenceRows, shape_.tokens() - first);
    double* gradient = as<double>(true_grad_input_) + int64_t{first} * columns();
    const jit::Matrix x = matrix(wide_hidden.data(), Element::kF64, rows, hidden);
    const jit::Matrix w = matrix(wide_weight.data(), Element::kF64, vocab, hidden);
    const jit::Matrix z = matrix(wide_logits.data(), Element::kF64, rows, vocab);
    args.first_row = first;
    args.wide = linear ? as<double>(wide_hidden) : gradient;
    GRPOJIT_RETURN_IF_ERROR(launch(Kernel::kWiden, rows, args));
    abi::BenchArgs sample = args;
    if (linear) {
      GRPOJIT_RETURN_IF_ERROR(multiply({.a = x, .b = w, .transpose_b = true, .out = z}));
      sample.wide = as<double>(wide_logits);
      sample.columns = vocab;
    }
    GRPOJIT_RETURN_IF_ERROR(launch(Kernel::kSample, rows, sample));
    if (!linear) continue;
    GRPOJIT_RETURN_IF_ERROR(
        multiply({.a = z, .b = w, .out = matrix(gradient, Element::kF64, rows, hidden)}));
    GRPOJIT_RETURN_IF_ERROR(
        multiply({.a = z,
                  .transpose_a = true,
                  .b = x,
                  .out = matrix(true_grad_weight_.data(), Element::kF64, vocab, hidden),
                  .add = first > 0}));
  }
  GRPOJIT_ASSIGN_OR_RETURN(true_statistics_, download<double>(row_results_));
  return absl::OkStatus();
}

absl::Status Workload::make_upstream() {
  GRPOJIT_ASSIGN_OR_RETURN(std::vector<float> values, download<float>(old_logprobs_));
  for (size_t i = 0; i < values.size(); ++i) {
    const double ratio = std::exp(true_statistics_[2 * i] - values[i]);
    const double advantage = advantages_on_host_[i];
    const bool clipped = advantage > 0 ? ratio > 1.2 : ratio < 0.8;
    values[i] = clipped ? 0.0F : static_cast<float>(-advantage * ratio / live_tokens_);
  }
  return upstream_.upload(values.data());
}

Tensor Workload::per_token(const jit::Memory& memory, DType dtype) const {
  return {memory.data(), dtype, {shape_.sequences, shape_.positions}};
}

Tensor Workload::token_rows(const jit::Memory& memory) const {
  return {memory.data(), shape_.input_dtype, {shape_.sequences, shape_.positions, columns()}};
}

Tensor Workload::weight_view(const jit::Memory& memory) const {
  return {memory.data(), shape_.weight_dtype, {shape_.vocab, shape_.hidden}};
}

abi::Field Workload::field_of(const jit::Memory& memory, DType dtype) const {
  return {.data = memory.data(),
          .position_stride = columns() * size_of(dtype),
          .element = to_element(dtype)};
}

Tokens Workload::token_args() const {
  Tokens tokens{.token_ids = per_token(token_ids_, DType::kInt32),
                .mask = per_token(mask_, DType::kBool)};
  if (shape_.replay)
    tokens.support_ids = {support_ids_.data(),
                          DType::kInt32,
                          {shape_.sequences, shape_.positions, abi::kReplayWidth}};
  return tokens;
}

LossOutputs Workload::loss_outputs() const {
  return {Tensor(loss_.data(), DType::kFloat32, {}), per_token(logprobs_, DType::kFloat32),
          per_token(entropy_, DType::kFloat32)};
}

GrpoLossArgs Workload::grpo_loss() const {
  return {.logits = token_rows(input_),
          .tokens = token_args(),
          .rollout = {per_token(advantages_, DType::kFloat32),
                      per_token(old_logprobs_, DType::kFloat32)},
          .outputs = loss_outputs(),
          .grad_logits = token_rows(grad_input_)};
}

LogprobsArgs Workload::logprobs() const {
  const LossOutputs outputs = loss_outputs();
  return {.logits = token_rows(input_),
          .tokens = token_args(),
          .logprobs = outputs.logprobs,
          .entropy = outputs.entropy};
}

LinearGrpoLossArgs Workload::linear_grpo_loss() const {
  return {.head = {token_rows(input_), weight_view(weight_)},
          .tokens = token_args(),
          .rollout = {per_token(advantages_, DType::kFloat32),
                      per_token(old_logprobs_, DType::kFloat32)},
          .outputs = loss_outputs(),
          .gradients = {token_rows(grad_input_), weight_view(grad_weight_)}};
}

LinearLogprobsArgs Workload::linear_logprobs(int tokens) const {
  const auto flat = [&](const jit::Memory& memory, DType dtype) {
    return Tensor(memory.data(), dtype, {tokens});
  };
  return {.head = {Tensor(input_.data(), shape_.input_dtype, {tokens, shape_.hidden}),
                   weight_view(weight_)},
          .tokens = {flat(token_ids_, DType::kInt32), flat(mask_, DType::kBool)},
          .logprobs = flat(logprobs_, DType::kFloat32),
          .entropy = flat(entropy_, DType::kFloat32)};
}

LinearLogprobsBackwardArgs Workload::linear_logprobs_backward() const {
  const LinearLogprobsArgs forward = linear_logprobs(shape_.tokens());
  return {.head = forward.head,
          .tokens = forward.tokens,
          .upstream = {Tensor(upstream_.data(), DType::kFloat32, {shape_.tokens()})},
          .gradients = {
              Tensor(grad_input_.data(), shape_.input_dtype, {shape_.tokens(), shape_.hidden}),
              weight_view(grad_weight_)}};
}

absl::Status Workload::copy_logits() {
  return device_.copy(grad_input_.data(), input_.data(), input_.bytes(), nullptr);
}

absl::Status Workload::read_weight() {
  const auto packs = static_cast<abi::i64>(weight_.bytes() / 16);
  return launch(Kernel::kRead, abi::ceil_div<abi::i64>(packs, abi::kReadPacksPerBlock),
                {.weight = field_of(weight_, shape_.weight_dtype),
                 .row_results = as<double>(row_results_),
                 .packs = packs});
}

absl::Status Workload::library_products(int count, int tokens) {
  if (const size_t bytes = size_t{2} * tokens * shape_.vocab; floor_logits_.bytes() < bytes) {
    GRPOJIT_ASSIGN_OR_RETURN(floor_logits_, jit::Memory::allocate(device_, bytes));
  }
  const auto bf16 = [](const jit::Memory& memory, int rows, int columns) {
    return matrix(memory.data(), Element::kBF16, rows, columns);
  };
  const jit::Matrix x = bf16(input_, tokens, shape_.hidden);
  const jit::Matrix w = bf16(weight_, shape_.vocab, shape_.hidden);
  const jit::Matrix z = bf16(floor_logits_, tokens, shape_.vocab);
  const jit::Product products[] = {
      {.a = x, .b = w, .transpose_b = true, .out = z},
      {.a = z, .b = w, .out = bf16(grad_input_, tokens, shape_.hidden)},
      {.a = z,
       .transpose_a = true,
       .b = x,
       .out = bf16(grad_weight_, shape_.vocab, shape_.hidden)}};
  for (int i = 0; i < count; ++i) GRPOJIT_RETURN_IF_ERROR(multiply(products[i]));
  return absl::OkStatus();
}

absl::StatusOr<std::vector<float>> Workload::gradient_work() const {
  return download<float>(work_);
}

absl::Status Workload::poison_outputs() {
  for (const jit::Memory* memory : {&logprobs_, &entropy_, &grad_input_, &grad_weight_}) {
    GRPOJIT_RETURN_IF_ERROR(memory->fill(0xff));
  }
  return absl::OkStatus();
}

absl::StatusOr<double> Workload::gradient_error(const abi::Field& got, const jit::Memory& want,
                                                int rows) {
  GRPOJIT_RETURN_IF_ERROR(launch(Kernel::kCompare, rows,
                                 {.matrix = got,
                                  .wide = as<double>(want),
                                  .row_results = as<double>(row_results_),
                                  .columns = columns()}));
  GRPOJIT_ASSIGN_OR_RETURN(const std::vector<double> by_row, download<double>(row_results_));
  double totals[2] = {};
  for (int i = 0; i < 2 * rows; ++i) totals[i % 2] += by_row[i];
  return std::sqrt(totals[0] / totals[1]);
}

absl::StatusOr<Errors> Workload::errors(int tokens, bool gradients, EntropyOver entropy_over) {
  Errors errors;
  std::vector<double> truth = true_statistics_;
  if (entropy_over == EntropyOver::kSupport) {
    GRPOJIT_ASSIGN_OR_RETURN(const auto over_support, download<double>(true_support_entropy_));
    for (size_t i = 0; i < over_support.size(); ++i) truth[2 * i + 1] = over_support[i];
  }
  const auto worst = [&](const std::vector<float>& got, size_t which) {
    double error = 0;
    for (size_t i = 0; i < static_cast<size_t>(tokens) && !std::isnan(error); ++i) {
      error = std::max(std::abs(got[i] - truth[2 * i + which]), error);
    }
    return error;
  };
  GRPOJIT_ASSIGN_OR_RETURN(const std::vector<float> logprobs, download<float>(logprobs_));
  GRPOJIT_ASSIGN_OR_RETURN(const std::vector<float> entropy, download<float>(entropy_));
  errors.logprob = worst(logprobs, 0);
  errors.entropy = worst(entropy, 1);
  if (!gradients) return errors;
  GRPOJIT_ASSIGN_OR_RETURN(
      errors.grad_input,
      gradient_error(field_of(grad_input_, shape_.input_dtype), true_grad_input_, tokens));
  if (shape_.hidden == 0) return errors;
  GRPOJIT_ASSIGN_OR_RETURN(
      errors.grad_weight,
      gradient_error(field_of(grad_weight_, shape_.weight_dtype), true_grad_weight_, shape_.vocab));
  return errors;
}

}  // namespace grpojit::tools
