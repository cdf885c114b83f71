# Part of tools/dev: the wheel for other machines.
# shellcheck shell=bash

readonly MANYLINUX=$PWD/.deps/manylinux
# conda-forge builds these against an old glibc, which Debian's static libraries are not.
readonly MANYLINUX_PACKAGES=(gxx_impl_linux-64=13 sysroot_linux-64=2.28 llvmdev=19 clangdev=19
  libabseil-static=20220623 cli11 zlib zstd openblas cmake ninja ccache
  python=3.12 pip python-build auditwheel patchelf)

build_manylinux_wheel() (
  conda_install_once manylinux "${MANYLINUX_PACKAGES[@]}"
  local work=$PWD/build-manylinux
  rm -rf "$work" dist/grpojit-*
  mkdir -p "$work/source"
  export PATH=$MANYLINUX/bin:$PATH CMAKE_PREFIX_PATH=$MANYLINUX
  export CC=x86_64-conda-linux-gnu-gcc CXX=x86_64-conda-linux-gnu-g++ CFLAGS='' CXXFLAGS=''
  # conda's own specs would have each binary search this checkout for libraries.
  "$CXX" -dumpspecs >"$work/specs"
  # C++20 needs a newer libstdc++ than manylinux_2_28 has. lib/exports.map hides this copy.
  export LDFLAGS="-specs=$work/specs -static-libstdc++"

  # Building the wheel from the source distribution shows that the latter is whole.
  python -m build --quiet --sdist --outdir dist
  tar -xf dist/grpojit-*.tar.gz -C "$work/source" --strip-components 1
  # An old libgcc_s lacks the conversions of _Float16, so they are linked in.
  python -m build --quiet --wheel --outdir "$work" -C build-dir=build \
    -C cmake.define.CMAKE_CXX_STANDARD_LIBRARIES=-lgcc "$work/source"
  # Only the CPU plugin needs the libraries that are left out, and they are larger than all the rest.
  auditwheel repair --plat manylinux_2_28_x86_64 --only-plat --wheel-dir dist \
    --exclude 'libclang-cpp.so.*' --exclude 'libLLVM.so.*' --exclude 'libopenblas.so.*' "$work"/*.whl
)
