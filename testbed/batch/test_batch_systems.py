"""`tidegate provision` and the files of examples/batch, on a real Slurm and a real HTCondor."""

import shlex
import shutil
import time
import tomllib

import pytest

from harness import models
from harness.admin import WITH_ADMIN_TOKEN, Admin
from harness.components import ROOT, binary
from harness.load import CheckedLoad
from harness.node import NO_PROXIES
from harness.provisioner import Provisioner
from harness.triton import Triton
from harness.waiting import wait_until
from systems import HtCondor, Slurm

TOKEN = "nodes-5d0c7e1b9a3f4e62"
FOUR_HOURS = 4 * 3600
SCALE_DOWN_AFTER = 3


def write_apptainer(path, triton):
    """Runs the harness's Triton in place of the image's, with the flags that the node appends."""
    variables = [f"{name}={value}" for name, value in triton.environment.items()]
    command = shlex.join(map(str, ["env", *variables, *triton.program]))
    path.write_text(f"""#!/bin/sh
[ "$1 $2 $3 $6" = "exec --nv --bind tritonserver" ] || exit 2
shift 7
exec {command} "$@"
""")
    path.chmod(0o755)


class Site:
    """An empty pool, and a provisioner that has not started. Of the examples, only the
    gateway's addresses and the provisioner's numbers are changed."""

    def __init__(self, lab, system, env=None, **keys):
        # A request takes a twentieth of a second, so that a dozen clients want many GPUs.
        model = models.sleeper(fixed_ms=50, max_batch_size=1)
        triton = Triton(lab.path("triton"), [model])
        lab.callback(triton.kill)
        pool = {"join": {"tokens": [TOKEN]}, "scale_from_zero": True}
        config = {"join": {"listen": "127.0.0.1:0"}, "pools": {"batch": pool}}
        self.gateway = lab.gateway(config, ready=False, env=WITH_ADMIN_TOKEN)
        self.admin = Admin(self.gateway)

        self.folder = folder = shutil.copytree(ROOT / "examples/batch", lab.path("jobs"))
        (folder / "nodes.token").write_text(TOKEN)
        (folder / "tidegate").symlink_to(binary("tidegate"))
        write_apptainer(folder / "apptainer", triton)
        script, address = folder / f"{system.name}.sh", f"{self.gateway.join_address} --no-tls"
        script.write_text(script.read_text().replace("gateway.example.org:8004", address))

        self.system = system(lab, folder)
        config = tomllib.loads((folder / f"{system.name}.toml").read_text())
        config |= {
            "admin": f"http://{self.gateway.admin_address}",
            "script": folder / config["script"],
            "max": 2,
            "interval": "300ms",
            "scale_down_after": f"{SCALE_DOWN_AFTER}s",
            **keys,
        }
        env = {**NO_PROXIES, **WITH_ADMIN_TOKEN, **self.system.env, **(env or {})}
        self.provisioner = Provisioner(lab.path("provision"), config, env, self.system.prefix)
        lab.callback(self.provisioner.kill)

    def nodes(self):
        """Those that are up, by their jobs."""
        backends = self.admin.status()["backends"]
        return {x["node"]["job"]: x["node"] for x in backends if x["state"] == "up"}

    def await_nodes(self, count):
        self.provisioner.wait_for(lambda: len(self.nodes()) == count, f"{count} nodes")
        return self.nodes()

    def await_zero(self, other):
        def is_empty():
            return set(self.system.jobs()) == {other} and not self.admin.status()["backends"]

        self.provisioner.wait_for(is_empty, "the pool to be empty")


@pytest.mark.parametrize("system", [Slurm, HtCondor])
def test_a_pool_goes_from_zero_to_serving_and_back(lab, system):
    site = Site(lab, system)
    provisioner, batch = site.provisioner, site.system
    other = batch.submit_another()
    wait_until(lambda: other in batch.running(), "the user's other job to run")

    # A first job tells the gateway what the models are.
    provisioner.start()
    provisioner.wait_for(lambda: site.gateway.has_model("sleeper"), "the models to be known")
    site.await_zero(other)
    assert len(provisioner.jobs_that("is submitted")) == 1

    # These requests find no server, and wait for the jobs that they cause.
    with CheckedLoad(site.gateway.address, "sleeper", lambda row: [sum(row)], 48) as load:
        nodes = site.await_nodes(2)
        load.advance(50)
        assert set(nodes) == batch.running() - {other}
        shown = site.admin.output("status")
        for job, node in nodes.items():
            assert node["batch_system"] == system.name
            assert FOUR_HOURS - 300 < node["seconds_left"] <= FOUR_HOURS
            assert f"{system.name} {job}" in shown

        submitted = provisioner.jobs_that("is submitted")
        provisioner.start()
        provisioner.wait_for(lambda: provisioner.log().count(" provisioning ") == 2, "a restart")
        time.sleep(SCALE_DOWN_AFTER + 1)
        load.advance(50)
        assert provisioner.jobs_that("is submitted") == submitted
        assert set(batch.jobs()) == {*nodes, other}
    assert load.failures == []

    # With less work one job leaves, while requests still come.
    with CheckedLoad(site.gateway.address, "sleeper", lambda row: [sum(row)], 1) as light:
        provisioner.wait_for(lambda: len(batch.jobs()) == 2, "one job to end")
        light.advance(20)
    assert light.failures == []

    site.await_zero(other)
    assert set(nodes) <= set(provisioner.jobs_that("is told to leave"))
    assert provisioner.jobs_that("is cancelled") == []
    # The signal reached each node, and so none was lost.
    assert site.gateway.log().count("the node is leaving") == len(submitted)
    assert batch.running() == {other}
    assert site.gateway.has_model("sleeper")


def test_slurms_variables_for_people_hide_no_job(lab):
    site = Site(lab, Slurm, {"SQUEUE_STATES": "RUNNING"}, arguments=["--begin=now+600"])
    site.provisioner.start()
    site.provisioner.wait_for(site.system.jobs, "a job")
    time.sleep(3)
    assert list(site.system.jobs().values()) == ["PENDING"]
