"""A real MLServer: KServe v2 without Triton's extensions."""

import json
import shutil
from collections.abc import Mapping
from pathlib import Path

from harness import components
from harness.address import HOST, free_address, split
from harness.models import SOURCES
from harness.process import Process
from harness.web import answers


class MLServer(Process):
    """Serves OUTPUT = 3 * INPUT under each name in `models`, at its version or without one."""

    def __init__(self, folder: Path, models: Mapping[str, str | None]) -> None:
        super().__init__(folder, [components.mlserver(), "start", "."])
        self.address = free_address()
        self._names = list(models)
        settings = {
            "host": HOST,
            "http_port": split(self.address.http)[1],
            "grpc_port": split(self.address.grpc)[1],
            "metrics_port": split(self.address.metrics)[1],
            "parallel_workers": 0,
            "debug": False,
        }
        (folder / "settings.json").write_text(json.dumps(settings))
        for name, version in models.items():
            (folder / name).mkdir()
            shutil.copy(SOURCES / "mlserver_triple.py", folder / name)
            model = {
                "name": name,
                "implementation": "mlserver_triple.Triple",
                "inputs": [{"name": "INPUT", "datatype": "FP32", "shape": [-1, -1]}],
                "outputs": [{"name": "OUTPUT", "datatype": "FP32", "shape": [-1, -1]}],
                "parameters": {"version": version},
            }
            (folder / name / "model-settings.json").write_text(json.dumps(model))

    def _await_start(self) -> None:
        self.wait_for(
            lambda: all(answers(self.address.http, f"/v2/models/{n}/ready") for n in self._names),
            "MLServer to load its models",
        )
