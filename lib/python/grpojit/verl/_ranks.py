"""Sends Python objects among the data-parallel ranks."""

import pickle
from typing import Any

import torch
from torch import distributed


def gathered(group: Any, own: Any) -> list[Any]:
    everyone = [own] * group.size()
    if group.size() > 1:
        distributed.all_gather_object(everyone, own, group)
    return everyone


def exchanged(group: Any, parcels: list[dict[int, Any]]) -> dict[int, Any]:
    """Sends each rank its parcel, and merges those that arrive."""
    if group.size() == 1:
        return parcels[0]
    # verl's group has gloo beside NCCL, which would keep a buffer on the GPU for every peer.
    device = "cpu" if "gloo" in distributed.get_backend(group) else "cuda"
    pickles = [pickle.dumps(parcel) for parcel in parcels]
    sizes = torch.tensor([len(each) for each in pickles], device=device)
    coming = torch.empty_like(sizes)
    distributed.all_to_all_single(coming, sizes, group=group)
    sent = torch.frombuffer(bytearray().join(pickles), dtype=torch.uint8).to(device)
    received = sent.new_empty(int(coming.sum()))
    distributed.all_to_all_single(received, sent, coming.tolist(), sizes.tolist(), group)
    arrived = (pickle.loads(part.numpy()) for part in received.cpu().split(coming.tolist()))
    return {key: value for parcel in arrived for key, value in parcel.items()}
