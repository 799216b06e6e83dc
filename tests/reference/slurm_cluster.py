"""A Slurm cluster of one node on loopback, made of Debian's munged, slurmctld and slurmd."""

import contextlib
import getpass
import os
import socket
import subprocess
import tempfile
import time
from pathlib import Path

SETTINGS = """
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={ports[0]}
SlurmdPort={ports[1]}
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
SlurmUser={user}
SlurmdUser={user}
AuthInfo=socket={directory}/munge.socket,cred_expire=5
StateSaveLocation={directory}
SlurmdSpoolDir={directory}/spool
SlurmctldPidFile={directory}/slurmctld.pid
SlurmdPidFile={directory}/slurmd.pid
ProctrackType=proctrack/pgid
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=batch_sched_delay=0,sched_interval=1
SlurmdParameters=config_overrides
NodeName=node NodeHostname={host} NodeAddr=127.0.0.1 CPUs=2
PartitionName=main Nodes=node Default=YES
"""


def wait_until(description, condition, timeout_seconds=180):
    deadline = time.monotonic() + timeout_seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"timed out after {timeout_seconds} s waiting for {description}"
        time.sleep(0.02)
    return result


def get_command_output(*command):
    return subprocess.run(command, capture_output=True, text=True).stdout.strip()


def find_free_ports():
    with socket.create_server(("127.0.0.1", 0)) as first, socket.create_server(("127.0.0.1", 0)) as second:
        return first.getsockname()[1], second.getsockname()[1]


@contextlib.contextmanager
def run_cluster():
    """Sets SLURM_CONF within the context, so that Slurm commands use only this cluster."""
    with contextlib.ExitStack() as stack:

        def start_daemon(*command):
            daemon = stack.enter_context(subprocess.Popen(command))
            stack.callback(daemon.terminate)

        directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        directory.chmod(0o755)
        (directory / "spool").mkdir()
        (directory / "munge.key").write_bytes(os.urandom(128))
        (directory / "munge.key").chmod(0o600)
        files = [f"--{kind}-file={directory}/munge.{kind}" for kind in ("key", "pid", "seed")]
        start_daemon("munged", "--foreground", "--force", f"--socket={directory}/munge.socket", *files)
        wait_until("munged", (directory / "munge.socket").exists)

        host = socket.gethostname().split(".")[0]
        settings = SETTINGS.format(host=host, ports=find_free_ports(), user=getpass.getuser(), directory=directory)
        (directory / "slurm.conf").write_text(settings)
        os.environ["SLURM_CONF"] = str(directory / "slurm.conf")
        stack.callback(os.environ.pop, "SLURM_CONF")
        start_daemon("slurmctld", "-D")
        start_daemon("slurmd", "-D", "-N", "node")
        wait_until(
            "the node", lambda: get_command_output("sinfo", "--noheader", "--format=%t") == "idle", timeout_seconds=60
        )
        stack.callback(get_command_output, "scancel", "--partition=main")
        yield
