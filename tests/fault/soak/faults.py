"""The faults. Each strikes while one worker of every role is stalled in the middle of a call."""

import contextlib
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from uuid import uuid4

from link import DOWN, UP
from promises import KEEPALIVE, RETRIED, no_hang

from gradwire._transport.interface import Upload
from gradwire.v1 import reduce_pb2

REMEMBERED_IDS = 16384
_FLOOD_BATCH = 128


def stall(cluster, generator, direction=None):
    """Picks the victims, and returns them once each one's link has reached its byte."""
    roles = dict.fromkeys(worker.role for worker in cluster.workers)
    victims = [generator.choice([w for w in cluster.workers if w.role is role]) for role in roles]
    for is_last in (False, True):
        wave = [victim for victim in victims if victim.role.stalls_last == is_last]
        for victim in wave:
            way = generator.choice((UP, DOWN)) if direction is None else direction
            traffic = victim.role.traffic(way, victim.assignment.shares_memory)
            victim.link.stall_after(way, int(generator.random() * traffic))
        cluster.drive(wave, lambda victim: victim.link.stalled, "traffic")
    for victim in victims:
        if victim.role.moves_large_bundles:
            way = "with" if victim.maps_regions() else "without"
            cluster.audit.counted(f"victims {way} shared memory")
    return victims


def _stall_amid_calls(cluster, generator):
    """For a fault of the server, which should find the other workers at work too."""
    victims = stall(cluster, generator)
    cluster.stir(generator.uniform(0, 0.1))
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
    cluster.end_workers(victims, number)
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
    for victim in (each for each in cluster.workers if each.assignment.role == "retrier"):
        victim.link.stall_after(DOWN, generator.randrange(100))
        cluster.drive([victim], lambda each: each.link.stalled, "traffic")
        # Leaving the block closes the client first, which ends a call that hangs.
        with ThreadPoolExecutor(1) as thread, cluster.connect() as client:
            _flood(cluster, client._connection, thread)
        victim.link.cut()
        cluster.await_progress("after a flood")
        # Every later checkpoint would write the flood's ids and rounds again, which is slow.
        cluster.end_workers([victim], signal.SIGKILL)
        with no_hang("a deletion"), cluster.connect() as client:
            client.delete_model(RETRIED)
        cluster.start_worker(victim)


def _flood(cluster, connection, thread):
    """Sends empty steps, a batch at a time: on a busy machine, the whole flood takes minutes."""

    def send_batch():
        for _ in range(_FLOOD_BATCH):
            who = {"worker": "flood", "weight": 0, "request_id": uuid4().hex}
            header = {"model": RETRIED, "contributor": who, "reply": reduce_pb2.REPLY_NONE}
            stream.send(Upload(reduce_pb2.StepRequest(header=header, chunk={"last": True})))
        for _ in range(_FLOOD_BATCH):
            assert stream.receive(reduce_pb2.StepResponse, None).HasField("result")

    with contextlib.closing(connection.open("Reduce/Step")) as stream:
        for batch in [thread.submit(send_batch) for _ in range(REMEMBERED_IDS // _FLOOD_BATCH)]:
            cluster.wait_until(batch.done, "a flood of steps")
            batch.result()


def stop_server(cluster, generator):
    victims = _stall_amid_calls(cluster, generator)
    cluster.server.process.send_signal(signal.SIGSTOP)
    resume(victims)
    # Either a hiccup, or long enough that the workers give up their connections.
    cluster.pause(generator.choice((0.3, 2.2 * KEEPALIVE)))
    cluster.server.process.send_signal(signal.SIGCONT)


def kill_server(cluster, generator):
    victims = _stall_amid_calls(cluster, generator)
    cluster.signal_server_to_end(signal.SIGKILL)
    cluster.await_server_exit(-signal.SIGKILL)
    cluster.audit.items.crash_times.append(time.monotonic())
    cut(victims)
    cluster.start_server()


def terminate_server(cluster, generator):
    victims = _stall_amid_calls(cluster, generator)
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
ENDING_THE_SERVER = (kill_server, terminate_server)
ALL = (*SPARING_THE_SERVER, *ENDING_THE_SERVER, delay_retries)
# These take little time, so they come more often.
_QUICK = (cut_uploads, cut_replies) * 5 + (interrupt_workers, interrupt_workers, kill_workers)


def of_first_half(generator):
    """Every kind once, and then deck after deck. The flood is slow, so it comes seldom."""
    yield from generator.sample(ALL, len(ALL))
    deck = (*SPARING_THE_SERVER, *ENDING_THE_SERVER, *_QUICK, kill_server) * 8 + (delay_retries,)
    while True:
        yield from generator.sample(deck, len(deck))


def of_second_half(generator):
    deck = (*SPARING_THE_SERVER, *_QUICK)
    while True:
        yield from generator.sample(deck, len(deck))
