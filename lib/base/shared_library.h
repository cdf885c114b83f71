// Libraries that are opened on first need, so that grpojit loads on a machine without them.
#pragma once

#include <absl/status/statusor.h>

#include <string>
#include <vector>

namespace grpojit {

// Never closed: compiled code and other threads may outlive any owner.
class SharedLibrary {
 public:
  // Opens the first of `candidates` that loads, keeping its symbols to itself.
  static absl::StatusOr<SharedLibrary> open(const std::vector<std::string>& candidates);

  // Notes a symbol that is missing, for `status`.
  template <typename Function>
  void bind(const char* name, Function*& function) {
    function = reinterpret_cast<Function*>(find(name));
  }
  const absl::Status& status() const { return status_; }

  // It is whole once a symbol has been bound.
  const std::string& path() const { return path_; }

 private:
  SharedLibrary(void* handle, std::string name) : handle_(handle), path_(std::move(name)) {}
  void* find(const char* name);

  void* handle_;
  std::string path_;
  absl::Status status_;
};

// The directory of the executable or shared library that holds grpojit.
std::string own_directory();

// Empty if the variable is not set.
std::string environment_variable(const char* name);

}  // namespace grpojit
