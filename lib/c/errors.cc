#include "lib/c/handles.h"

namespace grpojit::c {
namespace {

// For when not even an error can be allocated. Its message is short enough to need no memory.
grpojit_error* out_of_memory() {
  static grpojit_error error{{StatusCode::kResourceExhausted, "out of memory"}};
  return &error;
}

}  // namespace

grpojit_error* to_error(Status status) noexcept {
  if (status.ok()) return nullptr;
  auto* error = new (std::nothrow) grpojit_error{std::move(status)};
  return error != nullptr ? error : out_of_memory();
}

}  // namespace grpojit::c

int32_t grpojit_error_code(const grpojit_error* error) {
  return error == nullptr ? int32_t{GRPOJIT_OK} : static_cast<int32_t>(error->status.code());
}

const char* grpojit_error_message(const grpojit_error* error) {
  return error == nullptr ? "" : error->status.message().c_str();
}

void grpojit_error_free(grpojit_error* error) {
  if (error != grpojit::c::out_of_memory()) delete error;
}

grpojit_error* grpojit_decode_status_word(int64_t word) {
  return grpojit::c::guarded(
      [&] { return grpojit::from_public(grpojit::decode_status_word(word)); });
}
