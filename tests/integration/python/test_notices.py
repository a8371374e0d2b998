"""Warnings about results that a script would not notice."""

import pytest
import torch
from support.training import counter, each, through_a_file
from torch import nn


def test_an_all_reduce_that_is_not_counted_is_logged(client, group, caplog):
    client.all_reduce(group, {"x": torch.ones(1)}, workers=1)
    client.all_reduce(group, {}, workers=1, weight=0)
    assert caplog.messages == []
    client.all_reduce(group, {"x": torch.tensor([torch.nan])}, workers=1)
    assert f"an all-reduce of group '{group}' was not counted (not_finite)" in caplog.text


def test_a_step_that_overlap_counted_in_part_is_logged_as_such(pair, caplog):
    workers = [counter(client, 1 << 21, workers=2, overlap=True) for client in pair]
    workers[0][0]["w"].grad[-1] = torch.nan
    result, _ = each(lambda worker: worker[1].step(), workers)
    assert (result.outcome, result.round.partial_workers) == ("not_finite", ["a"])
    assert "was not counted in full (not_finite)" in caplog.text


@pytest.mark.parametrize("step_on", ["server", "workers"])
@pytest.mark.parametrize("clips", [False, True])
def test_workers_that_clip_their_own_gradients_are_told_once(pair, caplog, step_on, clips):
    def work(worker, gradient):
        model, optimizer = worker
        for _ in range(5):
            model["w"].grad.fill_(gradient)
            if clips:
                nn.utils.clip_grad_norm_(model.parameters(), 1)
            optimizer.step()

    each(work, [counter(client, workers=2, step_on=step_on) for client in pair], [10, -2])
    assert caplog.text.count("pass `clip_norm` instead") == (2 if clips else 0)


def test_a_checkpoint_that_takes_the_run_back_is_logged(client, caplog):
    model, optimizer = counter(client)
    optimizer.step()
    weights, state = through_a_file([model.state_dict(), optimizer.state_dict()])
    optimizer.step()
    optimizer.close()
    model, optimizer = counter(client)
    model.load_state_dict(weights)
    optimizer.load_state_dict(state)
    assert caplog.text.count("takes model 'm' back from step 2 to 1") == 1
