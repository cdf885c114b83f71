/* The C ABI, from C, through the shared library alone. */

#include <grpojit/grpojit_c.h>
#include <grpojit/prefix_tree_c.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static int failures = 0;

#define CHECK(holds) check((holds), #holds, __LINE__)
#define SUCCEEDS(call) check_error((call), GRPOJIT_OK, "", __LINE__)
#define REFUSES(call, cause) check_error((call), GRPOJIT_INVALID_ARGUMENT, (cause), __LINE__)

static void check(int holds, const char* what, int line) {
  if (holds) return;
  fprintf(stderr, "line %d: %s\n", line, what);
  ++failures;
}

static void check_error(grpojit_error* error, int32_t code, const char* cause, int line) {
  const char* message = grpojit_error_message(error);
  check(grpojit_error_code(error) == code && strstr(message, cause) != NULL,
        error != NULL ? message : "no error", line);
  grpojit_error_free(error);
}

static int near(float got, double want) { return fabs(got - want) < 1e-5; }

static grpojit_tensor floats(float* data, int32_t rank, int64_t first, int64_t second,
                             int64_t third) {
  const grpojit_tensor tensor = {data, GRPOJIT_FLOAT32, rank, {first, second, third}};
  return tensor;
}

/* One token, whose logits 0 and log 3 give the second id a probability of 3/4. */
static float hidden[1] = {1};
static float weight[2] = {0, 1.0986123F};
static float advantage = 2;
static int32_t token_id = 1;

static grpojit_args one_token(void) {
  grpojit_args args = {sizeof(args)};
  const grpojit_tensor ids = {&token_id, GRPOJIT_INT32, 2, {1, 1}};
  args.logits = floats(weight, 3, 1, 1, 2);
  args.hidden = floats(hidden, 3, 1, 1, 1);
  args.weight = floats(weight, 2, 2, 1, 0);
  args.token_ids = ids;
  args.advantages = floats(&advantage, 1, 1, 0, 0);
  return args;
}

static void test_losses(grpojit_runtime* runtime) {
  float loss = 0;
  float scale = 3;
  float gradient[2] = {0};
  grpojit_settings* settings = NULL;
  grpojit_args args = one_token();
  args.loss = floats(&loss, 0, 0, 0, 0);
  args.grad_logits = floats(gradient, 3, 1, 1, 2);
  SUCCEEDS(grpojit_run(runtime, GRPOJIT_GRPO_LOSS, &args, NULL));
  CHECK(near(loss, -2) && near(gradient[0], 0.5) && near(gradient[1], -0.5));

  args.gradient = args.grad_logits;
  args.factor = floats(&scale, 0, 0, 0, 0);
  SUCCEEDS(grpojit_run(runtime, GRPOJIT_SCALE_GRADIENT, &args, NULL));
  CHECK(near(gradient[0], 1.5));

  SUCCEEDS(grpojit_settings_create(&settings));
  SUCCEEDS(grpojit_settings_set_surrogate(settings, "return gain * advantage * logprob;"));
  SUCCEEDS(grpojit_settings_set_parameter(settings, "gain", 1));
  SUCCEEDS(grpojit_settings_set_parameter(settings, "gain", 5));
  args.settings = settings;
  args.loss_scale = args.factor;
  args.grad_weight = floats(gradient, 2, 2, 1, 0);
  SUCCEEDS(grpojit_run(runtime, GRPOJIT_LINEAR_GRPO_LOSS, &args, NULL));
  CHECK(near(loss, 30 * log(0.75)) && near(gradient[1], 7.5));
  grpojit_settings_destroy(settings);
}

