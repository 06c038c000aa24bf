"""Batch jobs that die at their first failed call, as an experiment's do."""

import queue
import threading
import time
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any, Literal, Self

import numpy as np
from tritonclient.grpc import service_pb2

from harness import messages
from harness.address import Address
from harness.credentials import NOBODY, Credentials
from harness.rpc import Rpc, outcome
from harness.waiting import PATIENCE

MAX_CONNECTIONS = 2000
STOPPED = "stopped before its end"
WIDTH = 4

Opening = Literal["together", "serially"]


@dataclass(frozen=True)
class Job:
    """Calls ModelConfig with no deadline on each connection, and once all have answered, makes
    `requests` of a sleeper on each, one at a time. A request's id is NAME-CONNECTION-NUMBER.
    """

    name: str = "job"
    model: str = "sleeper"
    requests: int = 4
    deadline: float = 2  # Of each request, in seconds.
    rows: int = 1
    start: float = 0  # Seconds after the `with` block begins.
    connections: int = 1
    opening: Opening = "together"  # Serially, each opens when the last has its answer.
    credentials: Credentials = NOBODY


def burst(job: Job, count: int, seconds: float) -> list[Job]:
    """Numbered copies that arrive evenly over `seconds`, from the job's `start`."""
    return [
        replace(job, name=f"{job.name}{number}", start=job.start + seconds * number / count)
        for number in range(count)
    ]


@dataclass
class Fate:
    """Filled in as the job goes. Times are on the monotonic clock, as in a sleeper's log."""

    job: Job
    began: float | None = None
    admitted: float | None = None  # When its last start-up call was answered.
    ended: float | None = None
    replies: int = 0
    failure: str | None = None

    @property
    def finished(self) -> bool:
        return self.replies == self.job.requests * self.job.connections


class Jobs:
    """Runs each job in a thread. Leaving the `with` block stops those that are left."""

    def __init__(self, address: Address, jobs: Sequence[Job]) -> None:
        if sum(job.connections for job in jobs) > MAX_CONNECTIONS:
            raise ValueError(f"the jobs have over {MAX_CONNECTIONS} connections")
        self.fates = [Fate(job) for job in jobs]
        self._runners = [_Runner(address, fate) for fate in self.fates]

    def __enter__(self) -> Self:
        now = time.monotonic()
        for runner in self._runners:
            runner.begin(now)
        return self

    def __exit__(self, *_: object) -> None:
        self._stop()

    def wait(self, timeout: float = PATIENCE) -> list[Fate]:
        """Jobs that have not ended by then are stopped, with the failure `STOPPED`."""
        self._join(timeout)
        self._stop()
        return self.fates

    def _stop(self) -> None:
        for runner in self._runners:
            runner.stop()
        self._join(PATIENCE)

    def _join(self, timeout: float) -> None:
        end = time.monotonic() + timeout
        for runner in self._runners:
            runner.join(max(0, end - time.monotonic()))


class _DiedError(Exception):
    pass


class _Runner(threading.Thread):
    def __init__(self, address: Address, fate: Fate) -> None:
        super().__init__(daemon=True)
        self._address, self._fate, self._job = address, fate, fate.job
        self._stopping = threading.Event()
        # Calls that have ended, each with its connection's number. `None` stops the job.
        self._ended: queue.SimpleQueue[tuple[int, Any] | None] = queue.SimpleQueue()

    def begin(self, now: float) -> None:
        self._due = now + self._job.start
        self.start()

    def stop(self) -> None:
        self._stopping.set()
        self._ended.put(None)

    def run(self) -> None:
        fate = self._fate
        # Closing its connections cancels a dead job's other calls, as its process's exit would.
        with ExitStack() as stack:
            try:
                if self._stopping.wait(max(0, self._due - time.monotonic())):
                    raise _DiedError(STOPPED)
                fate.began = time.monotonic()
                connections = self._start_up(stack)
                fate.admitted = time.monotonic()
                self._work(connections)
            except _DiedError as death:
                fate.failure = str(death)
            fate.ended = time.monotonic()

    def _start_up(self, stack: ExitStack) -> list[Rpc]:
        job, connections = self._job, list[Rpc]()
        request = service_pb2.ModelConfigRequest(name=job.model)
        at_once = job.connections if job.opening == "together" else 1
        while len(connections) < job.connections:
            for _ in range(at_once):
                # An `Rpc` shares its connection with no other.
                rpc = stack.enter_context(Rpc(self._address.grpc, job.credentials))
                call = rpc.stub.ModelConfig.future(request, metadata=rpc.headers)
                self._watch(len(connections), call)
                connections.append(rpc)
            for _ in range(at_once):
                self._next_success()
        return connections

    def _work(self, connections: Sequence[Rpc]) -> None:
        job, sent = self._job, [0] * len(connections)
        inputs = messages.floats(np.ones((job.rows, WIDTH)))

        def send(number: int) -> None:
            if sent[number] < job.requests:
                name = f"{job.name}-{number}-{sent[number]}"
                request = messages.grpc_request(job.model, inputs, request_id=name)
                self._watch(number, connections[number].submit(request, job.deadline))
                sent[number] += 1

        for number in range(len(connections)):
            send(number)
        while not self._fate.finished:
            number = self._next_success()
            self._fate.replies += 1
            send(number)

    def _watch(self, number: int, call: Any) -> None:
        call.add_done_callback(lambda done: self._ended.put((number, done)))

    def _next_success(self) -> int:
        if (ended := self._ended.get()) is None:
            raise _DiedError(STOPPED)
        number, call = ended
        if (result := outcome(call)).code != "OK":
            raise _DiedError(f"{result.code}: {result.text}")
        return number
