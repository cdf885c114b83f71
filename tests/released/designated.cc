// A C++ program of release 0.1.0 that calls every public function, with designated initialisers.
// It is compiled with today's headers.

#include <grpojit/grpojit.h>

#include <cmath>

#include "check.h"

using namespace grpojit;

#define SUCCEEDS(...)                                                          \
  if (const Status status = (__VA_ARGS__); !status.ok()) {                     \
    std::fprintf(stderr, "line %d: %s\n", __LINE__, status.message().c_str()); \
    std::exit(1);                                                              \
  }

namespace {

bool near(float got, double want) { return std::abs(got - want) < 1e-5; }

Tensor floats(float* data, std::initializer_list<int64_t> shape) {
  return {data, DType::kFloat32, shape};
}

Buffer allocate(size_t bytes) { return {std::aligned_alloc(kBufferAlignment, bytes), bytes}; }

// One token, whose logits 0 and log 3 give its id a probability of 3/4.
float one = 1, two = 2, logits[2] = {0, 1.0986123F};
int64_t token_id = 1;
const ConstTensor kLogits = floats(logits, {1, 1, 2});
const Head kHead{.hidden = floats(&one, {1, 1, 1}), .weight = floats(logits, {2, 1})};
const Tokens kTokens{.token_ids = {&token_id, DType::kInt64, {1, 1}}};
const Rollout kRollout{.advantages = floats(&two, {1})};
const Upstream kUpstream{.grad_logprobs = floats(&one, {1, 1})};
const PlanOptions kCpu{.device = Device::cpu(), .autotune = Autotune::kOff};

void check_logits(Runtime& runtime) {
  float value = 0, gradient[2] = {};
  int64_t word = -1;
  SUCCEEDS(runtime.logprobs({.logits = kLogits,
                             .tokens = kTokens,
                             .transform = {.temperature = 2, .logit_scale = 4},
                             .logprobs = floats(&value, {1, 1}),
                             .status = {&word, DType::kInt64, {1}}},
                            kCpu));
  SUCCEEDS(decode_status_word(word));
  CHECK(near(value, std::log(0.9)));
  const Tensor grad_logits = floats(gradient, {1, 1, 2});
  SUCCEEDS(runtime.logprobs_backward(
      {.logits = kLogits, .tokens = kTokens, .upstream = kUpstream, .grad_logits = grad_logits},
      kCpu));
  CHECK(near(gradient[1], 0.25));
  SUCCEEDS(runtime.scale_gradient({.gradient = grad_logits, .factor = floats(&two, {1})}, kCpu));
  CHECK(near(gradient[1], 0.5));

  GrpoLossArgs args{.logits = kLogits,
                    .tokens = kTokens,
                    .rollout = kRollout,
                    .objective = {.loss_scale = floats(&two, {1}), .num_items_in_batch = 8.0},
                    .outputs = {.loss = floats(&value, {1})},
                    .grad_logits = grad_logits};
  SUCCEEDS(runtime.grpo_loss(args, kCpu));
  CHECK(near(value, -0.5) && near(gradient[1], -0.125));
  SUCCEEDS(set_option("Loss-Type", "REINFORCE", args.objective, args.transform));
  SUCCEEDS(set_option("temperature", "0.5", args.objective, args.transform));
  SUCCEEDS(runtime.run(args, kCpu));
  CHECK(near(value, -0.5 * std::log(0.9)));
  CHECK(set_option("bta", "1", args.objective, args.transform).code() ==
        StatusCode::kInvalidArgument);
}

void check_head(Runtime& runtime) {
  float value = 0, grad_hidden = 0, grad_weight[2] = {};
  const HeadGradients gradients{.grad_hidden = floats(&grad_hidden, {1, 1, 1}),
                                .grad_weight = floats(grad_weight, {2, 1})};
  SavedState saved;
  const LinearLogprobsArgs forward{
      .head = kHead, .tokens = kTokens, .logprobs = floats(&value, {1, 1}), .saved = &saved};
  const Result<Plan> plan = runtime.plan(forward, {.workspace_limit = 1 << 26});
  SUCCEEDS(plan.status());
  CHECK(plan->route() == Route::kPortable && plan->max_tokens() == 1);
  CHECK(plan->explain().find(route_name(Route::kPortable)) != std::string::npos);
  saved.buffer = allocate(plan->saved_bytes());
  SUCCEEDS((*plan).run(forward, {.workspace = allocate(plan->workspace_bytes())}));
  CHECK(near(value, std::log(0.75)));
  SUCCEEDS(runtime.linear_logprobs_backward({.head = kHead,
                                             .tokens = kTokens,
                                             .upstream = kUpstream,
                                             .gradients = gradients,
                                             .saved = &saved},
                                            kCpu));
  CHECK(near(grad_hidden, std::log(3) / 4) && near(grad_weight[0], -0.25));

  SUCCEEDS(runtime.linear_logprobs(
      {.head = kHead, .tokens = kTokens, .entropy = floats(&value, {1, 1})}, kCpu, {}));
  CHECK(near(value, 0.56233514));
  const UserSurrogate surrogate{.source = "return gain * advantage * logprob;",
                                .parameters = {{.name = "gain", .value = 5}}};
  SUCCEEDS(runtime.linear_grpo_loss({.head = kHead,
                                     .tokens = kTokens,
                                     .rollout = kRollout,
                                     .objective = {.surrogate = surrogate},
                                     .outputs = {.loss = floats(&value, {1})},
                                     .gradients = gradients},
                                    {.route = Route::kPortableLean}));
  CHECK(near(value, 10 * std::log(0.75)) && near(grad_weight[1], 2.5));
  CHECK(runtime.counters().calls_by_route[static_cast<int>(Route::kPortableLean)] == 1);
}

void check_advantages(Runtime& runtime) {
  float rewards[4] = {1, 9, 4, 9}, advantages[2] = {};
  const GroupAdvantagesArgs args{.rewards = {rewards, DType::kFloat32, {2}, {2}},
                                 .group_size = 2,
                                 .estimator = AdvantageEstimator::kLeaveOneOut,
                                 .advantages = floats(advantages, {2})};
  SUCCEEDS(runtime.group_advantages(args, kCpu));
  CHECK(near(advantages[1], 3) && args.rewards.present() && !args.status.present());
  // The operation follows from the type of the arguments, even behind a reference.
  const ArgsRef any = args;
  CHECK(runtime.plan(any, kCpu)->route() == Route::kDirect);
}

void check_prewarming(Runtime& runtime) {
  Result<Manifest> manifest = read_manifest("recorded-manifest.json");
  const Result<PrewarmProblem> model = read_model_config("model/config.json");
  SUCCEEDS(manifest.status());
  SUCCEEDS(model.status());
  CHECK(model->vocab == 53 && model->hidden == 16 && model->dtype == DType::kFloat32);
  CHECK(manifest->problems.size() == 1 && manifest->problems[0].bias);
  int64_t reports = 0;
  const Result<Prewarm> prewarm = runtime.prewarm(
      {.problems = {*model}, .archs = {"host"}},
      {.jobs = 1, .on_progress = [&](const PrewarmProgress&, std::string_view) { ++reports; }});
  SUCCEEDS(prewarm.status());
  SUCCEEDS(prewarm->wait());
  prewarm->cancel();
  CHECK(prewarm->done() && reports > 0 && reports == prewarm->progress().total);
}

}  // namespace

int main() {
  static_assert(kMaxRank >= 3 && kMaxSurrogateParameters >= 8);
  Runtime runtime({.log = [](LogLevel level, std::string_view) { CHECK(level == LogLevel::kInfo); },
                   .no_compile = false});
  check_logits(runtime);
  check_head(runtime);
  check_advantages(runtime);
  check_prewarming(runtime);
  CHECK(cuda_device_count() >= 0 && Status(StatusCode::kInternal, "why").message() == "why");
  std::puts("passed");
}
