"""Workers that step for themselves, when a reply is lost."""

import torch
from support.relay import DOWN, Relay
from support.server import eventually
from support.stubs import background

import gradwire


def worker(address, name, **options):
    """Returns a function that adds 1 to one column, and returns the outcome and the weights."""
    model = torch.nn.ParameterDict({"w": torch.zeros(4)})
    sgd, client = torch.optim.SGD(model.parameters(), 1), gradwire.connect(address, worker=name)
    optimizer = client.optimizer("m", model, sgd, step_on="workers", sum=True, **options)

    def step(column):
        model["w"].grad = -torch.eye(4)[column]
        return optimizer.step().outcome, model["w"].tolist()

    return step


def test_a_retry_learns_that_it_counted_after_the_others_have_gone_on(start):
    address = start().address
    with gradwire.connect(address) as observer:
        relay = Relay(address)
        a, b = worker(relay.address, "a", workers=1), worker(address, "b", workers=1)
        relay.stall_after(DOWN, 0)
        lost = background(a, 0)
        eventually(lambda: observer.history("m"))
        b(1), b(2)
        relay.cut()
        outcome, weights = lost.result()
        assert (outcome, weights[0]) == ("applied", 1)
        relay.close()
