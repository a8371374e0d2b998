"""A partial push to a model whose workers step for themselves."""

from support.bundles import chunks
from support.stubs import TIMEOUT, background, refused, reply_of, requests

from gradwire.v1 import reduce_pb2 as reduce


def step(api, number):
    header = {"contributor": {"worker": "a"}, "step": number, "worker_step": {"model": "m"}}
    messages = requests(reduce.AllReduceRequest, header, chunks({"w": [1.0]}))
    return reply_of(list(api.reduce.AllReduce(iter(messages), timeout=TIMEOUT)))


def refresh(api, number, values):
    restore = {"worker": "a", "refreshes": number, "steps": number - 1}
    header = reduce.SetOptimizerStateHeader(model="m", restore=restore)
    messages = requests(reduce.SetOptimizerStateRequest, header, chunks(values))
    return api.reduce.SetOptimizerState(iter(messages), timeout=TIMEOUT)


def test_no_step_is_taken_between_the_copy_and_the_push(api):
    api.push({"w": [0.0], "other": [0.0]})
    training = reduce.Training(worker_optimizer="Lion", round={"size": 1})
    api.reduce.Configure(reduce.ConfigureRequest(model="m", training=training))
    membership = api.join("a")
    assert step(api, 1).outcome == "APPLIED"

    pushing = background(api.push, {"other": [7.0]}, partial=True)
    assert next(each.refresh_from for each in membership if each.refresh_from) == 2
    with refused("FAILED_PRECONDITION", "RESULT_GONE", "version 2"):
        step(api, 2)
    assert refresh(api, 2, {"value/w": [-1.0]}).accepted

    pushed = pushing.result().model
    assert pushed.steps == 1
    assert {name: value.item() for name, value in api.pull().tensors.items()} == {
        "w": -1,
        "other": 7,
    }
    assert step(api, pushed.version.number).outcome == "APPLIED"
