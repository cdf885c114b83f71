"""Where the time of one step goes: its kernels on a GPU, or else its operators."""

import collections
from typing import Any

import torch

ON_GPU = torch.cuda.is_available()


def start_profile() -> Any:
    # On a GPU, recording the host's operators too would slow it and add idle time.
    kinds = torch.profiler.ProfilerActivity
    profile = torch.profiler.profile(activities=[kinds.CUDA if ON_GPU else kinds.CPU])
    profile.start()
    return profile


def print_profile(profile: Any, step_milliseconds: float, top: int = 25) -> None:
    kind = torch.autograd.DeviceType.CUDA if ON_GPU else torch.autograd.DeviceType.CPU
    # The raw events, since PyTorch's tables of them take many seconds to make.
    events = sorted(
        (event.start_ns(), event.duration_ns(), event.name())
        for event in profile.profiler.kineto_results.events()
        if event.device_type() == kind and not event.is_user_annotation()
    )
    durations = collections.defaultdict(list)
    busy = busy_until = 0
    for start, duration, name in events:
        durations[name].append(duration / 1e6)
        busy += max(0, start + duration - max(start, busy_until))
        busy_until = max(busy_until, start + duration)
    print(f"  {len(events)} kernels and copies; idle for {1 - busy / 1e6 / step_milliseconds:.1%}")
    for name, times in sorted(durations.items(), key=lambda item: -sum(item[1]))[:top]:
        short = name.replace("at::native::", "").replace("(anonymous namespace)::", "")[:130]
        share = sum(times) / step_milliseconds
        print(f"  {sum(times):8.1f} ms {share:6.1%} {len(times):6} x {short}")
