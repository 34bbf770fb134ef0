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

/// Checks that a program can be started, which MPI library it links, and whether that library has a
/// known fault. Returns each finding with its subject.
pub fn program(program: Option<&Path>) -> Vec<(&'static str, Finding)> {
    let Some(program) = program else {
        return vec![("MPI", Skipped("name a program to see which MPI it links"))];
    };
    let path = match find_executable(program) {
        Ok(path) => path,
        Err(problem) => return vec![("MPI", Bad(problem))],
    };
    let libraries = shared_libraries(&path);
    let mut findings = vec![("MPI", mpi_library(program, &path, &libraries))];
    let files: Vec<_> =
        libraries.iter().filter_map(|it| it.path.as_ref()?.canonicalize().ok()).collect();
    if mpictl_shepherd::can_hang_in_finalize(&files) {
        let warning = Warning(
            "MPICH 4.0 with UCX can hang there when ranks on several hosts talk over TCP".into(),
            "for such jobs, build the program with Open MPI or MPICH 5",
        );
        findings.push(("MPI_Finalize", warning));
    }
    findings
}

/// Returns the file that would be executed for `program`, or else the problem and its remedy.
fn find_executable(program: &Path) -> Result<PathBuf, String> {
    let found = if program.components().count() > 1 || program.is_file() {
        Some(program.to_owned())
    } else {
        in_path(program)
    };
    let Some(path) = found.and_then(|path| path.canonicalize().ok()) else {
        return Err(format!("there is no {}; check the path", program.display()));
    };
    if !path.is_file() || access(&path, AccessFlags::X_OK).is_err() {
        return Err(format!(
            "{} is not an executable file; check the path and its mode",
            program.display()
        ));
    }
    Ok(path)
}

/// A library that a program needs, directly or through another library.
struct SharedLibrary {
    name: String,
    /// Where the loader finds it. It is `None` if the loader does not.
    path: Option<PathBuf>,
}

/// Asks `ldd` for a program's libraries. A script or a static program has none.
fn shared_libraries(program: &Path) -> Vec<SharedLibrary> {
    let output = Command::new("ldd").arg(program).env("LC_ALL", "C").output();
    let listed = output.map(|output| output.stdout).unwrap_or_default();
    let parse = |line: &str| {
        let (name, place) = line.trim().split_once(" => ")?;
        let path = place.split(" (").next().filter(|path| *path != "not found");
        Some(SharedLibrary { name: name.to_owned(), path: path.map(PathBuf::from) })
    };
    String::from_utf8_lossy(&listed).lines().filter_map(parse).collect()
}

/// Says which MPI library the file at `path` links. `program` is the user's name for that file.
fn mpi_library(program: &Path, path: &Path, libraries: &[SharedLibrary]) -> Finding {
    let program = program.display();
    if let Some(SharedLibrary { name, .. }) = libraries.iter().find(|it| it.path.is_none()) {
        return Bad(format!(
            "{program} needs {name}, which is not found; set LD_LIBRARY_PATH, or link with an rpath"
        ));
    }
    let Some(name) = mpictl_shepherd::mpi_library(path) else {
        return Warning(
            format!("{program} links no MPI library itself"),
            "that is right for a script or a static program",
        );
    };
    let place = libraries.iter().find(|it| it.name == name).and_then(|it| it.path.as_deref());
    let open_mpi = libraries.iter().any(|it| it.name.starts_with("libopen-pal"));
    let family =
        if open_mpi { "Open MPI, wired up by PMIx" } else { "the MPICH family, wired up by PMI" };
    Good(format!("{program} links {}: {family}", place.unwrap_or(name.as_ref()).display()))
}

fn in_path(name: &Path) -> Option<PathBuf> {
    std::env::split_paths(&std::env::var_os("PATH")?)
        .map(|dir| dir.join(name))
        .find(|path| path.is_file())
}
