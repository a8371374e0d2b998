"""Checkpoints share the files that hold unchanged tensors."""

import os

import pytest
import safetensors.torch
import torch
from torch.testing import assert_close

MIB = 1 << 20


def on_disk(folder):
    files = [path.stat() for path in folder.rglob("*.safetensors")]
    return sum({stat.st_ino: stat.st_size for stat in files}.values())


def weights_in(checkpoint):
    tensors = {}
    for path in sorted(checkpoint.glob("weights*.safetensors")):
        tensors |= safetensors.torch.load_file(path)
    return tensors


def assert_holds(site, tensors):
    assert_close(site.client.pull("m").tensors, tensors, rtol=0, atol=0)


@pytest.mark.parametrize("how", ["whole", "delta", "partial", "step"])
def test_a_frozen_base_is_written_once(deploy, how):
    site = deploy("--keep-checkpoints=3")
    model = torch.nn.ParameterDict({"base": torch.randn(MIB // 4), "adapter": torch.randn(500)})
    model["tied"] = model["base"].requires_grad_(False)
    site.client.push("m", model, delta=True)
    if how == "step":
        optimizer = site.client.optimizer(
            "m", model, torch.optim.SGD([model["adapter"]]), workers=1
        )
    for _ in range(5):
        if how == "step":
            model["adapter"].grad = torch.ones(500)
            optimizer.step()
            site.client.checkpoint("m")
        else:
            model["adapter"].data.normal_()
            sent = {"adapter": model["adapter"]} if how == "partial" else model
            site.client.push("m", sent, delta=how == "delta", partial=how == "partial")
    assert len(site.checkpoints()) == 3
    assert MIB < on_disk(site.folder) < 1.02 * MIB
    assert weights_in(site.checkpoints()[-1])["adapter"].equal(model["adapter"])
    site.crash()
    assert_holds(site, dict(model.state_dict()))
    pulled = site.client.pull("m").tensors
    assert pulled["tied"] is pulled["base"]


def test_a_checkpoint_with_no_new_weights_still_has_one_file(deploy):
    site, model = deploy(), torch.nn.ParameterDict({"w": torch.randn(MIB // 4)})
    with site.client.optimizer("m", model, torch.optim.SGD(model.parameters()), workers=1):
        site.client.checkpoint("m")
    first, second = (folder / "weights.safetensors" for folder in site.checkpoints())
    assert first.samefile(second)
    site.client.push("m", model, metadata={"note": "new"})
    site.crash()
    assert site.client.pull("m").metadata == {"note": "new"}
    assert_holds(site, dict(model.state_dict()))


def test_stages_that_take_turns_write_only_their_own_tensors(deploy):
    site, tensors = deploy("--keep-checkpoints=1"), {k: torch.randn(MIB // 16) for k in "abcd"}
    site.client.push("m", tensors)
    for turn, name in enumerate("abcdabdca"):
        before = {path.stat().st_ino for path in site.folder.rglob("weights*")}
        # The last element alone changes, which the start of the tensor does not show.
        tensors[name][-1] = turn
        site.client.push("m", tensors)
        new = [p for p in site.folder.rglob("weights*") if p.stat().st_ino not in before]
        assert [list(safetensors.torch.load_file(path)) for path in new] == [[name]]
        assert on_disk(site.folder) < 2.01 * MIB
        assert_close(weights_in(site.checkpoints()[-1]), tensors, rtol=0, atol=0)
    site.crash()
    assert_holds(site, tensors)


def test_a_model_that_mostly_changes_or_has_new_specs_stays_in_one_file(deploy):
    site, tensors = deploy(), {"frozen": torch.ones(MIB // 16), "w": torch.randn(MIB)}
    site.client.push("m", tensors)
    for change in {"w": torch.randn(MIB)}, {"frozen": torch.ones(2, MIB // 32)}:
        site.client.push("m", tensors := tensors | change)
        whole = safetensors.torch.load_file(site.checkpoints()[-1] / "weights.safetensors")
        assert_close(whole, tensors, rtol=0, atol=0)


@pytest.mark.parametrize(("damage", "pushes"), [("removed", 1), ("cut", 1), ("flipped", 16)])
def test_a_damaged_file_is_not_shared_for_long(deploy, damage, pushes):
    site, tensors = deploy(), {"base": torch.randn(MIB // 4), "adapter": torch.randn(9)}
    site.client.push("m", tensors)
    path = site.checkpoints()[-1] / "weights.safetensors"
    if damage == "removed":
        path.unlink()
    elif damage == "cut":
        os.truncate(path, 1000)
    else:
        path.write_bytes(
            path.read_bytes().replace(tensors["base"][:4].numpy().tobytes(), bytes(16))
        )
    for _ in range(pushes):
        tensors["adapter"].normal_()
        site.client.push("m", tensors)
    site.crash()
    assert_holds(site, tensors)


def test_damage_to_the_newest_changes_falls_back_to_the_checkpoint_before(deploy):
    site, tensors = deploy(), {"base": torch.randn(MIB // 4), "adapter": torch.ones(9)}
    site.client.push("m", tensors)
    site.client.push("m", tensors | {"adapter": torch.zeros(9)})
    os.truncate(site.checkpoints()[-1] / "weights-01.safetensors", 10)
    site.crash()
    assert_holds(site, tensors)
