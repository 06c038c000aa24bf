"""A running `tidegate provision`."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from harness.components import binary
from harness.gateway import toml_value
from harness.process import Process


class Provisioner(Process):
    """`start` does not wait for its first round. `prefix` is a command that runs it."""

    def __init__(
        self,
        folder: Path,
        config: Mapping[str, object],
        env: Mapping[str, str | None] | None = None,
        prefix: Sequence[str] = (),
    ) -> None:
        file = folder / "provision.toml"
        super().__init__(folder, [*prefix, binary("tidegate"), "provision", "--config", file], env)
        file.write_text("".join(f"{key} = {toml_value(value)}\n" for key, value in config.items()))

    def jobs_that(self, fate: str) -> list[str]:
        """Those of which the log says `a job FATE`, restarts included."""
        return re.findall(rf'a job {fate} job="([^"]+)"', self.log())
