"""The machine's Abseil, LLVM 19 and CUDA headers, as the CMake build also uses them."""

_BUILD = """
load("@rules_cc//cc:defs.bzl", "cc_library")

package(default_visibility = ["//visibility:public"])

cc_library(name = "abseil", linkopts = {abseil})
cc_library(name = "cuda", hdrs = glob(["cuda/**/*.h", "cuda/**/*.hpp"]), includes = ["cuda"], textual_hdrs = glob(["cuda/nv/**"], allow_empty = True))
cc_library(name = "llvm_headers", hdrs = glob(["llvm/**"]), includes = ["llvm"])
cc_library(name = "llvm", linkopts = {llvm}, deps = [":llvm_headers"])
cc_library(name = "clang", linkopts = {clang}, deps = [":llvm_headers"])
"""

def _words_of(repository, *command):
    result = repository.execute(command)
    if result.return_code != 0:
        fail("{} failed; docs/building.md lists what to install\n{}".format(" ".join(command), result.stderr))
    return [word for word in result.stdout.replace("\n", " ").split(" ") if word]

def _system_libraries(repository):
    llvm_config = repository.getenv("LLVM_CONFIG", "llvm-config-19")
    cuda_root = repository.getenv("CUDA_HOME", "/usr/local/cuda")
    if not repository.path(cuda_root + "/include/cudaTypedefs.h").exists:
        fail("{} has no CUDA headers; set CUDA_HOME".format(cuda_root))
    repository.symlink(cuda_root + "/include", "cuda")
    headers = _words_of(repository, llvm_config, "--includedir")[0]
    for part in ["llvm", "llvm-c", "clang", "clang-c"]:
        if repository.path(headers + "/" + part).exists:
            repository.symlink(headers + "/" + part, "llvm/" + part)
    search = ["-L" + _words_of(repository, llvm_config, "--libdir")[0]]
    static = _words_of(repository, llvm_config, "--link-static", "--libs", "object", "support")
    repository.file("BUILD.bazel", _BUILD.format(
        abseil = _words_of(repository, "pkg-config", "--libs", "absl_node_hash_map", "absl_statusor", "absl_str_format"),
        llvm = search + static + ["-Wl,--as-needed", "-lz", "-lzstd", "-Wl,--gc-sections"],
        clang = search + ["-lclang-cpp"] + _words_of(repository, llvm_config, "--link-shared", "--libs"),
    ))
    repository.file("cuda.bzl", "CUDA_ROOT = {}\n".format(repr(cuda_root)))

system_libraries = repository_rule(implementation = _system_libraries, local = True)
