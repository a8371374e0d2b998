"""What the ranks of the teams in test_teams.py do. Plain workers and the oracle use it too."""

import os
import signal

import pytest
import torch
import torch.distributed as dist
from integration.teams.ranks import divided, whole
from support.devices import best_device
from support.server import eventually
from torch import nn, optim
from torch.distributed.fsdp import fully_shard

import gradwire
from gradwire._services.membership import Membership

OPTIMIZERS = {
    "AdamW": lambda parameters: optim.AdamW(parameters, 0.01, eps=1e-3),
    "NAdam": lambda parameters: optim.NAdam(parameters, 0.01, eps=1e-3),
    "SGD": lambda parameters: optim.SGD(parameters, 0.1, momentum=0.9),
    "Muon": lambda parameters: optim.Muon([each for each in parameters if each.dim() == 2], 0.01),
}


def network(seed=0):
    """One tensor is large enough to divide among replicas, and one too small for every rank."""
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(91, 100), nn.Tanh(), nn.Linear(100, 2))


def batch(step, *shares):
    return torch.cat([torch.randn(2, 91, generator=_seeded(100 * step + each)) for each in shares])


def _seeded(seed):
    return torch.Generator().manual_seed(seed)


def backward(model, inputs):
    model.zero_grad()
    inputs = inputs.to(next(model.parameters()).device)
    (loss := (model(inputs) - 1).square().mean()).backward()
    return loss.item()


def clamp(model):
    with torch.no_grad():
        [*model.parameters()][2].clamp_(-0.09, 0.09)


def alone(kind, shares, steps, clamps=False):
    """One process that trains on the joined batches."""
    model = network()
    optimizer, losses = OPTIMIZERS[kind](model.parameters()), []
    for step in range(steps):
        losses.append(backward(model, batch(step, *shares)))
        optimizer.step()
        if clamps and step < steps - 1:
            clamp(model)
    return model, optimizer, losses


def wrapped(client, layout, kind, seed=0, method="optimizer", **options):
    model, team = divided(network(seed), layout) if layout else (network(seed), {})
    local = (
        OPTIMIZERS[kind](model.parameters()) if isinstance(kind, str) else kind(model.parameters())
    )
    return model, getattr(client, method)("m", model, local, **team, **{"timeout": 300, **options})


def train(rank, address, layout, kind, shares, steps, options, clamps=False):
    """`shares` has the share of each batch that each rank trains on."""
    with gradwire.connect(address, worker=f"{layout}{shares[0]}-{rank}") as client:
        model, optimizer = wrapped(client, layout, kind, **options)
        checksum = getattr(optimizer._trainee.replica, "checksum", int)()
        while (step := optimizer.steps) < steps:
            loss = backward(model, batch(step, shares[rank]))
            weight = 1 / shares.count(shares[rank])
            result = optimizer.step(weight=weight, metrics={"loss": loss})
            if clamps and step < steps - 1:
                clamp(model)
        state = whole(optimizer.state_dict()["state"])
        return {
            "weights": whole(model),
            "state": state,
            "workers": result.workers,
            "checksum": checksum,
        }


def train_before_and_after_a_join(rank, address, layout, kind):
    """The first worker takes three steps alone, and then both take three."""
    with gradwire.connect(address, worker=f"{layout}-{rank}") as client:
        model, optimizer = wrapped(client, layout, kind)
        is_first = optimizer.steps == 0
        while (step := optimizer.steps) < 6:
            if is_first and step == 3:
                eventually(lambda: len(optimizer.members) == 2, seconds=300)
            backward(model, batch(step, 0))
            assert len(optimizer.step().workers) == (1 if step < 3 else 2)
        return whole(model)


def push_and_pull(rank, address, layout):
    with gradwire.connect(address) as client:
        models = [
            network(seed).append(nn.BatchNorm1d(2)).append(nn.Linear(2, 2)) for seed in (0, 1)
        ]
        for model in models:
            model.append(nn.Linear(2, 2))
            model[-1].weight = model[-2].weight
        (source, _), (target, _) = (divided(model, layout) for model in models)
        moved = []
        pushed = client.push("m", source, progress=lambda _, total: moved.append(total))
        # After a forward pass, FSDP2's root holds whole tensors.
        target.eval()(inputs := batch(0, 0).to(best_device()))
        pulled = client.pull("m", into=target, progress=lambda _, total: moved.append(total))
        assert pulled.version == pushed.version
        assert client.pull("m", into=target, have=pushed.version) is None
        torch.testing.assert_close(whole(pulled.tensors), whole(source), rtol=0, atol=0)
        torch.testing.assert_close(target(inputs), source.eval()(inputs))
        assert not client.push("m", target, expected=0).accepted
        for _ in range(2):
            client.push("narrow", source, delta=True, dtype=torch.bfloat16)
        with pytest.raises(gradwire.InvalidArgumentError, match="is a DTensor"):
            client.subscribe("m", into=target)

        tensors = {"w": torch.zeros_like(source.state_dict()["0.weight"])}
        assert client.push_or_load("w", {"w": tensors["w"] + 1}, expected=0).accepted
        assert not client.push_or_load("w", tensors, expected=0).accepted
        assert whole(tensors)["w"].eq(1).all()
        if rank == 0:
            client.push("w", {"w": torch.ones(tensors["w"].to_local().shape)})
        with pytest.raises(gradwire.InvalidArgumentError, match=r"\(100, 91\) here"):
            client.pull("w", into=tensors)
        with pytest.raises(gradwire.InvalidArgumentError, match=r"DTensor.*full_tensor"):
            client.all_reduce("g", tensors, workers=1)
        return {"weights": whole(source), "moved": max(moved)}


