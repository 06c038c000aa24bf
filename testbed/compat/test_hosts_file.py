"""A pool's hosts file may be empty, and is checked with the configuration."""

import pytest

from harness import files
from harness.admin import Admin
from harness.gateway import check, to_toml
from harness.waiting import wait_until
from tenancy import reload


def pool_in(hosts):
    return {"pools": {"main": {"file": hosts}}}


@pytest.mark.parametrize("contents", ["", "\n"], ids=["empty", "blank"])
def test_an_empty_file_is_an_empty_pool(site, lab, contents):
    name = site.first.address.grpc
    hosts = files.replace(lab.path("hosts"), name)
    gateway = lab.gateway(pool_in(hosts))
    admin = Admin(gateway)
    hosts.write_text(contents)
    wait_until(lambda: admin.backend_states() == {}, "the pool to empty")
    assert admin.status()["warnings"] == []
    assert check(gateway.config_file).returncode == 0
    hosts.write_text(name)
    wait_until(lambda: admin.backend_states() == {name: "up"}, "the server to return")


@pytest.mark.parametrize("mistake", ["127.0.0.1", "127.0.0.1:grpc", "127.0.0.1:1 " * 4])
def test_check_names_the_file_and_line_of_a_mistake(lab, mistake):
    hosts = files.replace(lab.path("hosts"), f"# Servers\n127.0.0.1:8001\n{mistake}\n")
    result = check(files.replace(lab.path("site.toml"), to_toml(pool_in(hosts))))
    assert result.returncode == 1
    assert hosts.name in result.stderr
    assert f"{hosts.name}:3" in result.stderr or "line 3" in result.stderr


def test_a_mistake_while_serving_is_a_warning_and_blocks_no_reload(site, lab):
    name = site.first.address.grpc
    hosts = files.replace(lab.path("hosts"), name)
    gateway = lab.gateway(pool_in(hosts))
    admin = Admin(gateway)
    files.replace(hosts, "no port here")
    admin.await_warning("discovery", hosts.name)
    reload(gateway, {**pool_in(hosts), "scheduling": {"tries": 2}})
    assert admin.backend_states() == {name: "up"}
    files.replace(hosts, name)
    admin.await_no_warning()
