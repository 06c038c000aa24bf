"""Writes the Grafana dashboards: `python3 dashboards/generate.py [FOLDER]`."""

import json
import sys
from pathlib import Path

from generator.grafana import render
from generator.links import links
from generator.load_tests import load_tests
from generator.pools import pools
from generator.service import service
from generator.tenants import tenants


def main() -> None:
    folder = Path(sys.argv[1]) if len(sys.argv) > 1 else Path(__file__).parent
    for dashboard in (service(), pools(), links(), tenants(), load_tests()):
        text = json.dumps(render(dashboard), indent=2)
        (folder / f"{dashboard.name}.json").write_text(f"{text}\n")


if __name__ == "__main__":
    main()
