"""Runs a function on each rank of a group, in forks of a process that has imported PyTorch."""

import itertools
import multiprocessing
import os
import sys
import traceback

import torch
import torch.distributed as dist
from support.devices import best_device
from support.server import ROOT, eventually
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload([__name__, "gradwire._torch.team.shards", "torch._dynamo"])
_numbers = itertools.count()


class Ranks:
    """Calls `work(rank, *arguments)` in each of `size` new processes."""

    def __init__(self, folder, size, work, *arguments):
        (own := folder / f"ranks-{next(_numbers)}").mkdir()
        self._files = [own / str(rank) for rank in range(size)]
        self.processes = [
            _context.Process(target=_run, args=(file, rank, size, work, arguments), daemon=True)
            for rank, file in enumerate(self._files)
        ]
        # The fork server takes its path from the environment.
        before = os.environ.get("PYTHONPATH", "")
        os.environ["PYTHONPATH"] = os.pathsep.join([str(ROOT / "tests"), before, *sys.path])
        for process in self.processes:
            process.start()
        os.environ["PYTHONPATH"] = before

    def outcome(self, rank):
        """Waits for a rank to end its work. Returns its "result" or its "error", unless it died."""
        file, process = self._files[rank], self.processes[rank]
        eventually(lambda: file.exists() or not process.is_alive(), seconds=300)
        return torch.load(file) if file.exists() else {}

    def results(self):
        outcomes = [self.outcome(rank) for rank in range(len(self.processes))]
        self.kill()
        assert all("result" in each for each in outcomes), [each.get("error") for each in outcomes]
        return [each["result"] for each in outcomes]

    def kill(self):
        for process in self.processes:
            process.kill()
            process.join()


def _run(file, rank, size, work, arguments):
    torch.set_num_threads(1)
    # NCCL refuses two ranks on one GPU.
    backend = "nccl" if size <= torch.cuda.device_count() else "gloo"
    if best_device() == "cuda":
        torch.cuda.set_device(rank % torch.cuda.device_count())
    dist.init_process_group(backend, f"file://{file.parent}/store", rank=rank, world_size=size)
    try:
        _save({"result": work(rank, *arguments)}, file)
    except Exception:
        _save({"error": traceback.format_exc()}, file)
        traceback.print_exc()
        return
    # If this rank exited, Gloo could fail the last collective on a rank that is still in it.
    multiprocessing.parent_process().join()


def _save(outcome, file):
    torch.save(outcome, part := file.with_suffix(".part"))
    part.rename(file)


def divided(model, layout):
    """Returns the model as this rank trains it, and the options that make the ranks one worker."""
    size, model = dist.get_world_size(), model.to(best_device())
    if layout == "ddp":
        return nn.parallel.DistributedDataParallel(model), {"process_group": dist.group.WORLD}
    shape = (2, size // 2) if layout in ("hsdp", "fsdp-tp") else (size,)
    mesh = init_device_mesh(best_device(), shape, mesh_dim_names=("outer", "inner")[-len(shape) :])
    if "tp" in layout:
        parallelize_module(model, mesh["inner"], {"0": ColwiseParallel(), "2": RowwiseParallel()})
    if layout != "tp":
        for each in model[0], model:
            fully_shard(each, mesh=mesh["outer"] if layout == "fsdp-tp" else mesh)
    return model, {}


def whole(value):
    """Returns nested containers with whole tensors on the host in place of DTensors."""
    if isinstance(value, nn.Module):
        return whole(getattr(value, "module", value).state_dict())
    if isinstance(value, dict):
        return {key: whole(each) for key, each in value.items()}
    value = value.full_tensor() if isinstance(value, DTensor) else value
    return value.cpu() if isinstance(value, torch.Tensor) else value
