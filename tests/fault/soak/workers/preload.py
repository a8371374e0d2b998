"""The slow imports. Workers are forked from a process that has done them, and so start at once."""

import gc
import importlib

import torch

for _name in (
    "torch._dynamo",
    "gradwire._torch.local_steps",
    "gradwire._transport.native_deltas",
    "gradwire._transport.native_transport",
    "cluster",
    "workers.steps",
    "workers.syncs",
):
    importlib.import_module(_name)

torch.set_num_threads(1)
# Otherwise each worker would copy the whole heap, as it collects garbage or looks for schedulers.
gc.freeze()
