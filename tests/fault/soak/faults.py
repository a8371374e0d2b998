"""The faults. Each strikes while one worker of every role is stalled in the middle of a call."""

import signal
import time
from uuid import uuid4

from link import DOWN, UP
from support.bundles import chunks
from support.stubs import Stubs, background
from workers import KEEPALIVE, RETRIED, ROLES

REMEMBERED_IDS = 16384


def stall(cluster, generator, direction=None):
    """Picks the victims, and returns them once each one's link has reached its byte."""
    victims = []
    for name, role in ROLES.items():
        victim = generator.choice([w for w in cluster.workers if w.assignment.role == name])
        way = generator.choice((UP, DOWN)) if direction is None else direction
        victim.link.stall_after(way, generator.randrange(role.traffic[way]))
        victims.append(victim)

    def moving():
        return [victim.name for victim in victims if not victim.link.stalled]

    cluster.wait_until(lambda: not moving(), lambda: f"traffic of {', '.join(moving())}")
    return victims


def resume(victims):
    for victim in victims:
        victim.link.resume()


def cut(victims):
    for victim in victims:
        victim.link.cut()


def cut_uploads(cluster, generator):
    cut(stall(cluster, generator, UP))


def cut_replies(cluster, generator):
    cut(stall(cluster, generator, DOWN))


def partition_workers(cluster, generator):
    victims = stall(cluster, generator)
    cluster.await_progress("while others were cut off", excused=victims)
    resume(victims)


def kill_workers(cluster, generator):
    _replace_workers(cluster, stall(cluster, generator), signal.SIGKILL, cut)


def terminate_workers(cluster, generator):
    _replace_workers(cluster, stall(cluster, generator), signal.SIGTERM, resume)


def _replace_workers(cluster, victims, number, release):
    for victim in victims:
        cluster.end_worker(victim, number)
    release(victims)
    cluster.await_progress("while others were dead", excused=victims)
    for victim in victims:
        cluster.start_worker(victim)


def stop_workers(cluster, generator):
    victims = stall(cluster, generator)
    for victim in victims:
        victim.send_signal(signal.SIGSTOP)
    resume(victims)
    cluster.await_progress("while others were stopped", excused=victims)
    for victim in victims:
        victim.send_signal(signal.SIGCONT)


def interrupt_workers(cluster, generator):
    victims = stall(cluster, generator)
    for victim in victims:
        victim.send_signal(signal.SIGINT)
    cluster.pause(0.1)
    resume(victims)


def delay_retries(cluster, generator):
    """A reply is lost, and the retry comes when the server has forgotten the ids around it."""
    (victim,) = (each for each in cluster.workers if each.assignment.role == "retrier")
    victim.link.stall_after(DOWN, generator.randrange(100))
    cluster.wait_until(lambda: victim.link.stalled, "traffic of the retrier")
    api, nothing = Stubs(cluster.server.address), chunks({"others": [0.0]})
    flood = (
        api.step_requests(None, "flood", model=RETRIED, pieces=nothing, request_id=uuid4().hex)[0]
        for _ in range(REMEMBERED_IDS)
    )
    answers = []
    answered = background(lambda: answers.extend(None for _ in api.reduce.Step(flood)))
    # On a busy machine the whole flood takes minutes, so only a pause in it counts as a hang.
    while not answered.done():
        goal = len(answers) + 1000
        cluster.wait_until(
            lambda goal=goal: answered.done() or len(answers) >= goal, "a flood of steps"
        )
    answered.result()
    api.channel.close()
    victim.link.cut()


def stop_server(cluster, generator):
    victims = stall(cluster, generator)
    cluster.server.process.send_signal(signal.SIGSTOP)
    resume(victims)
    # Either a hiccup, or long enough that the workers give up their connections.
    cluster.pause(generator.choice((0.3, 2.2 * KEEPALIVE)))
    cluster.server.process.send_signal(signal.SIGCONT)


def kill_server(cluster, generator):
    victims = stall(cluster, generator)
    cluster.signal_server_to_end(signal.SIGKILL)
    cluster.await_server_exit(-signal.SIGKILL)
    cluster.audit.crash_times.append(time.monotonic())
    cut(victims)
    cluster.start_server()


def terminate_server(cluster, generator):
    victims = stall(cluster, generator)
    cluster.signal_server_to_end(signal.SIGTERM)
    # Otherwise it has to stop with peers that never answer.
    if generator.random() < 0.5:
        resume(victims)
    cluster.await_server_exit(0)
    resume(victims)
    cluster.start_server()


SPARING_THE_SERVER = (
    cut_uploads,
    cut_replies,
    partition_workers,
    kill_workers,
    terminate_workers,
    stop_workers,
    interrupt_workers,
    stop_server,
)
ALL = (*SPARING_THE_SERVER, delay_retries, kill_server, terminate_server)
# These take little time, so they come more often.
QUICK = (cut_uploads, cut_replies, cut_replies, kill_workers)
