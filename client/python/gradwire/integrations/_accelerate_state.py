"""Makes Accelerate, on which Trainer is built too, treat a worker as a single process."""

from __future__ import annotations

import os

import torch
from accelerate.optimizer import AcceleratedOptimizer
from accelerate.state import AcceleratorState, PartialState
from accelerate.utils import DistributedType, parse_flag_from_env, patch_environment

from gradwire import UnsupportedError

_ENGINES = {
    "DEEPSPEED": "DeepSpeed",
    "FSDP": "FSDP",
    "MEGATRON_LM": "Megatron-LM",
    "PARALLELISM_CONFIG": "a parallelism_config",
}
# Accelerate forms a process group if one of these variables is above 1, or LOCAL_RANK is set.
_SIZES = "WORLD_SIZE", "PMI_SIZE", "OMPI_COMM_WORLD_SIZE", "MV2_COMM_WORLD_SIZE"


def refuse_engines(**used: object) -> None:
    """Raises if an engine with collectives of its own is among `used`, or set by the launcher."""
    for key, name in _ENGINES.items():
        if used.get(key.lower()) or parse_flag_from_env(f"ACCELERATE_USE_{key}"):
            raise UnsupportedError(
                f"Gradwire's integration cannot be used with {name}, because each process must "
                "hold and step the whole model: turn it off"
            )


def work_alone(cpu: bool) -> None:
    """Keeps a launcher's process group from forming, or leaves it, but keeps this rank's device.

    With a group, Accelerate would reduce gradients a second time, and wait for dead ranks.
    """
    if not PartialState._shared_state:
        local_rank = int(os.environ.get("LOCAL_RANK", -1))
        with patch_environment(LOCAL_RANK=-1, **dict.fromkeys(_SIZES, 1)):
            state = PartialState(cpu or parse_flag_from_env("ACCELERATE_USE_CPU"))
        if (
            local_rank >= 0
            and state.device.index is None
            and state.device.type not in ("cpu", "mps")
        ):
            devices = torch.get_device_module(state.device.type)
            state.device = torch.device(state.device.type, local_rank % devices.device_count())
            devices.set_device(state.device)
    kind = PartialState().distributed_type
    if kind == DistributedType.NO:
        return
    if not kind.value.startswith("MULTI_"):
        raise UnsupportedError(f"Gradwire's integration cannot be used with {kind.value}")
    if torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()
    for shared in filter(None, [PartialState._shared_state, AcceleratorState._shared_state]):
        shared.update(
            distributed_type=DistributedType.NO,
            backend=None,
            num_processes=1,
            process_index=0,
            local_process_index=0,
        )


def replace_optimizer(prepared: AcceleratedOptimizer, optimizer: torch.optim.Optimizer) -> None:
    """Puts `optimizer` inside `prepared`, which the script and its schedulers already hold."""
    # With device placement, the constructor would download the whole state and load it again.
    AcceleratedOptimizer.__init__(prepared, optimizer, False, prepared.scaler)