static void test_plan_and_saved_state(grpojit_runtime* runtime) {
  float logprob = 0;
  float upstream = 1;
  float gradient = 0;
  grpojit_plan* plan = NULL;
  grpojit_plan_info info = {sizeof(info)};
  grpojit_call_options options = {sizeof(options)};
  grpojit_saved_state saved = {0};
  grpojit_args args = one_token();
  args.logprobs = floats(&logprob, 2, 1, 1, 0);
  args.grad_logprobs = floats(&upstream, 2, 1, 1, 0);
  args.grad_hidden = floats(&gradient, 3, 1, 1, 1);
  args.saved = &saved;
  SUCCEEDS(grpojit_plan_create(runtime, GRPOJIT_LINEAR_LOGPROBS, &args, &options, &plan));
  SUCCEEDS(grpojit_plan_describe(plan, &info));
  CHECK(info.route == GRPOJIT_ROUTE_PORTABLE && info.max_tokens == 1 &&
        strstr(info.explanation, "portable") != NULL);
  CHECK(info.workspace_limit == (size_t)1 << 30);
  /* An earlier release's struct is written only as far as it goes. */
  grpojit_plan_info earlier = {offsetof(grpojit_plan_info, workspace_limit), .workspace_limit = 7};
  SUCCEEDS(grpojit_plan_describe(plan, &earlier));
  CHECK(earlier.max_tokens == 1 && earlier.workspace_limit == 7);
  grpojit_saved_bound bound = {sizeof(bound)};
  SUCCEEDS(grpojit_saved_state_bound(runtime, GRPOJIT_LINEAR_LOGPROBS, &args, &options, &bound));
  CHECK(bound.min_tokens <= 1 && bound.max_tokens >= 1 &&
        bound.fixed_bytes + bound.bytes_per_token >= info.saved_bytes);
  CHECK(strstr(grpojit_schema(), "\"linear_grpo_loss\"") != NULL);
  check_error(grpojit_plan_run(plan, &args, &options), GRPOJIT_RESOURCE_EXHAUSTED, "workspace",
              __LINE__);

  saved.data = aligned_alloc(256, saved.bytes = info.saved_bytes);
  options.workspace = aligned_alloc(256, options.workspace_bytes = info.workspace_bytes);
  SUCCEEDS(grpojit_plan_run(plan, &args, &options));
  SUCCEEDS(grpojit_run(runtime, GRPOJIT_LINEAR_LOGPROBS_BACKWARD, &args, NULL));
  CHECK(near(logprob, log(0.75)) && near(gradient, log(3) / 4));
  free(saved.data);
  free(options.workspace);
  grpojit_plan_destroy(plan);
}

/* Stands for a second rank whose shard is a copy of the first's, without the target. */
static int32_t add_twin(void* calls, float* data, size_t count, void* stream) {
  memcpy(data + count / 2, data, count / 2 * sizeof(float));
  data[count - 1] = 1;
  ++*(int*)calls;
  return stream != NULL;
}

static void test_shard(grpojit_runtime* runtime) {
  int calls = 0;
  float logprob = 0;
  grpojit_args args = one_token();
  args.logprobs = floats(&logprob, 2, 1, 1, 0);
  args.ranks = 2;
  args.vocab_size = 4;
  args.all_reduce = add_twin;
  args.all_reduce_context = &calls;
  SUCCEEDS(grpojit_run(runtime, GRPOJIT_LOGPROBS, &args, NULL));
  CHECK(calls == 1 && near(logprob, log(0.375)));
}

static void test_advantages(grpojit_runtime* runtime) {
  float rewards[4] = {1, 9, 4, 9};
  float advantages[2] = {0};
  grpojit_settings* settings = NULL;
  grpojit_args args = {sizeof(args)};
  SUCCEEDS(grpojit_settings_create(&settings));
  SUCCEEDS(grpojit_settings_set(settings, "advantage_estimator", "dr_grpo"));
  SUCCEEDS(grpojit_settings_set_number(settings, "group_size", 2));
  REFUSES(grpojit_settings_set(settings, "temprature", "1"), "did you mean 'temperature'");
  args.settings = settings;
  args.rewards = floats(rewards, 1, 2, 0, 0);
  args.rewards.strides[0] = 2;
  args.rewards.has_strides = 1;
  args.advantages = floats(advantages, 1, 2, 0, 0);
  SUCCEEDS(grpojit_run(runtime, GRPOJIT_GROUP_ADVANTAGES, &args, NULL));
  CHECK(near(advantages[0], -1.5) && near(advantages[1], 1.5));
  grpojit_settings_destroy(settings);
}