def local_steps(rank, address, layout, share, options):
    with gradwire.connect(address, worker=f"{layout}-{rank}") as client:
        model, outer = wrapped(client, layout, "SGD", method="local_steps", workers=2, **options)
        inner = optim.SGD(model.parameters(), 0.05)
        for step in range(6):
            backward(model, batch(step, share))
            inner.step()
            if step % 2:
                outer.sync(weight=1 / dist.get_world_size() if layout else 1)
        outer.close()
        return whole(model)


def checkpointed(rank, address, kind, folder, steps):
    """Resumes from `folder`, if it exists, after wrapping. Saves there at the end."""
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

    with gradwire.connect(address) as client:
        model, optimizer = wrapped(client, "fsdp", kind, seed=int(folder.exists()), workers=1)
        if folder.exists():
            weights, state = get_state_dict(model, optimizer)
            dcp.load({"weights": weights, "state": state}, checkpoint_id=folder)
            set_state_dict(model, optimizer, model_state_dict=weights, optim_state_dict=state)
        for step in steps:
            backward(model, batch(step, 0))
            optimizer.step()
        weights, state = get_state_dict(model, optimizer)
        dcp.save({"weights": weights, "state": state}, checkpoint_id=folder)
        return whole(model)


def lose_a_rank(rank, address, folder):
    """Rank 1 dies after a step. Rank 0 stays alive, and steps again only once "left" exists."""
    client = gradwire.connect(address, worker=f"team-{rank}")
    model, optimizer = wrapped(client, "fsdp", "SGD")
    backward(model, batch(0, 0))
    optimizer.step()
    if rank == 1:
        eventually((folder / "stepped").exists)
        os.kill(os.getpid(), signal.SIGKILL)
    (folder / "stepped").touch()
    eventually((folder / "left").exists)
    with pytest.raises(gradwire.UnavailableError, match="lost a rank"):
        optimizer.step()
    client.close()


def disagree(rank, address):
    with gradwire.connect(address) as client:
        _, optimizer = wrapped(client, "ddp", "SGD")
        with pytest.raises(gradwire.InvalidArgumentError, match="weight must be one number"):
            optimizer.step(weight="many" if rank else 1)
        with pytest.raises(gradwire.ConflictError, match="the same calls, in the same order"):
            optimizer.pull() if rank else optimizer.step()
        model, optimizer = wrapped(client, "ddp", "SGD")
        backward(model, batch(0, 0))
        if rank:
            model.zero_grad()
        with pytest.raises(gradwire.ConflictError, match="'step, with tensors'"):
            optimizer.step()


def follow_the_manual(rank, address, block):
    names = {"client": gradwire.connect(address), "model": network(), "torch": torch}
    exec(block, names | {"fully_shard": fully_shard}, names)
    backward(names["model"], batch(0, rank))
    names["optimizer"].step()
    return whole(names["model"])


def end_without_groups(rank, address, layout):
    """The script destroys its groups before the team has saved its steps."""
    with gradwire.connect(address) as client:
        model, team = divided(network().append(nn.LayerNorm(2)), layout)
        local = OPTIMIZERS["NAdam"](model.parameters())
        optimizer = client.optimizer("m", model, local, clip_norm=0.01, **team)
        for step in range(2):
            backward(model, batch(step, 0))
            optimizer.step()
        weights = whole(model)
        dist.destroy_process_group()
    return weights


def be_taken_over(rank, address):
    with gradwire.connect(address, worker="team") as client:
        model, optimizer = wrapped(client, "ddp", "NAdam")
        backward(model, batch(0, 0))
        optimizer.step()
        if rank == 0:
            other = gradwire.connect(address, worker="team")
            taken = Membership(other._shards, "m", "model")
            eventually(lambda: not optimizer._trainee.membership.active)
            taken.close()
        with pytest.raises(gradwire.ConflictError, match="its own name"):
            optimizer.step()
    dist.barrier()


def step_with_a_nan(rank, address, kind):
    with gradwire.connect(address) as client:
        model, optimizer = wrapped(client, "fsdp", kind)
        backward(model, batch(0, rank))
        if rank == 1:
            model[0].weight.grad.to_local()[-1, -1] = torch.nan
        return {"outcome": str(optimizer.step().outcome), "weights": whole(model)}
