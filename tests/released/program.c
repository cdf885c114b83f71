/* A C program of release 0.1.0. It is compiled with that release's headers, in include/, so it
 * stands for a binary that nobody has rebuilt. */

#include <grpojit/grpojit_c.h>
#include <math.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define CHECK(holds) check((holds), #holds, __LINE__)
#define SUCCEEDS(call) check_error((call), GRPOJIT_OK, __LINE__)
#define REFUSES(call) check_error((call), GRPOJIT_INVALID_ARGUMENT, __LINE__)

/* A zeroed struct with junk behind it, which a library with a larger struct must leave alone. */
#define FENCED(Type) ((Type*)fenced(sizeof(Type)))
#define FENCE_STANDS(pointer) CHECK(fence_stands((pointer) + 1))

enum { kFenceBytes = 4096, kJunk = 0xA5 };

static void* fenced(size_t size) {
  char* memory = memset(malloc(size + kFenceBytes), kJunk, size + kFenceBytes);
  return memcpy(memset(memory, 0, size), &size, sizeof(size));
}

static int fence_stands(const void* fence) {
  const unsigned char* bytes = fence;
  return bytes[0] == kJunk && memcmp(bytes, bytes + 1, kFenceBytes - 1) == 0;
}

static void check(int holds, const char* what, int line) {
  if (holds) return;
  fprintf(stderr, "line %d: %s\n", line, what);
  exit(1);
}

static void check_error(grpojit_error* error, int32_t code, int line) {
  check(grpojit_error_code(error) == code, error ? grpojit_error_message(error) : "no error", line);
  grpojit_error_free(error);
}

static int near(float got, double want) { return fabs(got - want) < 1e-5; }

static grpojit_tensor floats(float* data, int32_t rank, int64_t last) {
  grpojit_tensor tensor = {data, GRPOJIT_FLOAT32, rank, {1, 1, 1}};
  if (rank > 0) tensor.shape[rank - 1] = last;
  return tensor;
}

static grpojit_tensor column(float* data) {
  return (grpojit_tensor){data, GRPOJIT_FLOAT32, 2, {2, 1}};
}

static grpojit_runtime* runtime;

/* One token, whose logits 0 and log 3 give its id a probability of 3/4. */
static float one = 1, two = 2, zeros[2], logits[2] = {0, 1.0986123F};
static int32_t token_id = 1;
static const double kEntropy = 0.56233514;

static grpojit_args* one_token(void) {
  grpojit_args* args = FENCED(grpojit_args);
  args->logits = floats(logits, 3, 2);
  args->hidden = floats(&one, 3, 1);
  args->weight = column(logits);
  args->bias = floats(zeros, 1, 2);
  args->token_ids = (grpojit_tensor){&token_id, GRPOJIT_INT32, 2, {1, 1}};
  args->mask = floats(&one, 2, 1);
  args->advantages = floats(&two, 1, 1);
  return args;
}

static void test_logprobs(void) {
  float logprob, entropy, gradient[2];
  int64_t status = -1;
  grpojit_args* args = one_token();
  args->logprobs = floats(&logprob, 2, 1);
  args->entropy = floats(&entropy, 2, 1);
  args->status = (grpojit_tensor){&status, GRPOJIT_INT64};
  args->grad_logprobs = floats(&two, 2, 1);
  args->grad_entropy = floats(&one, 2, 1);
  args->grad_logits = floats(gradient, 3, 2);
  SUCCEEDS(grpojit_run(runtime, GRPOJIT_LOGPROBS, args, NULL));
  SUCCEEDS(grpojit_decode_status_word(status));
  CHECK(near(logprob, log(0.75)) && near(entropy, kEntropy));
  SUCCEEDS(grpojit_run(runtime, GRPOJIT_LOGPROBS_BACKWARD, args, NULL));
  CHECK(near(gradient[1], 0.5 - 0.75 * (log(0.75) + kEntropy)));

  args->token_ids.data = &(int32_t){2};
  grpojit_error_free(grpojit_run(runtime, GRPOJIT_LOGPROBS, args, NULL));
  REFUSES(grpojit_decode_status_word(status));
  REFUSES(grpojit_run(runtime, 9999, args, NULL));
  FENCE_STANDS(args);
}

