"""Adapts `Batches` to PyTorch's DataLoader. It is a separate module because it imports PyTorch."""

import torch
from torch.utils.data import IterableDataset, get_worker_info

from gradwire._services.batches import Batches
from gradwire._transport import messages
from gradwire.results import Batch


class BatchDataset(Batches, IterableDataset[Batch]):
    """`Batches` as an IterableDataset. Each DataLoader worker process uses different seeds."""

    @property
    def beta(self) -> float:
        return self._beta.item()

    @beta.setter
    def beta(self, value: float) -> None:
        # PyTorch moves a tensor to shared memory when it sends it to a DataLoader's workers.
        if "_beta" not in vars(self):
            with torch.inference_mode(False):
                self._beta = torch.zeros((), dtype=torch.float64, device="cpu")
        self._beta.fill_(messages.number("beta", value or 0))

    def _reader(self) -> tuple[int, int]:
        worker = get_worker_info()
        return (worker.id, worker.num_workers) if worker else (0, 1)