/* A chain of three tokens with equal scores, of which each sees at most two. */
static void test_tree_attention(grpojit_runtime* runtime) {
  int32_t ends[3] = {3, 3, 3};
  float zeros[3] = {0};
  float values[3] = {2, 4, 8};
  float results[5][3] = {{0}};
  const int64_t words = grpojit_tree_index_size(3);
  const grpojit_tensor tree = {ends, GRPOJIT_INT32, 1, {3}};
  const grpojit_tensor index = {calloc(words, sizeof(int32_t)), GRPOJIT_INT32, 1, {words}};
  grpojit_settings* settings = NULL;
  grpojit_args args = {sizeof(args)};
  SUCCEEDS(grpojit_settings_create(&settings));
  SUCCEEDS(grpojit_settings_set_number(settings, "attention_window", 2));
  args.settings = settings;
  args.subtree_ends = tree;
  args.tree_index = index;
  args.q = args.k = floats(zeros, 3, 3, 1, 1);
  args.v = args.grad_output = floats(values, 3, 3, 1, 1);
  args.output = floats(results[0], 3, 3, 1, 1);
  args.log_sum_exp = floats(results[1], 2, 1, 3, 0);
  args.grad_q = floats(results[2], 3, 3, 1, 1);
  args.grad_k = floats(results[3], 3, 3, 1, 1);
  args.grad_v = floats(results[4], 3, 3, 1, 1);
  SUCCEEDS(grpojit_run(runtime, GRPOJIT_INDEX_TREE, &args, NULL));
  SUCCEEDS(grpojit_run(runtime, GRPOJIT_TREE_ATTENTION, &args, NULL));
  SUCCEEDS(grpojit_run(runtime, GRPOJIT_TREE_ATTENTION_BACKWARD, &args, NULL));
  CHECK(near(results[0][2], 6) && near(results[1][2], log(2)) && near(results[4][1], 6));
  grpojit_settings_destroy(settings);
  free(index.data);
}

/* The student gives (1/2, 1/2), and the teacher (1/4, 3/4) once its logits are doubled. */
static void test_divergence(grpojit_runtime* runtime) {
  float logits[2] = {0, 0};
  float teacher[2] = {0, logf(3) / 2};
  float upstream = 2;
  float results[3] = {0};
  grpojit_settings* settings = NULL;
  grpojit_args args = {sizeof(args)};
  SUCCEEDS(grpojit_settings_create(&settings));
  SUCCEEDS(grpojit_settings_set(settings, "divergence_kind", "reverse_kl"));
  SUCCEEDS(grpojit_settings_set_number(settings, "teacher_logit_scale", 2));
  args.settings = settings;
  args.logits = floats(logits, 2, 1, 2, 0);
  args.teacher_logits = floats(teacher, 2, 1, 2, 0);
  args.divergence = floats(results, 1, 1, 0, 0);
  args.grad_divergence = floats(&upstream, 1, 1, 0, 0);
  args.grad_logits = floats(results + 1, 2, 1, 2, 0);
  SUCCEEDS(grpojit_run(runtime, GRPOJIT_DIVERGENCE, &args, NULL));
  SUCCEEDS(grpojit_run(runtime, GRPOJIT_DIVERGENCE_BACKWARD, &args, NULL));
  CHECK(near(results[0], log(4.0 / 3) / 2) && near(results[1], log(3) / 2));
  grpojit_settings_destroy(settings);
}

static void test_refusals(grpojit_runtime* runtime) {
  struct {
    grpojit_args args;
    int64_t added_later;
  } later = {one_token(), 0};
  grpojit_args args = one_token();
  later.args.struct_size = sizeof(later);
  SUCCEEDS(grpojit_run(runtime, GRPOJIT_LOGPROBS, &later.args, NULL));
  later.added_later = 1;
  REFUSES(grpojit_run(runtime, GRPOJIT_LOGPROBS, &later.args, NULL), "does not have");
  REFUSES(grpojit_run(NULL, GRPOJIT_LOGPROBS, &args, NULL), "runtime is NULL");
  REFUSES(grpojit_run(runtime, 99, &args, NULL), "operation is 99");
  args.logits.rank = -7;
  REFUSES(grpojit_run(runtime, GRPOJIT_LOGPROBS, &args, NULL), "logits has more than 3 axes");
  args.struct_size = 0;
  REFUSES(grpojit_run(runtime, GRPOJIT_LOGPROBS, &args, NULL), "struct_size");
  SUCCEEDS(grpojit_decode_status_word(0));
  REFUSES(grpojit_decode_status_word(((int64_t)1 << 32) + 5), "5");
}

