"""`tidegate provision` on a real gateway, with scripts in place of Slurm's commands.

testbed/batch has the tests on real batch systems.
"""

import os
import time
from itertools import pairwise

import pytest

from harness import files, models
from harness.admin import ADMIN_TOKEN, WITH_ADMIN_TOKEN, Admin
from harness.messages import grpc_request
from harness.node import Node
from harness.provisioner import Provisioner
from harness.waiting import wait_until
from support import ROW

TOKEN = "nodes-5d0c7e1b9a3f4e62"
READ_TOKEN = "read-0e4b7a1c9d3f5e82b6a0c7d1e9f3a5b4"
INTERVAL = 0.1

# A job is a file in `queue` with its line of squeue. `fate` says what becomes of new ones.
COMMANDS = {
    "sbatch": """
        date +%s.%N >>submissions
        job=$(wc -l <submissions)
        env >environment
        printf '%s\\n' "$OLDPWD" "$@" >arguments
        case $(cat fate) in
        refused) echo "sbatch: error: invalid partition" >&2; exit 1 ;;
        gone) ;;
        *) echo "$job $(cat fate)" >queue/$job ;;
        esac
        echo "$job;cluster"
    """,
    "squeue": """
        echo "$*" >>listings
        [ ! -e away ] || { echo "Unable to contact slurm controller" >&2; exit 1; }
        find queue -type f -name '[0-9]*' | sort -V | xargs -r cat
    """,
    "scancel": """
        echo "$*" >>cancellations
        for job; do :; done
        rm queue/$job
    """,
}


class Site:
    """The pool `batch` has never had a server, and so demands one GPU."""

    def __init__(self, lab):
        self._lab, self.folder = lab, lab.path("slurm")
        (self.folder / "queue").mkdir(parents=True)
        for name, body in {**COMMANDS, "job.sh": ""}.items():
            (self.folder / name).write_text(f"#!/bin/sh\ncd '{self.folder}'\n{body}")
            (self.folder / name).chmod(0o755)
        self.set_fate("PENDING Resources")
        join = {"join": {"tokens": [TOKEN]}}
        pools = {"batch": {**join, "scale_from_zero": True}, "fixed": {"join": {"tokens": ["x"]}}}
        config = {"join": {"listen": "127.0.0.1:0"}, "pools": pools}
        self.gateway = lab.gateway(config, ready=False, env=WITH_ADMIN_TOKEN)

    def provision(self, env=None, **keys):
        """A key that is `None` is left out."""
        config = {
            "admin": f"http://{self.gateway.admin_address}",
            "pool": "batch",
            "system": "slurm",
            "script": self.folder / "job.sh",
            "max": 3,
            "interval": f"{INTERVAL * 1000:g}ms",
            **keys,
        }
        config = {key: value for key, value in config.items() if value is not None}
        env = {"PATH": f"{self.folder}:{os.environ['PATH']}", **WITH_ADMIN_TOKEN, **(env or {})}
        return self._lab.enter_context(Provisioner(self._lab.path("provision"), config, env))

    def join(self, server, job):
        """A node of that job, which runs from then on."""
        self.set_job(job, "RUNNING None")
        token = files.replace(self._lab.path("token"), TOKEN)
        flags = ["--gateway", self.gateway.join_address, "--pool", "batch", "--no-tls"]
        flags += ["--token-file", token, "--triton", server.address.grpc]
        env = {"SLURM_JOB_ID": job, "SLURM_JOB_END_TIME": str(int(time.time()) + 3600)}
        node = self._lab.enter_context(Node(self._lab.path("node"), flags, env))
        wait_until(lambda: Admin(self.gateway).backend_states().get(node.name) == "up", "the node")

    def set_fate(self, fate):
        files.replace(self.folder / "fate", fate)

    def set_job(self, job, state):
        files.replace(self.folder / "queue" / job, f"{job} {state}\n")

    def jobs(self):
        return sorted(path.name for path in (self.folder / "queue").glob("[0-9]*"))

    def lines(self, name):
        path = self.folder / name
        return path.read_text().splitlines() if path.exists() else []

    def await_lines(self, name, count):
        wait_until(lambda: len(self.lines(name)) >= count, f"{count} {name}")
        return self.lines(name)

    def pass_rounds(self, count=5):
        self.await_lines("listings", len(self.lines("listings")) + count)


@pytest.fixture
def site(lab):
    return Site(lab)


@pytest.fixture(scope="module")
def server(module_lab):
    return module_lab.triton(models.sleeper(fixed_ms=200, max_batch_size=1))


def test_a_pending_job_counts_also_after_a_restart(site):
    provisioner = site.provision()
    site.pass_rounds()
    provisioner.start()
    site.pass_rounds()
    assert site.jobs() == ["1"]


def test_min_is_kept_without_demand(site):
    site.provision(pool="fixed", min=2, scale_down_after="100ms")
    site.pass_rounds()
    assert site.jobs() == ["1", "2"]
    assert site.lines("cancellations") == []


