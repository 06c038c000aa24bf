"""A Slurm and an HTCondor of one machine each, which know nothing of any that is installed."""

import getpass
import ipaddress
import os
import shutil
import signal
import socket
import subprocess
import tempfile
from pathlib import Path

from harness.address import HOST, free_address, split
from harness.components import CACHE, MissingComponentError
from harness.process import Process
from harness.waiting import PATIENCE, wait_until

CONDOR = CACHE / "batch"


class System:
    """It has two pretend GPUs, and ends with the lab. Jobs find the programs in `job_path`."""

    prefix = ()

    def __init__(self, lab, job_path):
        self._lab = lab
        # Sockets need a short path.
        self._sockets = Path(lab.enter_context(tempfile.TemporaryDirectory()))
        self.folder = lab.path(self.name)
        self.folder.mkdir()
        self._start(job_path)

    def run(self, *command, check=True):
        result = subprocess.run(
            [*self.prefix, *command],
            cwd=self.folder,
            env=os.environ | self.env,
            capture_output=True,
            text=True,
            timeout=PATIENCE,
        )
        assert result.returncode == 0 or not check, result.stderr
        return result.stdout

    def _daemon(self, name, *flags):
        process = Process(self.folder / name, [*self.prefix, name, *flags], self.env)
        return self._lab.enter_context(process)


class Slurm(System):
    name = "slurm"

    def _start(self, job_path):
        path = f"{job_path}:{os.environ['PATH']}:/usr/sbin"
        if not all(shutil.which(name, path=path) for name in ("munged", "slurmctld", "slurmd")):
            raise MissingComponentError("Slurm is not installed: see docs/testing.md")
        # Its daemons listen on all addresses, or on that of the machine's name.
        address = socket.gethostbyname(socket.gethostname())
        if not ipaddress.ip_address(address).is_loopback:
            raise MissingComponentError("Slurm needs a host name that stands for loopback")
        folder, ports, user = self.folder, free_address(), getpass.getuser()
        key, munge = self._sockets / "key", self._sockets / "munge"
        self.env = {"PATH": path, "SLURM_CONF": str(folder / "slurm.conf")}
        key.touch(0o600)
        key.write_bytes(os.urandom(128))
        (folder / "gres.conf").write_text("Name=gpu File=/dev/null\nName=gpu File=/dev/zero\n")
        (folder / "slurm.conf").write_text(f"""
ClusterName=test
SlurmctldHost={socket.gethostname().partition(".")[0]}({address})
SlurmctldPort={split(ports.http)[1]}
SlurmdPort={split(ports.grpc)[1]}
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
SlurmUser={user}
SlurmdUser={user}
AuthInfo=socket={munge}
StateSaveLocation={folder}/state
SlurmdSpoolDir={self._sockets}/spool
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
MailProg=/bin/true
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SchedulerParameters=batch_sched_delay=0,sched_interval=1
SlurmdParameters=config_overrides
GresTypes=gpu
NodeName=node NodeAddr={address} CPUs=16 RealMemory=65536 Gres=gpu:2
PartitionName=gpu Nodes=node Default=YES
""")
        files = [f"--{name}-file={self._sockets / name}" for name in ("key", "pid", "seed")]
        munged = self._daemon("munged", "--foreground", "--force", f"--socket={munge}", *files)
        munged.wait_for(munge.exists, "munge's socket")
        self._daemon("slurmctld", "-D")
        slurmd = self._daemon("slurmd", "-D", "-N", "node")
        slurmd.wait_for(lambda: self.run("sinfo", "-ho%T", check=False) == "idle\n", "its node")
        self._lab.callback(self._end_jobs)

    def jobs(self):
        return dict(x.split() for x in self.run("squeue", "-ho%i %T").splitlines())

    def running(self):
        return {job for job, state in self.jobs().items() if state == "RUNNING"}

    def submit_another(self):
        return self.run("sbatch", "--parsable", "--mem=1", "--wrap=sleep 300").strip()

    def _end_jobs(self):
        """They are not in the daemons' process groups."""
        for job in self.jobs():
            self.run("scancel", job, check=False)
        wait_until(lambda: not self.jobs(), "the jobs to end")


