"""The command lines with which each launcher does a row's work."""

from __future__ import annotations

from pathlib import Path

from launch_rig import Network
from launch_rows import Row


def mpictl_command(mpictl: str, row: Row, profile: str, net: Network) -> list[str]:
    where = f"--profile {profile} --nodes {row.agents}" if row.agents else "--on local"
    options = f"{'--label' * row.labelled} {row.ships and '--file'} {row.ships}"
    enter = net.on_nodes if row.is_client_far else net.on_head
    return [*enter, mpictl, *f"run {where} {options} -n {row.ranks} {row.program}".split()]


def launcher_command(launcher: str, row: Row, net: Network) -> list[str]:
    """Returns the command for a Hydra or an mpirun."""
    # Intel's Hydra takes only hosts that it can resolve, and cannot fork for several.
    is_intels = "impi" in launcher
    hosts = ",".join(
        f"{'127.0.2.' if is_intels else 'n'}{number}:{row.ranks // row.agents}" for number in range(1, row.agents + 1)
    )
    if "mpirun" in launcher:
        where = f"--host {hosts} --mca plm_rsh_agent {Path('enter').resolve()} --mca plm_rsh_no_tree_spawn 1"
        options = f"--allow-run-as-root --oversubscribe --bind-to none {hosts and where}"
    else:
        shell = f"-launcher rsh -launcher-exec ./enter -localhost {net.address}"
        start = shell if row.delay_ms or is_intels else "-launcher fork"
        options = f"{'-l' * row.labelled} {hosts and f'{start} -hosts {hosts}'}"
    return [*net.on_head, launcher, *f"{options} -n {row.ranks} {row.program}".split()]
