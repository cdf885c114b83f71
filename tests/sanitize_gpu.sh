#!/usr/bin/env bash
# Usage: tests/sanitize_gpu.sh TEST_BINARY
# Runs every config of every kernel under compute-sanitizer's memcheck and racecheck.
set -euo pipefail
readonly binary=$1
readonly logs=$(mktemp -d)
trap 'rm -rf "$logs"' EXIT

# Usage: check TOOL ROUTE TEST...
check() {
  local tool=$1 route=$2 filter= name
  shift 2
  for name in "$@"; do filter+="$name*/gpu_$route:"; done
  # A race between the kernels of cuBLASLt is not ours to find, and the search is very slow.
  local only=()
  [[ $tool != racecheck ]] || only=(--kernel-name 'regex=rows?_|_rows|product|batch|loss|objective|chunks|columns|upstream|entropy|advantages')
  local log=$logs/$tool-$route
  if compute-sanitizer --tool "$tool" --error-exitcode 1 "${only[@]}" "$binary" --gtest_brief=1 \
    --gtest_filter="$filter" >"$log" 2>&1 && ! grep -q 'PASSED  ] 0 tests' "$log"; then
    echo "$tool, $route route: $(grep -h 'PASSED\|SUMMARY' "$log" | tr -d '=\n')"
  else
    echo "$tool, $route route: FAILED"
    head -n 40 "$log"
    return 1
  fi
}

jobs=()
for route in direct portable portable_lean fused lean; do
  check memcheck "$route" Conformance Configs Advantages Shapes.Loss Numbers.ABadId Numbers.Offsets Numbers.Improbable &
  jobs+=($!)
  check racecheck "$route" Conformance Configs.EachIsRightOnSeveralTiles Configs.EachIsRightOnAMisalignedCapped Advantages &
  jobs+=($!)
done
failed=0
for job in "${jobs[@]}"; do wait "$job" || failed=1; done
exit "$failed"
