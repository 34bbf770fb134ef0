"""The kinds of work that benches/launch times."""

from __future__ import annotations

import os
from dataclasses import dataclass, replace
from pathlib import Path

INSTALLED = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "mpictl-tests/mpi"


@dataclass(frozen=True)
class Library:
    """An MPI library that scripts/install-mpi installs."""

    name: str
    title: str
    compiler: str
    launcher: str

    @classmethod
    def of_conda(cls, name: str, title: str, launcher: str, compiler: str = "") -> Library:
        prefix = INSTALLED / name
        compiler = f"{compiler or prefix / 'bin/mpicc'} -L {prefix}/lib -Wl,-rpath,{prefix}/lib"
        return cls(name, title, compiler, f"{prefix}/bin/{launcher}")


MPICH_4 = Library("mpich-4", "MPICH 4", "mpicc.mpich", "mpiexec.mpich")
MPICH_5 = Library.of_conda("mpich-5", "MPICH 5", "mpiexec.hydra")
OPEN_MPI_4 = Library("openmpi-4", "Open MPI 4", "mpicc.openmpi", "mpirun.openmpi")
LIBRARIES = [
    MPICH_4,
    MPICH_5,
    Library.of_conda("mvapich-4", "MVAPICH 4", "mpiexec.hydra"),
    # Intel's runtime has no header, and has MPICH's binary interface.
    Library.of_conda(
        "impi_rt-2021", "Intel MPI", "mpiexec.hydra", f"cc -I {INSTALLED}/mpich-5/include -Wl,--no-as-needed -lmpi"
    ),
    OPEN_MPI_4,
    Library.of_conda("openmpi-5", "Open MPI 5", "mpirun"),
]


@dataclass(frozen=True)
class Row:
    """One kind of work to time, which becomes a row of the table."""

    name: str
    work: str
    ranks: int
    program: str
    runs: int
    agents: int = 0  # none means a run with no set-up
    labelled: bool = False
    output_bytes: int = 0  # the least that a run must deliver
    library: Library | None = None  # the program's, which then says how large its world is
    limit: str = ""  # the arguments for limits.c
    prepare: str = ""  # a script to run once
    renew: str = ""  # a script to run before each run, which leaves no cache of use
    ships: str = ""  # a file or directory to send to the nodes
    delay_ms: int = 0  # each way, between the head node and the others
    is_client_far: bool = False  # mpictl's client is across that link from the coordinator
    until_first_rank: bool = False  # the program prints the time, and the earliest one counts


PMI = "./pmi_client"
BASE64 = "test -e base64 || head --bytes 60M /dev/urandom | base64 | head --bytes 80MB >base64"
LARGE = "test -e large || head --bytes 1GB /dev/urandom >large"
SMALL = "mkdir -p small && head --bytes 40MB /dev/urandom | split --bytes 2000 --suffix-length 4 - small/"

HELLO = Row("hello", "MPICH 4's hello world, 2 ranks, no set-up", 2, "./mpich-4 hello", 31, library=MPICH_4)
AGENTS = Row("agents", "64 ranks of `true` on 16 agents", 64, "true", 31, 16, limit="spawn 64 true")
ROUNDS = Row("rounds", "50 barriers, 64 ranks on 16 agents", 64, f"{PMI} init rounds=50 finalize", 11, 16)
CAT = Row("base64", "4 ranks each `cat` 80 MB of random base64, no set-up", 4, "cat base64", 7, prepare=BASE64)
FIRST = Row("first", "Until the first of 4 ranks runs", 4, "date +%s.%N", 11, 4, until_first_rank=True)
SHIP_LARGE = Row("ship-large", "One file of 1 GB to 4 agents", 4, "test -s large", 3, 4, ships="large", prepare=LARGE)
SHIP_SMALL = Row("ship-small", "20,000 files of 2 KB to 4 agents", 4, "test -s small/aaaa", 3, 4, ships="small")

ROWS = [
    Row("true-4", "4 ranks of `true`, no set-up", 4, "true", 201, limit="spawn 4 true"),
    Row("true-512", "512 ranks of `true`, no set-up", 512, "true", 11, limit="spawn 512 true"),
    replace(HELLO, name="hello-cold", work=f"{HELLO.work}, no cached topology", renew="rm -rf cache/mpictl/topologies"),
    replace(HELLO, work="The same with the topology cached"),
    AGENTS,
    Row(
        "wire-up",
        "Wire-up: 256 ranks on 64 agents each put 200 bytes and get every value",
        256,
        f"{PMI} init exchange=200 finalize",
        7,
        64,
        limit="echo 64 4 256",
    ),
    ROUNDS,
    Row("lines", "320 MB of alike 80-byte lines from 2 agents", 4, f"{PMI} lines=1000000", 7, 2, False, 320_000_000),
    Row("labelled", "32 MB of the same, labelled", 4, f"{PMI} lines=100000", 7, 2, True, 32_000_000),
    replace(CAT, output_bytes=320_000_000),
    replace(
        CAT, name="base64-2", work="The same from 2 agents", agents=2, output_bytes=320_000_000, limit="relay 4 base64"
    ),
    *(
        Row(it.name, f"{it.title}'s hello world on 4 agents", 4, f"./{it.name} hello", 7, 4, library=it)
        for it in LIBRARIES
    ),
    replace(
        SHIP_LARGE,
        name="ship-large-cold",
        work=f"{SHIP_LARGE.work}, new content",
        renew="dd if=/dev/urandom of=large count=1 conv=notrunc status=none",
    ),
    replace(SHIP_LARGE, work="The same content again"),
    replace(SHIP_SMALL, name="ship-small-cold", work=f"{SHIP_SMALL.work}, new content", renew=SMALL),
    replace(SHIP_SMALL, work="The same content again", prepare=SMALL),
    *(
        replace(row, name=f"{row.name}-{delay}ms", work=f"{delay} ms: {row.work}", delay_ms=delay, limit="", runs=7)
        for delay in [1, 20]
        for row in [
            FIRST,
            replace(FIRST, name="far", work="The same, with `run` across the link too", is_client_far=True),
            AGENTS,
            ROUNDS,
        ]
    ),
]
