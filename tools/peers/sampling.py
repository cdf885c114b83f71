"""Times `sample` against eager PyTorch and FlashInfer, from logits, in CUDA graphs.

pip install --no-deps flashinfer-python
python tools/peers/sampling.py --flashinfer flashinfer.so

Where that file is missing, nvcc builds it from FlashInfer's headers, for a Hopper GPU.
"""

import argparse
import ctypes
import functools
import importlib.util
import itertools
import statistics
import subprocess
from collections.abc import Callable
from pathlib import Path

import torch
from decoders import sample_plainly
from torch import Tensor

import grpojit
from grpojit.tolerance.timing import seconds_of

VOCAB = 128256
CALLS = 10  # In each graph, so that its launch counts for little.
# The logits' deviation, and top-p.
CASES = {"no filter": (2, 1.0), "top-p, narrow": (6, 0.95), "top-p, wide": (2, 0.95)}


def build_flashinfer(library: Path) -> None:
    package = importlib.util.find_spec("flashinfer")
    if package is None or package.origin is None:
        raise SystemExit(f"{library} is missing, and building it needs flashinfer-python")
    data = Path(package.origin).parent / "data"
    folders = ("include", "cccl/cub", "cccl/libcudacxx/include", "cccl/thrust")
    flags = "-std=c++17 -O3 -DNDEBUG -use_fast_math --expt-relaxed-constexpr -shared"
    flags += " -Xcompiler=-fPIC -gencode=arch=compute_90a,code=sm_90a"
    source = Path(__file__).with_name("flashinfer_sampler.cu")
    includes = [f"-I{data / folder}" for folder in folders]
    subprocess.run(["nvcc", *flags.split(), *includes, source, "-o", library], check=True)


class FlashInfer:
    """It gives ids alone, with no log-prob. Like its Python package, this casts to fp32 first."""

    def __init__(self, library: Path) -> None:
        if not library.exists():
            build_flashinfer(library)
        self.library = ctypes.CDLL(str(library.resolve()))
        # It samples by rejection, so its time depends on the seed.
        self.seeds = itertools.count()

    def call(self, name: str, *arguments: object) -> None:
        stream = ctypes.c_void_p(torch.cuda.current_stream().cuda_stream)
        plain = [ctypes.c_void_p(a.data_ptr()) if isinstance(a, Tensor) else a for a in arguments]
        if error := self.library[name](*plain, stream):
            raise RuntimeError(f"FlashInfer's {name} gave CUDA error {error}")

    def __call__(self, logits: Tensor, top_p: float) -> Tensor:
        logits, seed = logits.float(), next(self.seeds)
        ids = logits.new_empty(len(logits), dtype=torch.int32)
        if top_p == 1:
            self.call("from_logits", logits, ids, *logits.shape, seed)
            return ids
        probs, valid = torch.empty_like(logits), torch.empty_like(ids, dtype=torch.bool)
        self.call("softmax", logits, probs, *logits.shape)
        self.call("top_p_from_probs", probs, ids, valid, *probs.shape, ctypes.c_float(top_p), seed)
        return ids


def microseconds(work: Callable[[], object]) -> float:
    work()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for _ in range(CALLS):
            work()
    return statistics.median(seconds_of(graph.replay, 1, 2) for _ in range(3)) * 1e6 / CALLS


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--flashinfer", type=Path, help="its kernels, as a shared library")
    parser.add_argument("--rows", type=int, nargs="+", default=[1, 16, 64, 256])
    options = parser.parse_args()

    seeds = torch.arange(max(options.rows), device="cuda")
    samplers: dict[str, Callable[[Tensor, float], object]] = {
        "grpojit": lambda logits, top_p: grpojit.sample(logits, seeds[: len(logits)], top_p=top_p),
        "eager": sample_plainly,
    }
    if options.flashinfer:
        samplers["FlashInfer"] = FlashInfer(options.flashinfer)
    torch.manual_seed(0)
    noise = torch.randn(len(seeds), VOCAB, device="cuda")
    print(f"{torch.cuda.get_device_name()}: microseconds a call, for {options.rows} rows")
    for dtype, case in itertools.product((torch.bfloat16, torch.float32), CASES):
        deviation, top_p = CASES[case]
        logits = (deviation * noise).to(dtype)
        for name, sampler in samplers.items():
            works = (functools.partial(sampler, logits[:rows], top_p) for rows in options.rows)
            times = "".join(f"{microseconds(work):8.1f}" for work in works)
            print(f"{dtype!s:15} {case:14} {name:11}{times}", flush=True)


if __name__ == "__main__":
    main()
