"""Workers that are threads of one process."""

import sys

from support.training import counter

from gradwire._torch.replica import Replica


def test_a_step_goes_on_while_another_thread_wraps_an_optimizer(pair):
    """The tracer stands for a switch of threads while the step goes through the open replicas."""
    model, optimizer = counter(pair[0])
    others = [counter(pair[1], model_name="other-0")]

    def switch(frame, event, _):
        caller = frame.f_back
        if frame.f_code.co_filename.endswith(("_weakrefset.py", "weak_set.py")):
            while caller and caller.f_code is not Replica._siblings.__code__:
                caller = caller.f_back
            if caller and len(others) < 5:
                others.append(counter(pair[1], model_name=f"other-{len(others)}"))

    tracer = sys.gettrace()
    sys.settrace(switch)
    try:
        optimizer.step()
    finally:
        sys.settrace(tracer)
    assert (model["w"].item(), len(others)) == (1, 5)
