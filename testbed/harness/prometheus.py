"""A real Prometheus server, and promtool."""

import json
import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import urlencode

from harness.address import free_address
from harness.process import Process
from harness.programs import program
from harness.waiting import PATIENCE
from harness.web import answers, fetch


class Prometheus(Process):
    """Scrapes each job's addresses twice a second, and gives every series `labels`."""

    def __init__(
        self,
        folder: Path,
        jobs: Mapping[str, Sequence[str]],
        labels: Mapping[str, str],
        rules: Path,
    ) -> None:
        self.address = free_address().http
        command: list[str | Path] = [
            program("prometheus"),
            "--config.file=prometheus.yml",
            "--storage.tsdb.path=data",
            f"--web.listen-address={self.address}",
        ]
        super().__init__(folder, command)
        config = {
            "global": {"scrape_interval": "500ms", "evaluation_interval": "500ms"},
            "rule_files": [str(rules)],
            "scrape_configs": [
                {"job_name": job, "static_configs": [{"targets": targets, "labels": labels}]}
                for job, targets in jobs.items()
            ],
        }
        (folder / "prometheus.yml").write_text(json.dumps(config))

    def _await_start(self) -> None:
        self.wait_for(lambda: answers(self.address, "/-/ready"), "Prometheus to be ready")

    def api(self, route: str, parameters: Mapping[str, object] | None = None) -> Any:
        reply = fetch(self.address, "GET", f"/api/v1/{route}?{urlencode(parameters or {})}")
        if reply.status != 200:
            raise RuntimeError(f"{route} {parameters} gave {reply.status}: {reply.body.decode()}")
        return reply.json()["data"]

    def query(self, expression: str, at: float | None = None) -> list[tuple[dict[str, str], float]]:
        """The labels and value of each series, now or at a Unix time."""
        data = self.api("query", {"query": expression, **({"time": at} if at else {})})
        return [(series["metric"], float(series["value"][1])) for series in data["result"]]


def promtool(*words: str | Path, stdin: bytes = b"") -> None:
    """Raises with its complaints, if it has any."""
    command = [program("promtool"), *words]
    result = subprocess.run(command, input=stdin, capture_output=True, timeout=PATIENCE)
    if result.returncode != 0:
        raise AssertionError((result.stdout + result.stderr).decode())
