# Part of tools/dev: tests the wheel as users install it, each part in an environment of its own.
# shellcheck shell=bash

readonly VERSION_PARTS=(wheel old-system torch-2.6 torch-2.11 trl-1.17 verl git-url)
readonly CHECKOUT=$PWD
readonly RELEASED_PROGRAMS=tests/released/test_released_programs.py

# Usage: make_environment NAME alone|layered [PACKAGE...]
# Sets environment. A layered one takes what it lacks from .deps/venv.
make_environment() {
  environment=$CHECKOUT/.deps/versions/$1
  [[ -f $environment/packages && $(<"$environment/packages") == "$*" ]] && return
  python3 -m venv --clear "$environment"
  if [[ $2 == layered ]]; then
    echo "$VENV"/lib/*/site-packages >"$(echo "$environment"/lib/*/site-packages)/shared.pth"
  fi
  (($# == 2)) || "$environment/bin/python" -m pip install -q --no-compile "${@:3}"
  echo "$*" >"$environment/packages"
}

# Usage: test_installed PACKAGE PYTEST_ARGUMENT...
# The tests run from an empty directory, on the library and the command that the package holds.
test_installed() (
  "$environment/bin/python" -m pip install -q --force-reinstall --no-deps "$1"
  shift
  cd "$(mktemp -d -p "$scratch")"
  GRPOJIT_BUILD=$(echo "$environment"/lib/*/site-packages/_grpojit) \
    "$environment/bin/python" -m pytest -q "${@/#tests/$CHECKOUT/tests}"
)

# glibc 2.28 and the libstdc++ of GCC 8, as on RHEL 8, with the oldest Python and no LLVM.
test_old_system() (
  conda_install_once old-system python=3.10 pip sysroot_linux-64=2.28 libstdcxx-ng=8.5
  find_cuda
  local old=$CHECKOUT/.deps/old-system
  local glibc=$old/x86_64-conda-linux-gnu/sysroot/lib64
  local loader=("$glibc/ld-linux-x86-64.so.2" --inhibit-cache --library-path "$glibc:$old/lib")
  "$old/bin/python" -m pip install -q --root-user-action=ignore --force-reinstall --no-deps "$CHECKOUT"/dist/*.whl
  cd "$scratch"
  export CUDA_HOME=$cuda_root GRPOJIT_CACHE_DIR=$scratch/old-cache
  "${loader[@]}" "$old/bin/python" "$CHECKOUT/tests/tools/old_system.py" "${loader[@]}"
)

test_version_part() {
  case $1 in
    wheel) build_manylinux_wheel ;;
    old-system) test_old_system ;;
    torch-2.6)
      make_environment "$1" alone torch==2.6.0 "${PYTHON_TOOLS[@]}"
      test_installed "$CHECKOUT"/dist/*.whl "$RELEASED_PROGRAMS" tests/python \
        --ignore-glob="$CHECKOUT"/tests/python/test_{trl,verl,liger,tolerance_tool,share,step}'*'
      ;;
    torch-2.11)
      make_environment "$1" layered
      test_installed "$CHECKOUT"/dist/*.whl "$RELEASED_PROGRAMS" tests/python/test_{operations,package}.py tests/tools/test_wheel.py
      ;;
    trl-1.17)
      make_environment "$1" layered --no-deps trl==1.17.1 transformers==4.57.6 tokenizers==0.22.2 \
        huggingface_hub==0.36.2 datasets==4.7.0 httpx==0.28.1 httpcore==1.0.9
      # The newer huggingface_hub underneath declares a pytest plugin that this one lacks.
      PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 test_installed "$CHECKOUT"/dist/*.whl tests/python/test_trl{,_heads}.py
      ;;
    verl)
      # The newest Transformers that verl allows.
      make_environment "$1" layered --no-deps transformers==5.10.4 tokenizers==0.22.2 huggingface_hub==1.33.0 \
        kernels==0.12.3 httpx==0.28.1 httpcore==1.0.9
      PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 test_installed "$CHECKOUT"/dist/*.whl tests/python/test_verl{,_engine,_losses}.py
      ;;
    git-url)
      make_environment "$1" layered
      test_installed "git+file://$CHECKOUT@$(git rev-parse HEAD)" "$RELEASED_PROGRAMS" tests/python/test_package.py tests/tools/test_wheel.py
      ;;
    *) fail "the parts of versions are ${VERSION_PARTS[*]}" ;;
  esac
}

test_versions() {
  local part
  (($#)) || set -- "${VERSION_PARTS[@]}"
  [[ $1 == wheel ]] || compgen -G 'dist/*.whl' >/dev/null || set -- wheel "$@"
  install_packages "${BUILD_PACKAGES[@]}" git
  install_torch
  scratch=$(mktemp -d)
  trap 'rm -rf "$scratch"' EXIT
  unset PYTHONPATH
  export GRPOJIT_CACHE_DIR=$scratch/cache
  for part in "$@"; do
    echo "== $part"
    test_version_part "$part"
  done
}
