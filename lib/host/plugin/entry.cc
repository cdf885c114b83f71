#include <cblas.h>
#include <llvm/Config/llvm-config.h>
#include <llvm/Support/TargetSelect.h>

#include "lib/host/plugin/parts.h"

namespace {

template <typename T, auto kGemm>
void multiply_with_blas(const grpojit::host::BlasProduct<T>& p) {
  kGemm(CblasRowMajor, p.transpose_a ? CblasTrans : CblasNoTrans,
        p.transpose_b ? CblasTrans : CblasNoTrans, p.m, p.n, p.k, 1, p.a, p.a_pitch, p.b, p.b_pitch,
        p.add ? 1 : 0, p.out, p.out_pitch);
}

}  // namespace

const grpojit::host::Plugin* grpojit_host_plugin() {
  static const grpojit::host::Plugin kPlugin = [] {
    llvm::InitializeNativeTarget();
    llvm::InitializeNativeTargetAsmPrinter();
    return grpojit::host::Plugin{
        grpojit::host::kPluginVersion,          "Clang " LLVM_VERSION_STRING,
        grpojit::host::compile_with_clang,      grpojit::host::load_with_orc,
        multiply_with_blas<float, cblas_sgemm>, multiply_with_blas<double, cblas_dgemm>};
  }();
  return &kPlugin;
}