class HtCondor(System):
    name = "htcondor"

    def _start(self, job_path):
        if not (CONDOR / "commands/condor_master").exists():
            raise MissingComponentError("HTCondor is not installed: run `scripts/setup batch`")
        if os.geteuid() == 0:
            # It takes no jobs from root. In a user namespace, root goes by another name.
            self.prefix = ("unshare", "--map-user=daemon", "--map-group=daemon")
        folder = self.folder
        self.env = {
            "PATH": f"{CONDOR}/commands:{os.environ['PATH']}",
            "CONDOR_CONFIG": str(folder / "condor_config"),
        }
        for name in ("log", "spool", "execute"):
            (folder / name).mkdir()
        (folder / "condor_config").write_text(f"""
RELEASE_DIR = {CONDOR}/usr
LIBEXEC = {CONDOR}/usr/libexec/condor
LOCAL_DIR = {folder}
LOCAL_CONFIG_FILE =
LOCAL_CONFIG_DIR =
LOG = {folder}/log
SPOOL = {folder}/spool
EXECUTE = {folder}/execute
LOCK = {self._sockets}
RUN = {self._sockets}
DAEMON_LIST = MASTER COLLECTOR NEGOTIATOR SCHEDD STARTD
CONDOR_HOST = {HOST}
COLLECTOR_HOST = {free_address().grpc}
NETWORK_INTERFACE = {HOST}
BIND_ALL_INTERFACES = false
ENABLE_IPV6 = false
USE_SHARED_PORT = false
SEC_DEFAULT_AUTHENTICATION = REQUIRED
SEC_DEFAULT_AUTHENTICATION_METHODS = FS
ALLOW_READ = $(USERNAME)@*
ALLOW_WRITE = $(USERNAME)@*
ALLOW_DAEMON = $(USERNAME)@*
ALLOW_NEGOTIATOR = $(USERNAME)@*
ALLOW_ADMINISTRATOR = $(USERNAME)@*
ENABLE_URL_TRANSFERS = false
DOCKER =
SINGULARITY =
BASE_CGROUP =
MOUNT_UNDER_SCRATCH =
RUNBENCHMARKS = false
NUM_CPUS = 16
MEMORY = 65536
STARTD_DETECT_GPUS =
MACHINE_RESOURCE_GPUs = GPU0 GPU1
STARTER_JOB_ENVIRONMENT = "PATH={job_path}:/usr/bin:/bin"
NEGOTIATOR_INTERVAL = 1
NEGOTIATOR_CYCLE_DELAY = 1
NEGOTIATOR_MIN_INTERVAL = 1
SCHEDD_INTERVAL = 1
SCHEDD_MIN_INTERVAL = 1
UPDATE_INTERVAL = 2
""")
        master = self._daemon("condor_master", "-f")
        self._lab.callback(self._stop, master)
        for daemon in ("-schedd", "-startd"):
            ask = ("condor_status", daemon, "-af", "Name")
            master.wait_for(lambda ask=ask: self.run(*ask, check=False), "its daemons")

    def jobs(self):
        return dict(x.split() for x in self.run("condor_q", "-af:j", "JobStatus").splitlines())

    def running(self):
        return {job for job, state in self.jobs().items() if state == "2"}

    def submit_another(self):
        lines = ["executable=/bin/sleep", "arguments=300", "request_disk=1M"]
        return self.run("condor_submit", "-terse", *lines, "/dev/null", "-queue", "1").split()[0]

    @staticmethod
    def _stop(master):
        """A fast shutdown, which ends the other daemons and the jobs."""
        master.signal(signal.SIGQUIT)
        master.wait()
