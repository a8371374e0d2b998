"""Runs one training step's exchange with every shard: gradients up, new weights down.

`Trainee` decides what to send and interprets the results.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from gradwire._services import merge_shards, notices
from gradwire._services.shards import Shards
from gradwire._tensors.device import packed
from gradwire._tensors.error_feedback import Residuals
from gradwire._tensors.parts import Assembly, cut
from gradwire._tensors.rows import Rows
from gradwire._torch.delta_reply import DeltaReply
from gradwire._torch.writes import VALUE
from gradwire._transport.connection import Connection, Scope, expect
from gradwire._transport.interface import Divisible, Meter, Placement, Spec, Stream, Upload
from gradwire._transport.interrupts import UninterruptedWrite
from gradwire._transport.progress import Progress, meters_for
from gradwire.errors import NotFoundError
from gradwire.results import ModelInfo
from gradwire.v1 import reduce_pb2


class StepCalls:
    """A worker's `Step` streams, one per shard, and its residuals for INT8 error feedback."""

    def __init__(self, shards: Shards, encoding: int, overlap: bool) -> None:
        self._shards, self._encoding, self._overlap = shards, encoding, overlap
        self._calls = [_StepCall(connection) for connection in shards]
        self.residuals = Residuals()
        self._checksums: list[dict[int, int]] = []
        # The parameters at a step's base version, if the script has moved the module's since.
        self.synced: Mapping[str, torch.Tensor] = {}
        # True if a tensor did not hold what its delta in the last reply starts from.
        self.missed_delta = False

    def run(
        self,
        header: reduce_pb2.StepHeader,
        held: ModelInfo,
        sent: Sequence[Divisible | Rows],
        values: Sequence[Divisible],
        weights: Assembly,
        write: UninterruptedWrite,
        progress: Progress,
    ) -> list[reduce_pb2.StepResponse]:
        """Sends one contribution, and returns each shard's last response.

        `sent` has the gradients and buffers, and `values` has the tensors that the script has
        written to. `weights` receives the reply, and `write` guards it against interruption.
        """
        shards, destination = self._shards, weights.destination
        self._checksums = [{} for _ in shards]
        deltas = DeltaReply(shards, weights, write) if header.takes_deltas else None
        if self._overlap:
            # With overlap the server cannot process a slice until everything that is sent before it
            # has arrived, so the tensors are sent in the server's order.
            ranks = {spec.name: i for i, spec in enumerate(destination.specs or ())}
            sent = sorted(sent, key=lambda source: ranks.get(source.spec.name, 0))

        def step_on(shard: int) -> reduce_pb2.StepResponse:
            request = request_on(shards, shard, header, held)
            place = write.placement(weights.placement(shard), destination, _number_in)
            place = deltas.placement(shard) if deltas else place
            call, count = self._calls[shard], len(shards)
            parts = [*cut(sent, shard, count), *cut(values, shard, count, _written_tensor)]
            with self.residuals.fed_into(packed(parts, self._encoding), self._encoding) as fed:
                upload = Upload(request, fed, self._encoding, ups[shard], overlap=self._overlap)
                return shards[shard].retry(
                    lambda: call.attempt(upload, place, downs[shard], self._checksums[shard]),
                    of=request.header.contributor.attempt,
                )

        try:
            with (
                meters_for(progress, "gradients", "weights") as (up, down),
                notices.in_round(shards, "model", held.name),
            ):
                ups = merge_shards.meters(write.meter(up), len(shards))
                downs = merge_shards.meters(write.meter(down), len(shards))
                responses = shards.each(step_on)
            if deltas:
                self._checksums, self.missed_delta = [{}], not deltas.write(self.synced)
            return responses
        except NotFoundError as error:
            server = "a shard" if shards.several else "the server"
            mend = (
                ", in which other shards may have stepped their parts: push them, and"
                if shards.several
                else ":"
            )
            raise NotFoundError(
                f"{server} no longer has model {held.name!r}: it restarted, or the model was "
                f"deleted. This worker keeps its weights{mend} wrap the optimizer again to go on",
                error.reason,
            ) from None

    def run_provisionally(
        self,
        header: reduce_pb2.StepHeader,
        held: ModelInfo,
        sent: Sequence[Divisible],
        weights: Assembly,
        await_tensor: Callable[[int], int],
        confirmation: Callable[[], reduce_pb2.StepRequest],
    ) -> tuple[list[reduce_pb2.StepResponse], Residuals]:
        """Like `run`, but sends `sent` in its own order, and makes one attempt.

        It leaves `residuals` as they are, and returns those that follow this contribution. The
        last two arguments are `Upload.await_tensor` and `Upload.afterword`.
        """
        shards, encoding, residuals = self._shards, self._encoding, self.residuals.copy()
        self._checksums = [{} for _ in shards]

        def step_on(shard: int) -> reduce_pb2.StepResponse:
            request = request_on(shards, shard, header, held)
            with residuals.fed_into(cut(sent, shard, len(shards)), encoding) as fed:
                upload = Upload(request, fed, encoding, None, (), True, await_tensor, confirmation)
                place = weights.placement(shard)
                return self._calls[shard].attempt(upload, place, None, self._checksums[shard])

        return shards.each(step_on), residuals

    def checksums(self) -> dict[int, int]:
        """Returns the checksums that were found while the last reply arrived, by address."""
        whole, *others = self._checksums
        for parts in others:
            whole = whole | {at: (whole.get(at, 0) + part) % 2**64 for at, part in parts.items()}
        return whole

    def close(self) -> None:
        for call in self._calls:
            call.close()


def request_on(
    shards: Shards, shard: int, header: reduce_pb2.StepHeader, held: ModelInfo
) -> reduce_pb2.StepRequest:
    request = reduce_pb2.StepRequest(header=header)
    request.header.model = shards.name_on(shard, held.name)
    request.header.model_id = shards.id_on(shard, held.id)
    request.header.base.number = held.version.number
    request.header.base.epoch = shards.id_on(shard, held.version.epoch)
    return request


def _number_in(response: reduce_pb2.StepResponse) -> int:
    return response.version_number


def _written_tensor(spec: Spec) -> str:
    return spec.name.removeprefix(VALUE)


class _StepCall:
    """The `Step` stream to one shard. It is reused for every step, and reopened after a failure."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._stream: Stream | None = None

    def attempt(
        self, upload: Upload, place: Placement[Any], meter: Meter | None, checksums: dict[int, int]
    ) -> reduce_pb2.StepResponse:
        try:
            stream = self._stream = self._stream or self._connection.open("Reduce/Step")
            Scope.track(stream).send(upload)
            return expect(stream.receive(reduce_pb2.StepResponse, place, meter, checksums))
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        stream, self._stream = self._stream, None
        if stream:
            stream.close()
