//! Checks this host, and the program that the user named.

use std::path::{Path, PathBuf};
use std::process::Command;

use mpictl_common::states::enforcement_name;
use mpictl_proto::v1::Enforcement;
use nix::sys::resource::{Resource, getrlimit};
use nix::unistd::{AccessFlags, access};

use super::Finding::{self, Bad, Good, Skipped, Warning};

/// A lower hard limit on open files gets a warning. A shepherd holds three descriptors for each rank.
const ENOUGH_DESCRIPTORS: u64 = 4096;

/// Checks how limits would be enforced here.
pub fn cgroups() -> Finding {
    match mpictl_agent::Cgroups::find().enforcement() {
        Enforcement::Polling => Warning(
            "none can be made here, so memory is polled and other limits are not enforced".into(),
            "run as root, or under `systemd-run --user --scope -p Delegate=yes`",
        ),
        way => Good(format!("limits are enforced with {}", enforcement_name(way))),
    }
}

/// Checks the hard limit on open files.
pub fn descriptors() -> Finding {
    let hard = getrlimit(Resource::RLIMIT_NOFILE).map_or(0, |(_, hard)| hard);
    let text = format!(
        "the hard limit of {hard} allows about {} ranks of a job here",
        hard.saturating_sub(32) / 3
    );
    if hard < ENOUGH_DESCRIPTORS {
        Warning(text, "raise `nofile` in limits.conf, or LimitNOFILE")
    } else {
        Good(text)
    }
}

/// Checks that `mpictl stacks` has a tool to take backtraces with.
pub fn debugger() -> Finding {
    match mpictl_shepherd::tracer::tool() {
        Some((path, _)) => Good(format!("`mpictl stacks` uses {}", path.display())),
        None => {
            Warning("`mpictl stacks` cannot trace ranks here".into(), "install elfutils or gdb")
        }
    }
}

/// Checks that a program can be started, and says which MPI library it links.
pub fn program(program: Option<&Path>) -> Finding {
    let Some(program) = program else { return Skipped("name a program to see which MPI it links") };
    let found = if program.components().count() > 1 || program.is_file() {
        Some(program.to_owned())
    } else {
        in_path(program)
    };
    let Some(path) = found.and_then(|path| path.canonicalize().ok()) else {
        return Bad(format!("there is no {}; check the path", program.display()));
    };
    if !path.is_file() || access(&path, AccessFlags::X_OK).is_err() {
        return Bad(format!(
            "{} is not an executable file; check the path and its mode",
            program.display()
        ));
    }
    let listed = Command::new("ldd")
        .arg(&path)
        .env("LC_ALL", "C")
        .output()
        .map(|output| output.stdout)
        .unwrap_or_default();
    let listed = String::from_utf8_lossy(&listed);
    let libraries: Vec<_> =
        listed.lines().filter_map(|line| line.trim().split_once(" => ")).collect();
    if let Some((name, _)) = libraries.iter().find(|(_, place)| *place == "not found") {
        return Bad(format!(
            "{} needs {name}, which is not found; set LD_LIBRARY_PATH, or link with an rpath",
            program.display()
        ));
    }
    let Some(name) = mpictl_shepherd::mpi_library(&path) else {
        return Warning(
            format!("{} links no MPI library itself", program.display()),
            "that is right for a script or a static program",
        );
    };
    let place = libraries
        .iter()
        .find(|(known, _)| *known == name)
        .and_then(|(_, place)| place.split(" (").next());
    let open_mpi = libraries.iter().any(|(name, _)| name.starts_with("libopen-pal"));
    let family =
        if open_mpi { "Open MPI, wired up by PMIx" } else { "the MPICH family, wired up by PMI" };
    Good(format!("{} links {}: {family}", program.display(), place.unwrap_or(&name)))
}

fn in_path(name: &Path) -> Option<PathBuf> {
    std::env::split_paths(&std::env::var_os("PATH")?)
        .map(|dir| dir.join(name))
        .find(|path| path.is_file())
}
