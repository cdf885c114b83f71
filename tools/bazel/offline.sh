#!/usr/bin/env bash
# Usage: tools/bazel/offline.sh BAZEL_BINARY DIRECTORY
# Writes DIRECTORY/bazelrc, with which Bazel 7 builds this project with no network. Each module that
# Bazel itself depends on gets a stand-in, since only its native C++ rules are used.
set -euo pipefail
readonly bazel=$1 directory=$(realpath -m "$2")

mkdir -p "$directory/registry"
echo "common --registry=file://$directory/registry --repository_disable_download --lockfile_mode=off --noenable_workspace" >"$directory/bazelrc"
# Bazel's binary is also an archive, which holds a copy of `platforms`.
unzip -qo "$bazel" 'platforms/*' -d "$directory" 2>/dev/null || test -f "$directory/platforms/BUILD"
for module in platforms rules_cc rules_java rules_license rules_proto rules_python buildozer protobuf zlib apple_support; do
  mkdir -p "$directory/$module"
  echo "module(name = \"$module\")" >"$directory/$module/MODULE.bazel"
  touch "$directory/$module/BUILD"
  echo "common --override_module=$module=$directory/$module" >>"$directory/bazelrc"
done

cat >>"$directory/platforms/MODULE.bazel" <<'EOF'
use_repo(use_extension("//host:extension.bzl", "host_platform"), "host_platform")
EOF
mkdir -p "$directory/rules_cc/cc"
touch "$directory/rules_cc/cc/BUILD"
for rule in cc_binary cc_library cc_test cc_toolchain cc_toolchain_suite; do
  printf 'def %s(**arguments):\n    native.%s(**arguments)\n' "$rule" "$rule"
done >"$directory/rules_cc/cc/defs.bzl"
