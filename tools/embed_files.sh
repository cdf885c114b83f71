#!/bin/sh
# Usage: embed_files.sh OUTPUT NAMESPACE FUNCTION ROOT FILE...
# Writes the C++ source of a function that lists each FILE's text, under its path below ROOT.
set -eu
output=$1 namespace=$2 function=$3 root=$4
shift 4
{
  echo '#include "lib/jit/templates.h"'
  echo "namespace $namespace {"
  echo "std::span<const jit::TemplateFile> $function() {"
  echo '  static constexpr jit::TemplateFile kFiles[] = {'
  # The order is part of every cache key.
  printf '%s\n' "$@" | LC_ALL=C sort | while IFS= read -r file; do
    printf '{"%s", R"grpojit_file(' "${file#"$root"/}"
    cat "$file"
    echo ')grpojit_file"},'
  done
  echo '  };'
  echo '  return kFiles;'
  echo '}'
  echo '}'
} >"$output"
