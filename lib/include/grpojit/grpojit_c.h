/* The C ABI. It mirrors the C++ headers, which document each field.
 *
 * A function that can fail returns an error, or NULL on success; the caller frees the error. A
 * struct starts with its size, so that it can gain fields at its end. Zero it, and set
 * `struct_size` to its sizeof: zero is the default of every field. A program then runs with a later
 * library, and with an earlier one as long as it leaves the fields which that lacks at zero. */
#pragma once

#include <stddef.h>
#include <stdint.h>

#include "grpojit/export.h"

/* NOLINTBEGIN(readability-identifier-naming): these are C's names. */
#ifdef __cplusplus
extern "C" {
#endif

GRPOJIT_API const char* grpojit_version(void);
GRPOJIT_API int32_t grpojit_cuda_device_count(void);
/* For bindings: JSON that lists this library's struct layouts, enums, tensors, settings, metrics
 * and operations. It lives as long as the process. NULL only if memory runs out. Its keys hold:
 *   structs     the `size` of each struct, and the offsets of its `fields`
 *   enums       the names of the dtypes, routes and autotune modes, by value
 *   tensors     each one's `role`, `shape` and `dtypes`, and the input that an output is `like`
 *   settings    each one's `group`, `type`, `default`, `choices`, and what of it is `compiled` in
 *   metrics     each one's name, and the settings or tensors that it `needs`
 *   operations  each one's `value`, `tensors`, `outputs`, `required` tensors and `setting_groups`
 */
GRPOJIT_API const char* grpojit_schema(void);

/* Errors. */

enum {
  GRPOJIT_OK = 0,
  GRPOJIT_INVALID_ARGUMENT = 1,
  GRPOJIT_RESOURCE_EXHAUSTED = 2,
  GRPOJIT_UNAVAILABLE = 3,
  GRPOJIT_INTERNAL = 4
};

typedef struct grpojit_error grpojit_error;

/* All three take NULL. The message lives as long as the error. */
GRPOJIT_API int32_t grpojit_error_code(const grpojit_error* error);
GRPOJIT_API const char* grpojit_error_message(const grpojit_error* error);
GRPOJIT_API void grpojit_error_free(grpojit_error* error);
GRPOJIT_API grpojit_error* grpojit_decode_status_word(int64_t word);

/* Settings: of the loss, the logits and the advantages. Calls on many threads may read one. */

typedef struct grpojit_settings grpojit_settings;

GRPOJIT_API grpojit_error* grpojit_settings_create(grpojit_settings** settings);
GRPOJIT_API void grpojit_settings_destroy(grpojit_settings* settings);
/* Takes the names of docs/objectives.md, and group_size, advantage_estimator, advantage_epsilon,
 * top_k, top_p, min_p, attention_scale, attention_window, attention_softcap,
 * attention_deterministic, divergence_kind, jsd_beta, teacher_logit_scale and
 * teacher_logit_softcap. A temperature of 0 is for the samplers alone. */
GRPOJIT_API grpojit_error* grpojit_settings_set(grpojit_settings* settings, const char* name,
                                                const char* value);
GRPOJIT_API grpojit_error* grpojit_settings_set_number(grpojit_settings* settings, const char* name,
                                                       double value);
/* Replaces the surrogate and drops its parameters. NULL restores that of `loss_type`. */
GRPOJIT_API grpojit_error* grpojit_settings_set_surrogate(grpojit_settings* settings,
                                                          const char* source);
/* Adds or changes a parameter of the surrogate. */
GRPOJIT_API grpojit_error* grpojit_settings_set_parameter(grpojit_settings* settings,
                                                          const char* name, double value);

/* Arguments. */

enum {
  GRPOJIT_FLOAT32 = 0,
  GRPOJIT_BFLOAT16 = 1,
  GRPOJIT_FLOAT16 = 2,
  GRPOJIT_FLOAT64 = 3,
  GRPOJIT_BOOL = 4,
  GRPOJIT_UINT8 = 5,
  GRPOJIT_INT8 = 6,
  GRPOJIT_INT16 = 7,
  GRPOJIT_INT32 = 8,
  GRPOJIT_INT64 = 9
};

/* In a token's `support_ids`, it stands for every id. */
enum { GRPOJIT_WHOLE_VOCABULARY = 0x7fffffff };

/* With no data and rank 0, it is absent. This struct will never grow. */
typedef struct {
  void* data;
  int32_t dtype;
  int32_t rank;
  int64_t shape[3];
  int64_t strides[3];  /* In elements. */
  int64_t has_strides; /* Without them, it is contiguous. */
} grpojit_tensor;

/* The caller sets `data` and `bytes`, and zeroes the rest before the forward. It will never grow.
 */
typedef struct {
  void* data;
  size_t bytes;
  uint64_t contents[4];
} grpojit_saved_state;

/* Returns 0 on success. */
typedef int32_t (*grpojit_all_reduce)(void* context, float* data, size_t count, void* stream);

enum {
  GRPOJIT_LOGPROBS = 0,
  GRPOJIT_LOGPROBS_BACKWARD = 1,
  GRPOJIT_GRPO_LOSS = 2,
  GRPOJIT_LINEAR_LOGPROBS = 3,
  GRPOJIT_LINEAR_LOGPROBS_BACKWARD = 4,
  GRPOJIT_LINEAR_GRPO_LOSS = 5,
  GRPOJIT_GROUP_ADVANTAGES = 6,
  GRPOJIT_SCALE_GRADIENT = 7,
  GRPOJIT_SAMPLE = 8,
  GRPOJIT_LINEAR_SAMPLE = 9,
  GRPOJIT_INDEX_TREE = 10,
  GRPOJIT_TREE_ATTENTION = 11,
  GRPOJIT_TREE_ATTENTION_BACKWARD = 12,
  GRPOJIT_DIVERGENCE = 13,
  GRPOJIT_DIVERGENCE_BACKWARD = 14,
  GRPOJIT_LINEAR_DIVERGENCE = 15,
  GRPOJIT_LINEAR_DIVERGENCE_BACKWARD = 16,
  GRPOJIT_LINEAR_DIVERGENCE_LOSS = 17
};

GRPOJIT_API int64_t grpojit_tree_index_size(int64_t tokens);

/* The arguments of any operation. Each reads the fields that its C++ struct has, and no other, so
 * one of these can serve a forward and its backward. */
typedef struct {
  size_t struct_size;
  const grpojit_settings* settings;

  grpojit_tensor logits, hidden, weight, bias;
  grpojit_tensor token_ids, mask, cu_seqlens;
  grpojit_tensor advantages; /* An output of GRPOJIT_GROUP_ADVANTAGES. */
  grpojit_tensor old_logprobs, ref_logprobs, importance_weights, sampling_logprobs, token_weights;
  /* On the device, in place of the settings of these names. */
  grpojit_tensor loss_scale, num_items_in_batch, num_sequences;
  grpojit_tensor grad_logprobs, grad_entropy;
  grpojit_tensor rewards, group_offsets;
  grpojit_tensor gradient, factor;

  grpojit_tensor logprobs, entropy;
  grpojit_tensor loss, kl, mean_entropy, clip_ratio, clip_ratio_low, clip_ratio_high;
  grpojit_tensor grad_logits, grad_hidden, grad_weight, grad_bias;
  grpojit_tensor status;

  grpojit_saved_state* saved;
  int64_t max_seqlen;
  int32_t accumulate;

  /* A shard of the vocabulary. */
  int32_t keep_grad_hidden_local;
  int32_t ranks, rank;
  int64_t vocab_offset, vocab_size;
  grpojit_all_reduce all_reduce;
  void* all_reduce_context;

  grpojit_tensor support_ids, support_offsets, score_ids, score_offsets, temperature;
  grpojit_tensor grad_score_logprobs;
  grpojit_tensor log_sum_sq_probs, mean_logits, is_top1, score_logprobs;
  grpojit_tensor surrogate_input;
  grpojit_tensor approx_kl, sampler_kl, sampler_cut_ratio;
  grpojit_tensor least_sampler_ratio, mean_sampler_ratio, greatest_sampler_ratio;
  int64_t frozen_head;

  /* The samplers also write token_ids and support_ids. */
  grpojit_tensor seeds, positions, top_k, top_p, min_p, allowed;
  grpojit_tensor support_sizes, top_ids, top_logprobs;

  grpojit_tensor gradient_work;

  grpojit_tensor subtree_ends, tree_index;
  grpojit_tensor q, k, v, sinks, output, log_sum_exp;
  grpojit_tensor grad_output, grad_q, grad_k, grad_v, grad_sinks;

  grpojit_tensor teacher_logits, teacher_hidden, teacher_weight, teacher_bias;
  grpojit_tensor divergence, grad_divergence, mean_divergence;
} grpojit_args;

enum { GRPOJIT_CPU = 0, GRPOJIT_CUDA = 1 };
enum {
  GRPOJIT_ROUTE_AUTO = 0,
  GRPOJIT_ROUTE_DIRECT = 1,
  GRPOJIT_ROUTE_FUSED = 2,
  GRPOJIT_ROUTE_LEAN = 3,
  GRPOJIT_ROUTE_PORTABLE = 4,
  GRPOJIT_ROUTE_PORTABLE_LEAN = 5,
  GRPOJIT_ROUTE_SPARSE = 6
};
enum {
  GRPOJIT_AUTOTUNE_DEFAULT = 0,
  GRPOJIT_AUTOTUNE_ON = 1,
  GRPOJIT_AUTOTUNE_CACHED = 2,
  GRPOJIT_AUTOTUNE_OFF = 3,
  GRPOJIT_AUTOTUNE_BACKGROUND = 4
};

/* Where and how a call runs. A plan's run reads only the stream and the workspace. */
typedef struct {
  size_t struct_size;
  int32_t device_kind, device_index;
  void* stream;
  void* workspace;
  size_t workspace_bytes;
  size_t workspace_limit;
  int32_t route;
  int32_t autotune;
  int64_t allow_tf32;
} grpojit_call_options;

/* The runtime. */

enum { GRPOJIT_LOG_INFO = 0, GRPOJIT_LOG_WARNING = 1 };

/* What is zero or NULL comes from the environment. */
typedef struct {
  size_t struct_size;
  const char* cache_dir;            /* "" keeps kernels in memory only. */
  const char* read_only_cache_dirs; /* Separated by colons. */
  const char* record_manifest;
  size_t cache_size_limit;
  double autotune_seconds;
  int32_t autotune;
  int32_t no_compile; /* 1 forbids compiling, and -1 allows it. */
  int64_t trust_shared_cache;
  void (*log)(void* context, int32_t level, const char* message);
  void* log_context;
} grpojit_runtime_options;

typedef struct {
  size_t struct_size;
  int64_t compiles, disk_hits, memory_hits, tunings, tuning_hits;
  double compile_seconds, tuning_seconds;
  int64_t calls_by_route[16];
} grpojit_counters;

typedef struct grpojit_runtime grpojit_runtime;

/* `options` may be NULL, here and below. So may whatever is destroyed. */
GRPOJIT_API grpojit_error* grpojit_runtime_create(const grpojit_runtime_options* options,
                                                  grpojit_runtime** runtime);
GRPOJIT_API void grpojit_runtime_destroy(grpojit_runtime* runtime);
GRPOJIT_API grpojit_error* grpojit_runtime_counters(const grpojit_runtime* runtime,
                                                    grpojit_counters* counters);
GRPOJIT_API grpojit_error* grpojit_run(grpojit_runtime* runtime, int32_t operation,
                                       const grpojit_args* args,
                                       const grpojit_call_options* options);

/* Plans. */

typedef struct grpojit_plan grpojit_plan;

typedef struct {
  size_t struct_size;
  size_t workspace_bytes, saved_bytes;
  int64_t max_tokens;
  int64_t route;
  const char* explanation; /* It lives as long as the plan. */
  size_t workspace_limit;  /* The one that it was planned under. */
} grpojit_plan_info;

GRPOJIT_API grpojit_error* grpojit_plan_create(grpojit_runtime* runtime, int32_t operation,
                                               const grpojit_args* args,
                                               const grpojit_call_options* options,
                                               grpojit_plan** plan);
GRPOJIT_API void grpojit_plan_destroy(grpojit_plan* plan);
GRPOJIT_API grpojit_error* grpojit_plan_describe(const grpojit_plan* plan, grpojit_plan_info* info);
GRPOJIT_API grpojit_error* grpojit_plan_run(const grpojit_plan* plan, const grpojit_args* args,
                                            const grpojit_call_options* options);

/* For a compiler that sizes a saved state before it knows the number of tokens: a call with from
 * `min_tokens` to `max_tokens` tokens needs at most `fixed_bytes` + `bytes_per_token` * tokens. */
typedef struct {
  size_t struct_size;
  int64_t min_tokens, max_tokens;
  size_t fixed_bytes, bytes_per_token;
} grpojit_saved_bound;

/* Gives the bound whose range holds the tokens of `args`. It compiles nothing and reads no data. */
GRPOJIT_API grpojit_error* grpojit_saved_state_bound(grpojit_runtime* runtime, int32_t operation,
                                                     const grpojit_args* args,
                                                     const grpojit_call_options* options,
                                                     grpojit_saved_bound* bound);

/* Prewarming. */

typedef struct grpojit_manifest grpojit_manifest;
typedef struct grpojit_prewarm grpojit_prewarm;

typedef struct {
  size_t struct_size;
  int64_t total, compiled, cached, failed;
  int64_t done;
} grpojit_prewarm_progress;

GRPOJIT_API grpojit_error* grpojit_manifest_create(grpojit_manifest** manifest);
GRPOJIT_API void grpojit_manifest_destroy(grpojit_manifest* manifest);
GRPOJIT_API grpojit_error* grpojit_manifest_add_arch(grpojit_manifest* manifest, const char* arch);
GRPOJIT_API grpojit_error* grpojit_manifest_add_file(grpojit_manifest* manifest, const char* path);
/* `settings` gives the loss and the softcap, and may be NULL. */
GRPOJIT_API grpojit_error* grpojit_manifest_add_problem(grpojit_manifest* manifest, int64_t vocab,
                                                        int64_t hidden, int32_t dtype, int32_t bias,
                                                        const grpojit_settings* settings);
/* From a Hugging Face config. A `dtype` of -1 takes the config's. */
GRPOJIT_API grpojit_error* grpojit_manifest_add_model(grpojit_manifest* manifest, const char* path,
                                                      int32_t dtype,
                                                      const grpojit_settings* settings);
/* The general form of those two. `model` may be NULL. A `vocab` or `hidden` other than 0, and a
 * `dtype` other than -1, override its config; with no model, -1 is bf16. The vocabulary is split
 * over `tensor_parallel` ranks, which is 1 for none. */
GRPOJIT_API grpojit_error* grpojit_manifest_add_head(grpojit_manifest* manifest, const char* model,
                                                     int64_t vocab, int64_t hidden, int32_t dtype,
                                                     int32_t bias, int32_t tensor_parallel,
                                                     const grpojit_settings* settings);
/* Lines for the user on what had to be guessed, or "". Valid until the manifest next changes. */
GRPOJIT_API const char* grpojit_manifest_notes(const grpojit_manifest* manifest);

GRPOJIT_API grpojit_error* grpojit_prewarm_start(grpojit_runtime* runtime,
                                                 const grpojit_manifest* manifest, int32_t jobs,
                                                 grpojit_prewarm** prewarm);
/* The work goes on. */
GRPOJIT_API void grpojit_prewarm_destroy(grpojit_prewarm* prewarm);
GRPOJIT_API grpojit_error* grpojit_prewarm_poll(const grpojit_prewarm* prewarm,
                                                grpojit_prewarm_progress* progress);
GRPOJIT_API grpojit_error* grpojit_prewarm_wait(const grpojit_prewarm* prewarm);
GRPOJIT_API void grpojit_prewarm_cancel(const grpojit_prewarm* prewarm);

#ifdef __cplusplus
}
#endif
/* NOLINTEND(readability-identifier-naming) */
