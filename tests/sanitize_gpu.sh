#!/usr/bin/env bash
# Usage: tests/sanitize_gpu.sh TEST_BINARY [LOG_DIRECTORY]
# Runs every config of every kernel under compute-sanitizer's memcheck and racecheck.
set -euo pipefail
readonly binary=$1 logs=${2:-$(mktemp -d)}
readonly TESTS=(Configs.EachIsRightOnASmallBatch Conformance.Worked Advantages.Nan Numbers.ABadId Numbers.Offsets)

# Usage: check TOOL ROUTE...
check() {
  local tool=$1 log=$logs/$1-$2.log filter= route name
  shift
  for route in "$@"; do
    for name in "${TESTS[@]}"; do filter+="$name*/gpu_$route:"; done
  done
  if compute-sanitizer --tool "$tool" --error-exitcode 1 "$binary" --gtest_filter="$filter" >"$log" 2>&1 &&
    ! grep -q 'PASSED  ] 0 tests' "$log"; then
    echo "$tool on $*: $(grep -h 'PASSED\|SUMMARY' "$log" | tr -d '=\n')"
  else
    echo "$tool on $*: FAILED; see $log"
    return 1
  fi
}

jobs=()
for tool in memcheck racecheck; do
  for routes in direct 'portable portable_lean' 'fused lean'; do
    # shellcheck disable=SC2086
    check "$tool" $routes &
    jobs+=($!)
  done
done
failed=0
for job in "${jobs[@]}"; do wait "$job" || failed=1; done
exit "$failed"
