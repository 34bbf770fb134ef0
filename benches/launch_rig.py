"""The binary and the standing cluster that the benchmarks time, and the slow link that the cluster may have."""

from __future__ import annotations

import ctypes
import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
CLONE_NEWNET = 0x40000000
AGENTS = 64
CORES = 4
START_DEADLINE_SECONDS = 60


@dataclass(frozen=True)
class Network:
    """The head node's address, and the words that run a command there and on the nodes. The default is loopback."""

    address: str = "127.0.0.1"
    on_head: list[str] = field(default_factory=list)
    on_nodes: list[str] = field(default_factory=list)


def find_mpictl(given: Path | None) -> str:
    """Returns the absolute path of the given binary, or else builds the one that is shipped."""
    binary = given or subprocess.check_output([ROOT / "scripts/dist-binary"], text=True).strip()
    return str(Path(binary).resolve())


def wait_until(what: str, holds: Callable[[], bool]) -> None:
    deadline = time.monotonic() + START_DEADLINE_SECONDS
    while not holds():
        if time.monotonic() > deadline:
            sys.exit(f"waited {START_DEADLINE_SECONDS} s for {what}")
        time.sleep(0.05)


@contextmanager
def resident(words: list[str], **variables: str) -> Iterator[int]:
    """Runs a command in a process group of its own until the block ends, and gives its pid."""
    with open("daemons.log", "a") as log:
        process = subprocess.Popen(words, stderr=log, env={**os.environ, **variables}, start_new_session=True)
    try:
        yield process.pid
    finally:
        os.killpg(process.pid, signal.SIGTERM)
        process.wait()


def leave_host_network() -> None:
    """Moves this process into a network namespace of its own, where no launcher can wait for DNS."""
    if ctypes.CDLL(None).unshare(CLONE_NEWNET):
        sys.exit("cannot make a network namespace; run this as root")
    # Open MPI 5's daemons do not use loopback.
    steps = "link set lo up;link add v0 type veth;address add 10.77.1.1/24 dev v0;link set v0 up;link set veth0 up"
    subprocess.run(["ip", "-batch", "-"], input=steps.replace(";", "\n"), text=True, check=True)


def succeeds(words: list[str]) -> bool:
    return subprocess.run(words, capture_output=True).returncode == 0


@contextmanager
def namespace() -> Iterator[list[str]]:
    """Makes a network namespace, and gives the words that enter it."""
    with resident(["unshare", "--net", "sleep", "infinity"]) as pid:
        wait_until("a namespace", lambda: Path(f"/proc/{pid}/comm").read_text() == "sleep\n")
        yield ["nsenter", f"--net=/proc/{pid}/ns/net"]


def bring_up(enter: list[str], address: str) -> None:
    wait_until("the link", lambda: succeeds([*enter, "ip", "address", "add", f"{address}/24", "dev", "slow"]))
    for device in ["lo", "slow"]:
        subprocess.run([*enter, "ip", "link", "set", device, "up"], check=True)


@contextmanager
def network(delay_ms: int) -> Iterator[Network]:
    """Joins the head node to the others by a link with this delay each way. With no delay, all use loopback."""
    if not delay_ms:
        yield Network()
        return
    with namespace() as head, namespace() as nodes:
        ends = [" ".join([*enter, "vde_plug", "tap://slow"]) for enter in (head, nodes)]
        wire = f"wirefilter -d {delay_ms}"
        with resident(["sh", "-c", f"rm -f back; mkfifo back; {ends[0]} <back | {wire} | {ends[1]} | {wire} >back"]):
            bring_up(head, "10.77.0.1")
            bring_up(nodes, "10.77.0.2")
            yield Network("10.77.0.1", head, nodes)


@contextmanager
def cluster(mpictl: str, net: Network) -> Iterator[str]:
    """Runs a standing cluster, and gives its admin's profile."""
    with ExitStack() as stack:
        home = stack.enter_context(tempfile.TemporaryDirectory(dir=Path.cwd()))
        profile = f"{home}/coordinator/admin.toml"

        def ask(words: str) -> str:
            command = [*net.on_head, mpictl, "--profile", profile, *words.split()]
            return subprocess.run(command, capture_output=True, text=True).stdout

        with socket.create_server(("127.0.0.1", 0)) as probe:
            listen = f"{net.address}:{probe.getsockname()[1]}"
        coordinator = f"coordinator --state-dir {home}/coordinator --listen {listen} --cache-size 2G"
        stack.enter_context(resident([*net.on_head, mpictl, *coordinator.split()]))
        wait_until("the coordinator", lambda: bool(ask("nodes --json")))
        token = ask(f"token create --uses {AGENTS}")
        for number in range(1, AGENTS + 1):
            agent = f"agent --name n{number} --state-dir {home}/n{number} --allow-root --cores {CORES} --cache-size 2G"
            stack.enter_context(resident([*net.on_nodes, mpictl, *agent.split()], MPICTL_TOKEN=token))
        wait_until(
            "the agents",
            lambda: sum(node["state"] == "INITIALIZED" for node in json.loads(ask("nodes --json"))) == AGENTS,
        )
        yield profile