static void test_loss_on_logits(void) {
  float old = logf(0.5F), ref = logf(0.375F), half = 0.5F, three = 3;
  float loss, kl, entropy, clipped, low, high;
  grpojit_settings* settings;
  grpojit_args* args = one_token();
  SUCCEEDS(grpojit_settings_create(&settings));
  SUCCEEDS(grpojit_settings_set(settings, "Epsilon-High", "0.25"));
  SUCCEEDS(grpojit_settings_set_number(settings, "beta", 0.1));
  REFUSES(grpojit_settings_set(settings, "temprature", "1"));
  args->settings = settings;
  args->old_logprobs = floats(&old, 2, 1);
  args->ref_logprobs = floats(&ref, 2, 1);
  args->importance_weights = floats(&half, 1, 1);
  args->loss_scale = floats(&three, 0, 1);
  args->num_items_in_batch = floats(&two, 0, 1);
  args->loss = floats(&loss, 0, 1);
  args->kl = floats(&kl, 0, 1);
  args->mean_entropy = floats(&entropy, 0, 1);
  args->clip_ratio = floats(&clipped, 0, 1);
  args->clip_ratio_low = floats(&low, 0, 1);
  args->clip_ratio_high = floats(&high, 0, 1);
  SUCCEEDS(grpojit_run(runtime, GRPOJIT_GRPO_LOSS, args, NULL));
  CHECK(near(kl, log(2) - 0.5) && near(loss, 1.5 * (-1.25 + 0.1 * kl)));
  CHECK(near(entropy, kEntropy) && clipped == 1 && low == 0 && high == 1);

  args->token_weights = floats(&two, 2, 1);
  SUCCEEDS(grpojit_run(runtime, GRPOJIT_GRPO_LOSS, args, NULL));
  CHECK(near(loss, 6 * (-1.25 + 0.1 * kl)));
  grpojit_settings_destroy(settings);
}

static void test_linear_loss_with_a_surrogate(void) {
  float loss, grad_weight[2] = {1, 1}, grad_bias[2] = {0, 0};
  grpojit_settings* settings;
  grpojit_args* args = one_token();
  SUCCEEDS(grpojit_settings_create(&settings));
  SUCCEEDS(grpojit_settings_set_surrogate(settings, "return gain * advantage * logprob;"));
  SUCCEEDS(grpojit_settings_set_parameter(settings, "gain", 5));
  args->settings = settings;
  args->loss = floats(&loss, 0, 1);
  args->grad_weight = column(grad_weight);
  args->grad_bias = floats(grad_bias, 1, 2);
  args->accumulate = 1;
  SUCCEEDS(grpojit_run(runtime, GRPOJIT_LINEAR_GRPO_LOSS, args, NULL));
  CHECK(near(loss, 10 * log(0.75)) && near(grad_weight[1], 3.5) && near(grad_bias[0], -2.5));

  args->gradient = args->grad_bias;
  args->factor = floats(&two, 0, 1);
  SUCCEEDS(grpojit_run(runtime, GRPOJIT_SCALE_GRADIENT, args, NULL));
  CHECK(near(grad_bias[0], -5));
  grpojit_settings_destroy(settings);
}

static void test_plan_and_saved_state(void) {
  float logprob, gradient;
  grpojit_plan* plan;
  grpojit_plan_info* info = FENCED(grpojit_plan_info);
  grpojit_call_options* options = FENCED(grpojit_call_options);
  grpojit_saved_state saved = {0};
  grpojit_args* args = one_token();
  args->logprobs = floats(&logprob, 2, 1);
  args->grad_logprobs = floats(&one, 2, 1);
  args->grad_hidden = floats(&gradient, 3, 1);
  args->saved = &saved;
  options->device_kind = GRPOJIT_CPU;
  options->workspace_limit = 1 << 26;
  options->route = GRPOJIT_ROUTE_PORTABLE;
  options->autotune = GRPOJIT_AUTOTUNE_OFF;
  SUCCEEDS(grpojit_plan_create(runtime, GRPOJIT_LINEAR_LOGPROBS, args, options, &plan));
  SUCCEEDS(grpojit_plan_describe(plan, info));
  FENCE_STANDS(info);
  CHECK(info->struct_size == sizeof(*info) && info->route == GRPOJIT_ROUTE_PORTABLE);
  CHECK(info->max_tokens == 1 && strstr(info->explanation, "portable") != NULL);
  check_error(grpojit_plan_run(plan, args, options), GRPOJIT_RESOURCE_EXHAUSTED, __LINE__);

  saved.data = aligned_alloc(256, saved.bytes = info->saved_bytes);
  options->workspace = aligned_alloc(256, options->workspace_bytes = info->workspace_bytes);
  SUCCEEDS(grpojit_plan_run(plan, args, options));
  SUCCEEDS(grpojit_run(runtime, GRPOJIT_LINEAR_LOGPROBS_BACKWARD, args, NULL));
  CHECK(near(logprob, log(0.75)) && near(gradient, log(3) / 4));
  grpojit_plan_destroy(plan);
}

static pthread_barrier_t both_ranks;
static float* offered[2];

static int32_t sum_over_two_threads(void* rank, float* data, size_t count, void* stream) {
  offered[*(int32_t*)rank] = data;
  pthread_barrier_wait(&both_ranks);
  for (size_t i = 0; i < count && data == offered[0]; ++i) offered[1][i] = data[i] += offered[1][i];
  pthread_barrier_wait(&both_ranks);
  return stream != NULL;
}

