"""Steps that the tests of loadgen share."""

import csv
import json
from collections import Counter, defaultdict
from dataclasses import replace

from harness import components, models
from harness.loadgen import RESULT, Loadgen
from harness.models import tensor
from harness.witness import FORWARD_HEADERS

FAILED, MISUSED, MISSED, INCOMPLETE, INTERRUPTED = 1, 2, 3, 4, 130

WAYS = {
    "grpc": ["-i", "grpc"],
    "stream": ["-i", "grpc", "--streaming"],
    "http": ["-i", "http"],
    "json": ["-i", "http", "--input-tensor-format=json", "--output-tensor-format=json"],
}
TYPES = ["BOOL", "UINT8", "INT8", "INT16", "INT32", "INT64", "UINT64", "FP32", "FP64", "STRING"]
SLOW_MS = 20
NO_WARMUP = "--warmup=0s"


def start_subject(lab, journal):
    """The server that loadgen measures."""
    cached = models.sleeper("cached")
    sequences = {
        "max_sequence_idle_microseconds": 60_000_000,
        "oldest": {"max_candidate_sequences": 64},
    }
    return lab.triton(
        models.affine(versions=(1, 2), on_negative="error"),
        models.ensemble(),
        models.text(),
        models.words(),
        models.sleeper("slow", fixed_ms=SLOW_MS, max_batch_size=1),
        replace(cached, config={**cached.config, "response_cache": {"enable": True}}),
        journal.model("floats", tensor("X", "FP32", -1)),
        journal.model("pair", tensor("GRID", "FP16", 2, 3), tensor("NAMES", "STRING", 2)),
        journal.model("types", *(tensor(name, name, 16) for name in TYPES)),
        journal.model("steps", tensor("STEP", "INT32", 1), sequence_batching=sequences),
        flags=[
            *FORWARD_HEADERS,
            f"--cache-directory={components.triton_home() / 'caches'}",
            "--cache-config=local,size=1048576",
        ],
    )


def start(lab, *arguments, **options):
    return lab.enter_context(Loadgen(lab.path("loadgen"), arguments, **options))


def target(server, way="grpc"):
    address = getattr(server, "address", server)
    return ["-u", address.grpc if "grpc" in WAYS[way] else address.http, *WAYS[way]]


def launch(lab, server, *flags, way="grpc", **options):
    return start(lab, "run", *target(server, way), "--json", RESULT, *flags, **options)


def run(lab, server, *flags, way="grpc", status=0):
    return launch(lab, server, *flags, way=way).finish(status)


def held_at(gate):
    """The flag that makes every request wait at the gate."""
    return f"--request-parameter=gate:{gate.parameters['gate']}:string"


def write(lab, name, content):
    """A new file of bytes, text or JSON."""
    if not isinstance(content, str | bytes):
        content = json.dumps(content)
    path = lab.path(name)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def read_csv(path):
    with path.open(newline="") as file:
        return list(csv.DictReader(file))


def all_warnings(level):
    return {warning["kind"] for warning in level["warnings"]}


def warnings(level):
    """The kinds, but for those that a busy machine can rightly cause in any run."""
    return all_warnings(level) - {"generator_limited", "stall"}


def exported(path):
    """The requests of the only level of a `--profile-export-file`."""
    (experiment,) = json.loads(path.read_text())["experiments"]
    return experiment["requests"]


def histogram_of(requests):
    """Pairs of a bucket's highest value and its count, at three significant digits."""
    micros = [(request["end_timestamp"] - request["timestamp"]) // 1000 for request in requests]
    buckets = Counter(value | (1 << max(value.bit_length() - 11, 0)) - 1 for value in micros)
    return sorted(map(list, buckets.items()))


def sequences_in(journal):
    """Each sequence's entries. It fails if one is restarted, or is left open."""
    live, ended = defaultdict(list), []
    for entry in journal.entries():
        steps = live[entry["sequence"]]
        assert entry["starts"] == (not steps), f"a wrong start flag in {entry}"
        steps.append(entry)
        if entry["ends"]:
            ended.append(live.pop(entry["sequence"]))
    assert not list(live), "these sequences were left open"
    return ended


def accounted(summary):
    """The requests served, failed and cancelled. It fails unless those are all that were sent."""
    served = summary["requests"] + summary.get("unmeasured", {}).get("served", 0)
    counts = served, sum(summary["errors"].values()), summary["cancelled"]
    assert sum(counts) == summary["sent"]
    return counts


def troubles(process):
    return "\n".join(process.result["verdict"]["troubles"])
