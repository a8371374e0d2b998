"""Where the tests that follow a user's whole job keep their models."""

import torch


def best_device():
    """A GPU if there is one. A process that has asked cannot use CUDA in its forks."""
    return "cuda" if torch.cuda.is_available() else "cpu"