/* Each rank holds the same two logits, which halves the probability. */
static void* run_rank(void* rank) {
  float logprob;
  grpojit_args* args = one_token();
  args->logprobs = floats(&logprob, 2, 1);
  args->ranks = 2;
  args->rank = *(int32_t*)rank;
  args->vocab_offset = 2 * args->rank;
  args->vocab_size = 4;
  args->all_reduce = sum_over_two_threads;
  args->all_reduce_context = rank;
  SUCCEEDS(grpojit_run(runtime, GRPOJIT_LOGPROBS, args, NULL));
  CHECK(near(logprob, log(0.375)));
  return NULL;
}

static void test_shards(void) {
  int32_t ranks[2] = {0, 1};
  pthread_t second;
  pthread_barrier_init(&both_ranks, NULL, 2);
  pthread_create(&second, NULL, run_rank, &ranks[1]);
  run_rank(&ranks[0]);
  pthread_join(second, NULL);
}

static void test_advantages(void) {
  float rewards[4] = {1, 9, 4, 9}, advantages[2];
  int64_t offsets[2] = {0, 2};
  grpojit_settings* settings;
  grpojit_args* args = FENCED(grpojit_args);
  SUCCEEDS(grpojit_settings_create(&settings));
  SUCCEEDS(grpojit_settings_set(settings, "advantage_estimator", "dr_grpo"));
  args->settings = settings;
  args->rewards = (grpojit_tensor){rewards, GRPOJIT_FLOAT32, 1, {2}, {2}, 1};
  args->group_offsets = (grpojit_tensor){offsets, GRPOJIT_INT64, 1, {2}};
  args->advantages = floats(advantages, 1, 2);
  SUCCEEDS(grpojit_run(runtime, GRPOJIT_GROUP_ADVANTAGES, args, NULL));
  CHECK(near(advantages[0], -1.5) && near(advantages[1], 1.5));

  args->group_offsets = (grpojit_tensor){0};
  SUCCEEDS(grpojit_settings_set(settings, "advantage_estimator", "grpo"));
  SUCCEEDS(grpojit_settings_set_number(settings, "group_size", 2));
  SUCCEEDS(grpojit_settings_set_number(settings, "advantage_epsilon", 1));
  SUCCEEDS(grpojit_run(runtime, GRPOJIT_GROUP_ADVANTAGES, args, NULL));
  CHECK(near(advantages[1], 1.5 / (sqrt(4.5) + 1)));
  grpojit_settings_destroy(settings);
}

static void test_prewarm(void) {
  grpojit_manifest* manifest;
  grpojit_prewarm* prewarm;
  grpojit_prewarm_progress* progress = FENCED(grpojit_prewarm_progress);
  SUCCEEDS(grpojit_manifest_create(&manifest));
  SUCCEEDS(grpojit_manifest_add_arch(manifest, "host"));
  SUCCEEDS(grpojit_manifest_add_file(manifest, "recorded-manifest.json"));
  SUCCEEDS(grpojit_manifest_add_model(manifest, "model", -1, NULL));
  SUCCEEDS(grpojit_manifest_add_problem(manifest, 2, 0, GRPOJIT_FLOAT32, 0, NULL));
  SUCCEEDS(grpojit_prewarm_start(runtime, manifest, 1, &prewarm));
  grpojit_manifest_destroy(manifest);
  SUCCEEDS(grpojit_prewarm_wait(prewarm));
  grpojit_prewarm_cancel(prewarm);
  SUCCEEDS(grpojit_prewarm_poll(prewarm, progress));
  FENCE_STANDS(progress);
  CHECK(progress->done && progress->cached > 0 && progress->failed == 0);
  CHECK(progress->compiled + progress->cached == progress->total);
  grpojit_prewarm_destroy(prewarm);
}

static void count_warnings(void* count, int32_t level, const char* message) {
  if (level == GRPOJIT_LOG_WARNING) *(int*)count += puts(message) >= 0;
}

int main(void) {
  int warnings = 0;
  grpojit_counters* counters = FENCED(grpojit_counters);
  grpojit_runtime_options* options = FENCED(grpojit_runtime_options);
  options->no_compile = -1;
  options->log = count_warnings;
  options->log_context = &warnings;
  SUCCEEDS(grpojit_runtime_create(options, &runtime));
  test_logprobs();
  test_loss_on_logits();
  test_linear_loss_with_a_surrogate();
  test_plan_and_saved_state();
  test_shards();
  test_advantages();
  test_prewarm();
  SUCCEEDS(grpojit_runtime_counters(runtime, counters));
  FENCE_STANDS(counters);
  CHECK(counters->compiles + counters->disk_hits > 0 && warnings == 0);
  CHECK(counters->calls_by_route[GRPOJIT_ROUTE_PORTABLE] >= 3);
  CHECK(strlen(grpojit_version()) > 0 && grpojit_cuda_device_count() >= 0);
  grpojit_runtime_destroy(runtime);
  puts("passed");
}
