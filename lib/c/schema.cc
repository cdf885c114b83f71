// Writes the library's tables as JSON, so that a binding keeps no copy of them. docs/api.md
// describes the result.

#include "lib/base/json.h"
#include "lib/c/arguments.h"
#include "lib/schema/setting_json.h"

namespace grpojit::c {
namespace {

namespace json = llvm::json;

json::Array to_json(Names names) {
  json::Array array;
  for (const std::string_view name : names) array.emplace_back(std::string(name));
  return array;
}

template <typename Enum>
json::Value name_to_json(Enum value) {
  return std::string(name_of(value));
}

json::Object describe_structs() {
  json::Object structs;
  json::Object* fields = nullptr;
  // NOLINTBEGIN(bugprone-macro-parentheses): a type cannot stand in parentheses.
#define GRPOJIT_FIELD(field) (*fields)[#field] = offsetof(Struct, field);
#define GRPOJIT_STRUCT(name, its_fields)                                                 \
  {                                                                                      \
    using Struct = name;                                                                 \
    structs[#name] = json::Object{{"size", sizeof(Struct)}, {"fields", json::Object{}}}; \
    fields = structs.getObject(#name)->getObject("fields");                              \
    its_fields                                                                           \
  }
  // NOLINTEND(bugprone-macro-parentheses)
#define F GRPOJIT_FIELD
  // clang-format off
  GRPOJIT_STRUCT(grpojit_tensor, F(data) F(dtype) F(rank) F(shape) F(strides) F(has_strides))
  GRPOJIT_STRUCT(grpojit_saved_state, F(data) F(bytes) F(contents))
  GRPOJIT_STRUCT(grpojit_call_options, F(struct_size) F(device_kind) F(device_index) F(stream)
                 F(workspace) F(workspace_bytes) F(workspace_limit) F(route) F(autotune)
                 F(allow_tf32))
  GRPOJIT_STRUCT(grpojit_runtime_options, F(struct_size) F(cache_dir) F(read_only_cache_dirs)
                 F(record_manifest) F(cache_size_limit) F(autotune_seconds) F(autotune)
                 F(no_compile) F(trust_shared_cache) F(log) F(log_context))
  GRPOJIT_STRUCT(grpojit_counters, F(struct_size) F(compiles) F(disk_hits) F(memory_hits)
                 F(tunings) F(tuning_hits) F(compile_seconds) F(tuning_seconds) F(calls_by_route))
  GRPOJIT_STRUCT(grpojit_plan_info, F(struct_size) F(workspace_bytes) F(saved_bytes) F(max_tokens)
                 F(route) F(explanation) F(workspace_limit))
  GRPOJIT_STRUCT(grpojit_saved_bound, F(struct_size) F(min_tokens) F(max_tokens) F(fixed_bytes)
                 F(bytes_per_token))
  GRPOJIT_STRUCT(grpojit_prewarm_progress, F(struct_size) F(total) F(compiled) F(cached) F(failed)
                 F(done))
  GRPOJIT_STRUCT(grpojit_args, F(struct_size) F(settings) F(saved) F(max_seqlen) F(accumulate)
                 F(keep_grad_hidden_local) F(ranks) F(rank) F(vocab_offset) F(vocab_size)
                 F(all_reduce) F(all_reduce_context) F(frozen_head))
  // clang-format on
#undef F
#undef GRPOJIT_STRUCT
#undef GRPOJIT_FIELD
  for (const TensorInfo& info : kTensors) (*fields)[info.name] = kTensorOffsets[info.id];
  return structs;
}

json::Value describe_tensor(const TensorInfo& info) {
  // The dtypes that follow another tensor's are listed as all that it may have.
  const DTypes dtypes = info.dtypes | (info.dtypes > kAnyDType ? kModelFloats : 0);
  const TensorInfo* like = info.role == Role::kOutput ? input_shaped_like(info) : nullptr;
  return json::Object{{"name", info.name},
                      {"offset", kTensorOffsets[info.id]},
                      {"role", info.role == Role::kInput ? "input" : "output"},
                      {"shape", name_to_json(info.axes)},
                      {"like", like != nullptr ? json::Value(like->name) : nullptr},
                      {"dtypes", to_json(names_in(dtypes))}};
}

json::Value describe_setting(const SettingInfo& setting) {
  const SettingField& field = setting.field;
  return json::Object{
      {"name", std::string(setting.name)},
      {"group", name_to_json(field.group)},
      {"type", name_to_json(field.type)},
      {"optional", field.optional},
      {"default", setting_to_json(setting, SettingSet().get(setting))},
      {"choices", field.choices != nullptr ? json::Value(to_json(field.choices())) : nullptr},
      {"compiled", name_to_json(setting.compiled)}};
}

json::Value describe_operation(const op::Descriptor& operation) {
  const auto names = [](const TensorSet& set) {
    json::Array array;
    for (const TensorInfo& info : kTensors) {
      if (set.contains(info.id)) array.emplace_back(info.name);
    }
    return array;
  };
  const op::Signature& signature = operation.signature;
  json::Array groups;
  for (size_t group = 0; group < signature.setting_groups.size(); ++group) {
    if (signature.setting_groups[group])
      groups.push_back(name_to_json(static_cast<SettingGroup>(group)));
  }
  return json::Object{{"name", operation.name},
                      {"value", static_cast<int>(signature.id)},
                      {"tensors", names(signature.tensors.all)},
                      {"outputs", names(signature.tensors.outputs)},
                      {"required", names(operation.required)},
                      {"setting_groups", std::move(groups)}};
}

std::string describe_library() {
  json::Array tensors;
  json::Array metrics;
  for (const TensorInfo& info : kTensors) {
    tensors.push_back(describe_tensor(info));
    if (info.needs == nullptr) continue;
    metrics.emplace_back(json::Object{
        {"name", info.name}, {"needs", *info.needs != '\0' ? json::Value(info.needs) : nullptr}});
  }
  json::Array settings;
  for (const SettingInfo& setting : all_settings()) settings.push_back(describe_setting(setting));
  json::Array operations;
  for (size_t id = 0; id < std::size(registry::kOperations); ++id)
    operations.push_back(describe_operation(*registry::find_operation(static_cast<Operation>(id))));
  json::Array autotune = to_json(names_of(Autotune{}));
  autotune.insert(autotune.begin(), "default");
  return format_json(json::Object{{"structs", describe_structs()},
                                  {"enums", json::Object{{"dtype", to_json(names_of(DType{}))},
                                                         {"route", to_json(names_of(Route{}))},
                                                         {"autotune", std::move(autotune)}}},
                                  {"tensors", std::move(tensors)},
                                  {"metrics", std::move(metrics)},
                                  {"settings", std::move(settings)},
                                  {"operations", std::move(operations)}});
}

}  // namespace
}  // namespace grpojit::c

const char* grpojit_schema(void) {
  try {
    return grpojit::made_once([] { return grpojit::c::describe_library(); }).c_str();
  } catch (const std::bad_alloc&) {
    return nullptr;
  }
}
