"""The wrapper is the user's optimizer to all who look at it. Each script runs plain and wrapped."""

import copy
import logging

import pytest
import torch
import torch.distributed.checkpoint as dcp
from support.training import each, network, train_on
from torch import nn, optim
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.testing import assert_close

DATA = torch.randn(8, 4, 5, generator=torch.Generator().manual_seed(1))

pytestmark = [
    pytest.mark.one_transport,
    pytest.mark.filterwarnings("ignore:torch.distributed is disabled"),
]


@pytest.fixture
def both_ways(client):
    """Runs a script with a function that wraps an optimizer, and with one that does not."""

    def run(script, **tolerance):
        found = []
        for wrap in lambda _, local, name="m": local, wrap_here:
            torch.manual_seed(0)
            found.append(script(wrap))
        if tolerance.get("exactly"):
            assert found[1] == found[0]
        else:
            assert_close(found[1], found[0], **tolerance)

    def wrap_here(model, local, name="m"):
        return client.optimizer(name, model, local, workers=1)

    return run


def test_every_hook_runs_once_whenever_it_was_registered(both_ways):
    kinds = ["step", "state_dict", "load_state_dict"]
    names = [f"register_{kind}_{when}_hook" for kind in kinds for when in ("pre", "post")]

    def script(wrap):
        calls, model = [], network()
        local = optim.Adam(model.parameters())

        def register(optimizer, label):
            return [
                getattr(optimizer, name)(lambda *_, name=name: calls.append((label, name)))
                for name in names
            ]

        register(local, "before")
        optimizer = wrap(model, local)
        register(optimizer, "on the wrapper")
        for handle in register(local, "removed"):
            handle.remove()
        register(local, "after")
        with register_optimizer_step_pre_hook(lambda *_: calls.append("global")):
            train_on(model, optimizer, DATA[:2])
        optimizer.load_state_dict(local.state_dict())
        return calls

    both_ways(script, exactly=True)


def test_hooks_change_gradients_and_state_dicts(both_ways):
    def script(wrap):
        model, scaler = network(), torch.amp.GradScaler("cpu")
        optimizer = wrap(model, optim.SGD(model.parameters(), 1, momentum=0.5))
        optimizer.register_step_pre_hook(
            lambda *_: nn.utils.clip_grad_value_(model.parameters(), 0.1)
        )
        optimizer.register_state_dict_post_hook(lambda _, saved: {"inner": saved})
        optimizer.register_load_state_dict_pre_hook(lambda _, saved: saved["inner"])
        scaler.scale(model(DATA[0]).sum()).backward()
        scaler.step(optimizer)
        saved = copy.deepcopy(optimizer.state_dict())
        train_on(model, optimizer, DATA[:2])
        optimizer.load_state_dict(saved)
        return train_on(model, optimizer, DATA[2:]).state_dict()

    both_ways(script)


def test_state_is_read_and_edited(both_ways):
    def script(wrap):
        model = network()
        optimizer = wrap(model, optim.Adam(model.parameters(), 0.1))
        seen = [len(optimizer.state)]
        for edit in (
            lambda: seen.append(optimizer.state[model[0].bias]["exp_avg"].clone()),
            lambda: optimizer.state[model[0].weight]["exp_avg"].mul_(0.5),
            lambda: optimizer.state[model[0].bias].update(note=torch.ones(1)),
            lambda: optimizer.state.pop(model[2].bias),
            lambda: seen.append(copy.deepcopy(optimizer.state_dict()["state"])),
            lambda: setattr(optimizer, "state", type(optimizer.state)(dict)),
        ):
            train_on(model, optimizer, DATA[:2])
            edit()
        return seen, train_on(model, optimizer, DATA).state_dict()

    both_ways(script)


def test_an_edit_that_every_worker_makes_is_made_once(pair):
    models = [nn.ParameterList([torch.zeros(1)]) for _ in pair]
    optimizers = [
        client.optimizer("m", model, optim.SGD(model.parameters(), 1, momentum=0.5), workers=2)
        for client, model in zip(pair, models, strict=True)
    ]
    for model in models:
        model[0].grad = torch.ones(1)
    each(lambda optimizer: optimizer.step(), optimizers)
    for optimizer, model in zip(optimizers, models, strict=True):
        optimizer.state[model[0]]["momentum_buffer"] *= 4
        optimizer._trainee.state.send_edits()
    each(lambda optimizer: optimizer.step(), optimizers)
    assert models[0][0].item() == -4


def test_its_class_attributes_and_copies(both_ways):
    def script(wrap):
        model = network()
        local = optim.AdamW(model.parameters(), 0.1)
        local.label = "mine"
        optimizer = wrap(model, local)
        train_on(model, optimizer, DATA[:3])
        twin = train_on(*copy.deepcopy((model, optimizer)), DATA[3:])
        torch.testing.assert_close(
            twin.state_dict(), train_on(model, optimizer, DATA[3:]).state_dict()
        )
        shared = optimizer.defaults is local.defaults, optimizer.param_groups is local.param_groups
        groups = optimizer.state_dict()["param_groups"]
        return isinstance(optimizer, optim.AdamW), repr(optimizer), optimizer.label, shared, groups

    both_ways(script, exactly=True)


