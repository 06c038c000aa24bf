"""Holds a request inside a model until a test lets it go. The other half is `harness.gate`."""

import json
import os
import time
from pathlib import Path
from typing import Any


def wait(request: Any) -> None:
    """Blocks at the folder that the request's `gate` parameter names, if it has one."""
    folder = json.loads(request.parameters()).get("gate")
    if folder is None:
        return
    server = os.getppid()
    with Path(folder, "arrivals").open("a") as arrivals:
        arrivals.write(f"{server}\n")
    while not (Path(folder, "open").exists() or Path(folder, f"open-{server}").exists()):
        time.sleep(0.005)