static void test_prewarm(grpojit_runtime* runtime) {
  grpojit_manifest* manifest = NULL;
  grpojit_prewarm* prewarm = NULL;
  grpojit_prewarm_progress progress = {sizeof(progress)};
  SUCCEEDS(grpojit_manifest_create(&manifest));
  REFUSES(grpojit_manifest_add_arch(manifest, "sm_1"), "sm_1");
  REFUSES(grpojit_manifest_add_file(manifest, "absent.json"), "absent.json");
  REFUSES(grpojit_manifest_add_model(manifest, "absent", -1, NULL), "absent");
  SUCCEEDS(grpojit_manifest_add_arch(manifest, "host"));
  SUCCEEDS(grpojit_manifest_add_problem(manifest, 2, 0, GRPOJIT_FLOAT32, 0, NULL));
  SUCCEEDS(grpojit_prewarm_start(runtime, manifest, 0, &prewarm));
  grpojit_manifest_destroy(manifest);
  SUCCEEDS(grpojit_prewarm_wait(prewarm));
  grpojit_prewarm_cancel(prewarm);
  SUCCEEDS(grpojit_prewarm_poll(prewarm, &progress));
  CHECK(progress.done && progress.cached > 0 &&
        progress.compiled + progress.cached == progress.total);
  grpojit_prewarm_destroy(prewarm);
}

static void test_prefix_tree(void) {
  int32_t ids[6] = {5, 6, 7, 5, 8, 0};
  uint8_t live[6] = {1, 1, 1, 1, 1, 0};
  const grpojit_tensor input_ids = {ids, GRPOJIT_INT32, 2, {2, 3}};
  const grpojit_tensor mask = {live, GRPOJIT_BOOL, 2, {2, 3}};
  const grpojit_tensor absent = {0};
  int64_t tokens[4];
  int64_t rows[6];
  int32_t ends[4];
  int32_t of_sequence[2];
  int32_t count = 0;
  grpojit_prefix_tree* tree = NULL;
  REFUSES(grpojit_prefix_tree_create(NULL, &mask, NULL, NULL, &tree), "input_ids is missing");
  REFUSES(grpojit_prefix_tree_read(tree, tokens, NULL, ends, rows), "tree is NULL");
  SUCCEEDS(grpojit_prefix_tree_create(&input_ids, &mask, &absent, NULL, &tree));
  CHECK(grpojit_prefix_tree_size(tree) == 4);
  SUCCEEDS(grpojit_prefix_tree_read(tree, tokens, NULL, ends, rows));
  CHECK(memcmp(tokens, (int64_t[]){5, 6, 7, 8}, sizeof(tokens)) == 0);
  CHECK(memcmp(ends, (int32_t[]){4, 3, 3, 4}, sizeof(ends)) == 0);
  CHECK(memcmp(rows, (int64_t[]){0, 1, 2, 0, 3, -1}, sizeof(rows)) == 0);
  SUCCEEDS(grpojit_prefix_tree_micro_batches(tree, 3, 1, NULL, 0, of_sequence, &count));
  CHECK(count == 2 && of_sequence[0] == 0 && of_sequence[1] == 1);
  REFUSES(grpojit_prefix_tree_micro_batches(tree, 2, 1, NULL, 0, of_sequence, &count),
          "sequence 0 has 3 tokens");
  REFUSES(grpojit_prefix_tree_micro_batches(tree, 3, 1, NULL, 0, NULL, &count), "of_sequence");
  grpojit_prefix_tree_destroy(tree);
}

static void count_compiles(void* count, int32_t level, const char* message) {
  *(int64_t*)count += level == GRPOJIT_LOG_INFO && strncmp(message, "compiled", 8) == 0;
}

int main(void) {
  int64_t logged = 0;
  grpojit_runtime* runtime = NULL;
  grpojit_counters counters = {sizeof(counters)};
  grpojit_runtime_options options = {sizeof(options), ""};
  options.log = count_compiles;
  options.log_context = &logged;
  SUCCEEDS(grpojit_runtime_create(&options, &runtime));
  test_losses(runtime);
  test_plan_and_saved_state(runtime);
  test_shard(runtime);
  test_advantages(runtime);
  test_tree_attention(runtime);
  test_divergence(runtime);
  test_refusals(runtime);
  test_prewarm(runtime);
  test_prefix_tree();
  SUCCEEDS(grpojit_runtime_counters(runtime, &counters));
  CHECK(counters.compiles == logged && counters.calls_by_route[GRPOJIT_ROUTE_PORTABLE] > 0);
  CHECK(strlen(grpojit_version()) > 0 && grpojit_cuda_device_count() >= 0);
  grpojit_runtime_destroy(runtime);
  return failures != 0;
}