def test_a_closures_loss_is_returned(client):
    model = network()
    optimizer = client.optimizer("m", model, optim.SGD(model.parameters()))

    def closure():
        closure.loss = model(DATA[0]).sum()
        closure.loss.backward()
        return closure.loss

    with torch.no_grad():
        assert optimizer.step(closure) is closure.loss
    assert (optimizer.step(closure=lambda: None), optimizer.last_result.applied) == (None, True)


def test_adagrads_first_sum_is_the_constructors(both_ways):
    def script(wrap):
        model = network()
        groups = [{"params": model.parameters(), "initial_accumulator_value": 9}]
        optimizer = wrap(model, optim.Adagrad(groups, 0.1, initial_accumulator_value=0.5))
        return train_on(model, optimizer, DATA).state_dict()

    both_ways(script)


@pytest.mark.parametrize("make", [optim.Adam, optim.SGD, lambda p: optim.SGD(p, 0.1, 0.9)])
@pytest.mark.parametrize("name", ["m", "another"])
def test_distributed_checkpoint_saves_and_resumes(client, both_ways, tmp_path, make, name):
    def build(wrap, name):
        model = network()
        optimizer = wrap(model, make(model.parameters()), name)
        return model, optimizer

    def script(wrap):
        model, optimizer = build(wrap, "m")
        train_on(model, optimizer, DATA[:3])
        optimizer.zero_grad()
        dcp.save(dict(enumerate(get_state_dict(model, optimizer))), checkpoint_id=tmp_path)
        train_on(model, optimizer, DATA[3:5])
        getattr(optimizer, "close", list)()
        model, optimizer = build(wrap, name)
        dcp.load(saved := dict(enumerate(get_state_dict(model, optimizer))), checkpoint_id=tmp_path)
        set_state_dict(model, optimizer, model_state_dict=saved[0], optim_state_dict=saved[1])
        return train_on(model, optimizer, DATA[3:]).state_dict()

    both_ways(script)
    assert len(client.history(name)) == (10 if name == "m" else 5)


@pytest.mark.parametrize("dtype", [torch.complex64, torch.complex128])
@pytest.mark.parametrize("kind", [optim.SGD, optim.AdamW, optim.RMSprop, optim.Adagrad])
def test_complex_parameters_and_buffers(both_ways, dtype, kind):
    def script(wrap):
        model = nn.Linear(5, 3, dtype=dtype)
        model.register_buffer("turn", torch.exp(1j * torch.arange(3, dtype=torch.float64)))
        optimizer = wrap(model, kind(model.parameters(), 0.05, weight_decay=0.1))
        train_on(model, optimizer, torch.randn(3, 4, 5, dtype=dtype))
        optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
        train_on(model, optimizer, torch.randn(3, 4, 5, dtype=dtype))
        return model.state_dict(), optimizer.state_dict()["state"]

    both_ways(script)


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed", "16-mixed"])
def test_lightning_clips_schedules_and_resumes(both_ways, tmp_path, precision):
    lightning = pytest.importorskip("lightning")
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    scaled = lightning.pytorch.plugins.MixedPrecision

    def script(wrap):
        class Module(lightning.LightningModule):
            def __init__(self):
                super().__init__()
                self.net = network()

            def training_step(self, batch, _):
                return self.net(batch).float().square().mean()

            def configure_optimizers(self):
                optimizer = wrap(self, optim.AdamW(self.parameters(), 0.01))
                return [optimizer], [optim.lr_scheduler.StepLR(optimizer, 1, 0.5)]

        def fit(epochs, checkpoint=None):
            options = {"precision": precision}
            if precision == "16-mixed":
                options = {"plugins": scaled(precision, "cpu", torch.amp.GradScaler("cpu", 64))}
            trainer = lightning.Trainer(
                max_epochs=epochs, gradient_clip_val=0.1, barebones=True, **options
            )
            batches = torch.utils.data.DataLoader(DATA[:3], batch_size=None)
            trainer.fit(module := Module(), batches, ckpt_path=checkpoint)
            trainer.save_checkpoint(tmp_path / f"{epochs}.ckpt")
            getattr(trainer.optimizers[0], "close", list)()
            return module.state_dict()

        return fit(1), fit(2, tmp_path / "1.ckpt"), fit(3, tmp_path / "1.ckpt")

    both_ways(script, **({} if precision == "32-true" else {"atol": 1e-3, "rtol": 0}))


def test_steps_that_are_not_counted_are_logged_at_a_bounded_rate(client, caplog, monkeypatch):
    model = network()
    optimizer = client.optimizer("m", model, optim.SGD(model.parameters()))
    train_on(model, optimizer, DATA[:1])
    optimizer.step(weight=0)
    assert caplog.messages == []
    train_on(model, optimizer, DATA * torch.nan)
    assert len(caplog.messages) == 1
    assert "not counted (not_finite)" in caplog.text
    monkeypatch.setattr(optimizer._trainee._uncounted, "_quiet_until", 0)
    optimizer.step()
    assert "Nor were 7 more" in caplog.messages[1]