def test_demand_is_followed_up_to_max_and_down_to_zero(lab, site, server):
    site.provision(scale_down_after="3s")
    site.await_lines("submissions", 1)
    site.join(server, "1")
    site.gateway.await_ready()
    rpc = lab.rpc(site.gateway.address)
    calls = [rpc.submit(grpc_request("sleeper", ROW)) for _ in range(100)]
    admin = Admin(site.gateway)
    wait_until(lambda: admin.metric("tidegate_pool_gpus_demanded", pool="batch") > 5, "demand")
    site.pass_rounds()
    assert site.jobs() == ["1", "2", "3"]

    for call in calls:
        call.cancel()
    # Pending jobs go first, and one that serves is asked to drain.
    assert site.await_lines("cancellations", 3) == ["3", "2", "--batch --signal=TERM 1"]


@pytest.mark.parametrize("fate", ["gone", "refused", "PENDING JobHeldAdmin"])
def test_failures_are_tried_again_at_growing_gaps(site, fate):
    site.set_fate(fate)
    provisioner = site.provision()
    times = map(float, site.await_lines("submissions", 5)[:5])
    for failures, (earlier, later) in enumerate(pairwise(times), 1):
        assert later - earlier >= INTERVAL * 2**failures
    reason = "invalid partition" if fate == "refused" else "failed without serving"
    assert reason in provisioner.log()


def test_after_a_failure_one_job_is_tried_until_it_serves(site, server):
    site.set_fate("gone")
    site.provision(min=3)
    site.await_lines("listings", 2)
    site.set_fate("PENDING Resources")
    [trial] = wait_until(site.jobs, "another try")
    site.pass_rounds(10)
    assert site.jobs() == [trial]
    site.join(server, trial)
    wait_until(lambda: len(site.jobs()) == 3, "the other jobs")


def test_a_job_whose_node_never_comes_is_cancelled(site):
    site.set_fate("RUNNING None")
    site.provision(start_timeout="300ms")
    assert site.await_lines("cancellations", 1)[0] == "1"


def test_jobs_stay_while_the_batch_system_or_the_gateway_is_away(site):
    provisioner = site.provision(scale_down_after="100ms")
    site.pass_rounds(2)
    (site.folder / "away").touch()
    site.pass_rounds()
    (site.folder / "away").unlink()
    site.pass_rounds()
    site.gateway.kill()
    provisioner.wait_for(lambda: "no gateway" in provisioner.log(), "a warning")
    assert provisioner.log().count("Unable to contact slurm controller") == 1
    assert (len(site.lines("submissions")), site.jobs()) == (1, ["1"])


def test_a_job_gets_its_name_and_arguments_and_no_token(site):
    env = {"TIDEGATE_READ_TOKEN": READ_TOKEN, "SITE": "example"}
    site.provision(env, name="a100", arguments=["--comment=two words; $HOME"])
    site.pass_rounds(2)
    folder, *arguments = site.lines("arguments")
    assert folder == str(site.folder)
    own = ["--parsable", "--job-name", "tidegate-a100", str(site.folder / "job.sh")]
    assert arguments == ["--comment=two words; $HOME", *own]
    assert "--name=tidegate-a100" in site.lines("listings")[0].split()
    environment = site.lines("environment")
    assert "SITE=example" in environment
    assert not [line for line in environment if ADMIN_TOKEN in line or READ_TOKEN in line]


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"max": None}, ["provision.toml", "`max`"]),
        ({"maximum": 3}, ["provision.toml:7", "`maximum`"]),
        ({"min": 4}, ["provision.toml:5", "`max` must be from `min`"]),
        ({"system": "pbs"}, ["provision.toml:3", "slurm, htcondor"]),
        ({"script": "absent.sh"}, ["provision.toml:4", "cannot find", "absent.sh"]),
        ({"script": "."}, ["provision.toml:4"]),
        ({"gpus_per_job": 0}, ["provision.toml:7"]),
        ({"interval": "15"}, ["provision.toml:6"]),
        ({"name": "a,b"}, ["provision.toml:7"]),
        ({"admin": "two words"}, ["provision.toml:1"]),
        ({"pool": "absent"}, ["no pool `absent`"]),
        ({"pool": "fixed"}, ["scale_from_zero = true"]),
    ],
    ids=lambda value: str(value) if isinstance(value, dict) else "",
)
def test_a_mistake_in_the_file_stops_it_with_the_reason(site, keys, words):
    provisioner = site.provision(**keys)
    assert provisioner.wait(5) != 0
    assert all(word in provisioner.log() for word in words), provisioner.log()
    assert site.lines("submissions") == []


def test_a_missing_gateway_is_named_without_a_flag_that_does_not_exist(site):
    address = site.gateway.admin_address
    site.gateway.kill()
    provisioner = site.provision()
    assert provisioner.wait() != 0
    assert address in provisioner.log()
    assert "--admin" not in provisioner.log()
