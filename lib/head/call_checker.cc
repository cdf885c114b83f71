#include "lib/head/call_checker.h"

#include <algorithm>
#include <numbers>

#include "lib/base/elements.h"
#include "lib/head/run/saved_state.h"

namespace grpojit::head {
namespace {

bool is_aligned(const abi::Field& field) {
  return (reinterpret_cast<intptr_t>(field.data) | field.sequence_stride | field.position_stride) %
             abi::kPackBytes ==
         0;
}

}  // namespace

int32_t CallChecker::take_rows(tensor::Id rows, const char* columns_name) {
  set_batch(named(rows), columns_name, named(tensor::kCuSeqlens), args.max_seqlen);
  if (!ok()) return 0;
  call.shape = {shape().tokens, shape().sequences, shape().longest};
  call.problem.dtype = args[rows].dtype;
  take_transform();
  return static_cast<int32_t>(args[rows].shape[args[rows].rank - 1]);
}

void CallChecker::take_transform() {
  LogitTransform transform = *args.transform;
  // A greedy sampler keeps one id, whose log-prob is 0 at any temperature.
  if (call.problem.is_sampler() && abi::is_greedy(to_float(transform.temperature)))
    transform.temperature = 1;
  fail(check_settings(transform));
  if (!ok()) return;
  call.problem.softcap = transform.logit_softcap.has_value();
  call.transform = kernel_transform(transform);
}

abi::Transform CallChecker::kernel_transform(const LogitTransform& transform) const {
  const double temperature = args.has(tensor::kTemperature) ? 1 : transform.temperature;
  const double unit = transform.logit_softcap.value_or(transform.logit_scale);
  return {.exponent = to_float(unit / temperature * std::numbers::log2e),
          .cap_scale = to_float(transform.logit_scale / unit),
          .slope = to_float(transform.logit_scale / temperature)};
}

void CallChecker::take_shard(int32_t width) {
  call.problem.vocab = width;
  call.shard = {.whole_vocab = width, .columns = width};
  if (args.shard == nullptr || args.shard->ranks == 0 || !ok()) return;
  const VocabShard& shard = *args.shard;
  const auto in_range = [&](const char* name, int64_t value, int64_t least, int64_t most) {
    if (value < least || value > most)
      fail(invalid(name, " is ", value, "; wanted from ", least, " to ", most));
  };
  in_range("ranks", shard.ranks, 0, kMaxRanks);
  in_range("rank", shard.rank, 0, int64_t{shard.ranks} - 1);
  in_range("vocab_size", shard.vocab_size, 1, kMaxColumns);
  in_range("vocab_offset", shard.vocab_offset, 0, kMaxColumns);
  if (!shard.all_reduce) fail(invalid("all_reduce is missing"));
  if (!ok()) return;
  const auto columns =
      static_cast<int>(std::clamp<int64_t>(shard.vocab_size - shard.vocab_offset, 0, width));
  call.shard = {.rank = shard.rank,
                .first_id = static_cast<int>(shard.vocab_offset),
                .whole_vocab = static_cast<int>(shard.vocab_size),
                .columns = columns,
                .padding = width - columns,
                .all_reduce = &shard.all_reduce};
  call.shape.ranks = shard.ranks;
  call.facts.is_all_padding = columns == 0;
  call.problem.sharded = true;
  call.problem.vocab = std::max(columns, 1);
}

void CallChecker::take_logits() {
  take_shard(take_rows(tensor::kLogits, "V"));
  take_tensors();
  take_entries();
  take_wanted_statistics();
  // A single row has no stride to tell by, and must not compile anew.
  call.problem.aligned = is_aligned(call[tensor::kLogits]) &&
                         call.problem.vocab * size_of(call.problem.dtype) % abi::kPackBytes == 0;
}

void CallChecker::take_head() {
  Problem& problem = call.problem;
  problem.hidden = take_rows(tensor::kHidden, "H");
  const op::Named weight = named(tensor::kWeight);
  require(weight);
  const int64_t vocab = weight.tensor.shape[0];
  if (weight.tensor.rank != 2 || weight.tensor.shape[1] != problem.hidden || vocab < 1 ||
      vocab > kMaxColumns) {
    return fail_shape(weight, concat("[V, ", problem.hidden, "], with V from 1 to ", kMaxColumns));
  }
  // Such a head runs as an fp32 one. The hidden states are widened as they are read.
  if (problem.dtype == DType::kBFloat16 && weight.tensor.dtype == DType::kFloat32)
    problem.dtype = DType::kFloat32;
  take_shard(static_cast<int32_t>(vocab));
  fail(check_settings(*args.head));
  call.gradient_tolerance = to_float(args.head->gradient_tolerance);
  problem.has_tolerance = call.gradient_tolerance > 0 && !problem.is_sampler();
  problem.bias = args.has(tensor::kBias);
  if (args.has(tensor::kGradBias) && !problem.bias)
    fail(invalid("grad_bias is wanted, but there is no bias"));
  take_tensors();
  take_entries();
  take_wanted_statistics();
  problem.aligned = is_aligned(call[tensor::kWeight]) &&
                    problem.hidden * size_of(problem.dtype) % abi::kPackBytes == 0;
}

// The table lists a tensor after those whose dtype it follows, so those have been checked.
inline DTypes CallChecker::dtypes_of(const TensorInfo& info) const {
  DTypes dtypes = info.dtypes & kAnyDType;
  if (args.accumulate && (info.id == tensor::kGradWeight || info.id == tensor::kGradBias))
    return dtypes;
  if ((info.dtypes & kRowsDType) != 0)
    dtypes |=
        only(info.id == tensor::kGradHidden ? args[tensor::kHidden].dtype : call.problem.dtype);
  if ((info.dtypes & kBiasDType) != 0) dtypes |= only(args[tensor::kBias].dtype);
  return dtypes;
}

inline abi::Field CallChecker::field_of(const TensorInfo& info) {
  const op::Named given = named(info.id);
  const DTypes dtypes = dtypes_of(info);
  switch (info.axes) {
    case Axes::kLogits:
      return token_rows(given, dtypes, width());
    case Axes::kHidden:
      return token_rows(given, dtypes, call.problem.hidden);
    case Axes::kWeight:
      return matrix(given, dtypes, width(), call.problem.hidden);
    case Axes::kBias:
      return contiguous_vector(given, dtypes, width());
    case Axes::kToken:
      return per_token(given, dtypes);
    case Axes::kTokenOrSequence:
      if (!has_token_shape(given.tensor)) per_sequence_.add(info.id);
      return per_token_or_sequence(given, dtypes);
    case Axes::kSequenceOffsets:
      return vector(given, dtypes, call.shape.sequences + 1);
    case Axes::kTokenOffsets:
      return vector(given, dtypes, call.shape.tokens + 1);
    case Axes::kScalar:
      return one_element(given, dtypes);
    case Axes::kSupport:
    case Axes::kScored:
    case Axes::kOwn:
      break;
  }
  return {};
}

void CallChecker::take_tensors() {
  (args.tensors.ids() | required_).for_each([&](tensor::Id id) {
    if (!args.has(id)) require(named(id));
    if (ok()) call[id] = field_of(kTensors[id]);
  });
}

abi::IdLists CallChecker::take_id_lists(tensor::Id ids, tensor::Id offsets, int& total) {
  const op::Named given = named(ids);
  const bool flat = args.has(offsets);
  if (flat) require(given);
  if (!ok() || !given.tensor.present()) return {};
  const int rank = given.tensor.rank;
  const int rows_rank = args[call.input_id()].rank;
  if (rank != (flat ? 1 : rows_rank)) {
    const char* name = kTensors[offsets].name;
    fail_shape(given, flat ? concat("one axis, as ", name, " is given")
                           : concat(rows_rank == 2 ? "[N, K]" : "[B, T, K]",
                                    ", or one axis beside ", name));
    return {};
  }
  // With the targets and both lists, the entries still have 32-bit indices.
  constexpr int64_t kMostIds = int64_t{1} << 29;
  const int64_t width = given.tensor.shape[rank - 1];
  const int64_t lists = flat ? 1 : call.shape.tokens;
  if (width < 0 || width > kMostIds || width * lists > kMostIds) {
    fail_shape(given, concat("from 0 to ", kMostIds, " ids in all"));
    return {};
  }
  total = static_cast<int>(width * lists);
  return {.ids = token_lists(given, kTensors[ids].dtypes, flat, width),
          .offsets = call[offsets],
          .width = static_cast<int>(width)};
}

void CallChecker::take_entries() {
  if (call.problem.is_sampler()) return;  // Its lists of ids are outputs.
  call.problem.support = args.has(tensor::kSupportIds);
  call.problem.scored = args.has(tensor::kScoreLogprobs) || args.has(tensor::kGradScoreLogprobs);
  call.support =
      take_id_lists(tensor::kSupportIds, tensor::kSupportOffsets, call.shape.support_ids);
  if (!call.problem.scored) return;
  require(named(tensor::kScoreIds));
  call.scored = take_id_lists(tensor::kScoreIds, tensor::kScoreOffsets, call.shape.score_ids);
  const auto like_ids = [&](tensor::Id id) {
    return token_lists(named(id), kTensors[id].dtypes, args.has(tensor::kScoreOffsets),
                       call.scored.width);
  };
  call.score_logprobs = like_ids(tensor::kScoreLogprobs);
  call.grad_score_logprobs = like_ids(tensor::kGradScoreLogprobs);
}

void CallChecker::take_wanted_statistics() {
  call.problem.extras = {.log_sum_sq_probs = args.has(tensor::kLogSumSqProbs),
                         .mean_logits = args.has(tensor::kMeanLogits),
                         .is_top1 = args.has(tensor::kIsTop1)};
  if (args.has(tensor::kEntropy) || args.has(tensor::kMeanEntropy)) need_entropy(false);
  if (args.has(tensor::kGradEntropy)) need_entropy(true);
}

void CallChecker::need_entropy(bool with_gradient) {
  Problem& problem = call.problem;
  if (!problem.support || args.transform->entropy_over != EntropyOver::kVocabulary) return;
  problem.vocabulary_entropy = true;
  problem.vocabulary_entropy_gradient |= with_gradient;
}

void CallChecker::take_logit_gradient() {
  if (!args.has(tensor::kGradLogits)) return;
  const abi::Field& logits = call[tensor::kLogits];
  const abi::Field& gradient = call[tensor::kGradLogits];
  call.problem.grad_input = true;
  call.problem.aligned = call.problem.aligned && is_aligned(gradient);
  const bool in_place = gradient.data == logits.data &&
                        gradient.sequence_stride == logits.sequence_stride &&
                        gradient.position_stride == logits.position_stride;
  if (in_place) return;
  forbid_overlap(named(tensor::kGradLogits),
                 {.name = "logits without being the same view", .tensor = args[tensor::kLogits]});
}

void CallChecker::take_head_gradients() {
  Problem& problem = call.problem;
  call.accumulate = args.accumulate;
  problem.grad_input = args.has(tensor::kGradHidden);
  problem.sums_grad_hidden = problem.sharded && problem.grad_input && args.shard->sum_grad_hidden;
  problem.grad_weight = args.has(tensor::kGradWeight);
  problem.grad_weight_fp32 =
      problem.grad_weight && args[tensor::kGradWeight].dtype == DType::kFloat32;
  problem.grad_bias = args.has(tensor::kGradBias);
  // What lies between the rows of a strided gradient is someone else's.
  const abi::Field& gradient = call[tensor::kGradWeight];
  if (problem.grad_weight && !call.accumulate &&
      gradient.position_stride == int64_t{problem.hidden} * abi::element_bytes(gradient.element)) {
    call.facts.lends_weight_gradient = true;
    call.facts.weight_gradient_offset =
        static_cast<int>(reinterpret_cast<uintptr_t>(gradient.data) % kBufferAlignment);
  }
  if (args.has(tensor::kGradientWork))
    call[tensor::kGradientWork] = vector(named(tensor::kGradientWork), kFloat32, 2);
  for (const tensor::Id written : {tensor::kGradHidden, tensor::kGradWeight}) {
    forbid_overlap(named(written), named(tensor::kHidden));
    forbid_overlap(named(written), named(tensor::kWeight));
  }
}

void CallChecker::take_saved_state() {
  // Whether a backward under a support needs any scores is not known at its forward.
  call.saved = call.problem.support ? nullptr : args.saved;
  call.problem.saved = call.saved != nullptr;
  call.facts.frozen_head = args.frozen_head;
  call.facts.has_backward = args.saved != nullptr && !call.problem.is_backward();
  call.facts.has_entropy_gradient = args.has(tensor::kGradEntropy);
  read_saved_state(call);
}

}  // namespace grpojit::head
