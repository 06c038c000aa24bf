"""Sends load with loadgen, and confirms from the servers' statistics that it was served."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from harness.address import Address
from harness.credentials import NOBODY, Credentials
from harness.generators import Protocol, loadgen
from harness.waiting import wait_until
from harness.web import fetch

CA_FLAGS = {
    "grpc": "--ssl-grpc-root-certifications-file",
    "http": "--ssl-https-ca-certificates-file",
}


@dataclass(frozen=True)
class Load:
    """Closed loop at `concurrency`, or Poisson arrivals at `rate`; for `seconds`, or `count`."""

    model: str
    rows: str = "1"  # N, or MIN:MAX for a uniform choice.
    shape: str | None = None
    data: Path | None = None  # Samples, in place of random numbers.
    compression: str | None = None
    protocol: Protocol = "grpc"
    connections: int | None = None
    concurrency: int | None = None
    rate: float | None = None
    seconds: float | None = None
    warmup: float = 0
    count: int | None = None
    timeout: float | None = None
    seed: int = 1
    id_prefix: str | None = None
    credentials: Credentials = NOBODY  # A token and a CA; a client certificate is not sent.

    def at(self, concurrency: int) -> "Load":
        return replace(self, concurrency=concurrency)

    def flags(self) -> list[str]:
        flags = {
            "--shape": self.shape,
            "--input-data": self.data,
            "--compression": self.compression,
            "--connections": self.connections if self.protocol == "grpc" else None,
            "--concurrency-range": self.concurrency,
            "--request-rate-range": self.rate and round(self.rate),
            "--request-distribution": self.rate and "poisson",
            "--duration": _span(self.seconds),
            "--warmup": _span(self.warmup),
            "--request-count": self.count,
            "--timeout": _span(self.timeout),
            "--seed": self.seed,
            "--id-prefix": self.id_prefix,
            "--header": self.credentials.token and f"authorization:Bearer {self.credentials.token}",
            CA_FLAGS[self.protocol]: self.credentials.ca,
        }
        return ["-b", self.rows, *(f"{k}={v}" for k, v in flags.items() if v is not None)]


@dataclass(frozen=True)
class Outcome:
    report: dict[str, Any]  # loadgen's.
    served: int  # By the servers' own count, which includes the warm-up.

    @property
    def failed(self) -> int:
        return sum(self.report["errors"].values())

    def summary(self) -> dict[str, Any]:
        """Without the breakdowns, which repeat the histogram many times over."""
        breakdowns = ("sites", "workloads", "parts")
        return {key: value for key, value in self.report.items() if key not in breakdowns}

    def latency_ms(self, statistic: str) -> float:
        return float(self.report["latency_ms"][statistic])


class Ledger:
    """Counts what the servers answer from now on."""

    def __init__(self, servers: Sequence[Address], model: str) -> None:
        self._servers, self._model = servers, model
        self._before = self._counts()

    def served(self) -> int:
        return sum(self._counts()) - sum(self._before)

    def servers_used(self) -> int:
        return sum(now > before for now, before in zip(self._counts(), self._before, strict=True))

    def confirm(self, report: dict[str, Any], allow_none: bool = False) -> Outcome:
        replies = report["requests"]
        if replies == 0 and not allow_none:
            raise RuntimeError(f"no request succeeded: {report['errors']}")
        # Triton counts a request just after it replies.
        wait_until(lambda: self.served() >= replies, f"the servers to count {replies} replies", 5)
        return Outcome(report, self.served())

    def _counts(self) -> list[int]:
        path = f"/v2/models/{self._model}/stats"
        pages = (fetch(server.http, "GET", path).json()["model_stats"] for server in self._servers)
        return [sum(each["inference_stats"]["success"]["count"] for each in page) for page in pages]


def send(target: Address, load: Load, servers: Sequence[Address]) -> Outcome:
    ledger = Ledger(servers, load.model)
    return ledger.confirm(generate(target, load))


def generate(target: Address, load: Load) -> dict[str, Any]:
    (report,) = loadgen(target, load.protocol, load.model, *load.flags())
    return report


def await_idle(servers: Sequence[Address], model: str, quiet: float) -> None:
    """Work outlives a client that gave up, and must not spill into the next run."""
    ledger = Ledger(servers, model)

    def is_idle() -> bool:
        before = ledger.served()
        time.sleep(quiet)
        return ledger.served() == before

    wait_until(is_idle, "the servers to finish")


def _span(seconds: float | None) -> str | None:
    return None if seconds is None else f"{round(seconds * 1000)}ms"
