"""What `combine` and `max_norm` should give, in plain PyTorch, and a helper for their tests."""

import math

import torch


def _real(tensor):
    return (torch.view_as_real(tensor) if tensor.is_complex() else tensor).double()


def norm_of(tensors):
    return math.hypot(*(_real(each).norm().item() for each in tensors.values()))


def combined(sent, combine="mean", max_norm=None):
    """Combines dicts of tensors with equal weights. The first dict must have every name."""
    count = len(sent)
    trim = {"mean": 0, "median": (count - 1) // 2, "trimmed_mean": max(count // 5, count > 2)}
    scales = [min(1, (max_norm or math.inf) / norm_of(each)) for each in sent]
    result = {}
    for name, first in sent[0].items():
        values = [
            s * _real(each.get(name, 0 * first)) for s, each in zip(scales, sent, strict=True)
        ]
        mean = torch.stack(values).sort(0).values[trim[combine] : count - trim[combine]].mean(0)
        result[name] = (torch.view_as_complex(mean) if first.is_complex() else mean).to(first.dtype)
    return result


def results(calls):
    """Waits for every call of a round, so that none of them fails unseen."""
    return [call.result() for call in calls]
