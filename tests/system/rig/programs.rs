//! The C programs that tests run as ranks. Each is compiled at most once in a run. A function
//! that returns an `Option` skips the test and returns `None` if MPICH is not installed.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;

use super::skip;

type Program = LazyLock<Option<PathBuf>>;

/// Builds tests/programs/pmi_client.c, which needs no MPI library.
pub fn pmi_client() -> &'static Path {
    static PROGRAM: Program = LazyLock::new(|| compile("cc", "tests/programs/pmi_client.c"));
    PROGRAM.as_ref().expect("building mpictl needs cc too")
}

/// Builds tests/programs/freeze.c, which holds the threads of a process.
pub fn freeze() -> &'static Path {
    static PROGRAM: Program = LazyLock::new(|| compile("cc", "tests/programs/freeze.c"));
    PROGRAM.as_ref().expect("building mpictl needs cc too")
}

/// Builds tests/programs/old_kernel.c, which hides the system calls that Linux 3.10 lacks.
pub fn old_kernel() -> &'static Path {
    static PROGRAM: Program = LazyLock::new(|| compile("cc", "tests/programs/old_kernel.c"));
    PROGRAM.as_ref().expect("building mpictl needs cc too")
}

/// Builds tests/programs/fake_cpus.c, a library that shows a process another machine's CPUs.
pub fn fake_cpus() -> &'static Path {
    static LIBRARY: Program = LazyLock::new(|| compile_library("tests/programs/fake_cpus.c"));
    LIBRARY.as_ref().expect("building mpictl needs cc too")
}

/// Builds tests/programs/future_pmix.c, a libpmix of an unknown version.
pub fn future_pmix() -> &'static Path {
    static LIBRARY: Program = LazyLock::new(|| compile_library("tests/programs/future_pmix.c"));
    LIBRARY.as_ref().expect("building mpictl needs cc too")
}

/// Builds tests/programs/threads.c, which waits with several threads.
pub fn threads() -> &'static Path {
    static PROGRAM: Program = LazyLock::new(|| {
        let mut compiler = Command::new("cc");
        compiler.arg("-pthread");
        build(compiler, "cc", "tests/programs/threads.c")
    });
    PROGRAM.as_ref().expect("building mpictl needs cc too")
}

/// Builds tests/programs/witness.c, which records a rank's start and then runs the rank's program.
pub fn witness() -> &'static Path {
    static PROGRAM: Program = LazyLock::new(|| compile("cc", "tests/programs/witness.c"));
    PROGRAM.as_ref().expect("building mpictl needs cc too")
}

/// Builds tests/programs/unflushed.f90.
pub fn fortran() -> Option<&'static Path> {
    static PROGRAM: Program = LazyLock::new(|| compile("gfortran", "tests/programs/unflushed.f90"));
    or_skip(&PROGRAM, "gfortran")
}

/// Builds tests/programs/mpi.c with the distribution's MPICH.
pub fn mpich() -> Option<&'static Path> {
    static PROGRAM: Program = LazyLock::new(|| compile("mpicc.mpich", "tests/programs/mpi.c"));
    or_skip(&PROGRAM, "MPICH")
}

/// Builds examples/pi.c with the distribution's MPICH.
pub fn pi() -> Option<&'static Path> {
    static PROGRAM: Program = LazyLock::new(|| compile("mpicc.mpich", "examples/pi.c"));
    or_skip(&PROGRAM, "MPICH")
}

/// Builds examples/checkpoint.c with the distribution's MPICH.
pub fn checkpoint() -> Option<&'static Path> {
    static PROGRAM: Program = LazyLock::new(|| compile("mpicc.mpich", "examples/checkpoint.c"));
    or_skip(&PROGRAM, "MPICH")
}

/// Builds examples/wordcount.c with the distribution's MPICH.
pub fn wordcount() -> Option<&'static Path> {
    static PROGRAM: Program = LazyLock::new(|| compile("mpicc.mpich", "examples/wordcount.c"));
    or_skip(&PROGRAM, "MPICH")
}

fn or_skip(program: &'static Program, library: &str) -> Option<&'static Path> {
    if program.is_none() {
        skip(&format!("it needs {library}, which scripts/test installs"));
    }
    program.as_deref()
}

/// Compiles a file of the repository. Returns `None` if there is no such compiler.
fn compile(compiler: &str, source: &str) -> Option<PathBuf> {
    build(Command::new(compiler), compiler, source)
}

/// Compiles a file of the repository into a shared library.
fn compile_library(source: &str) -> Option<PathBuf> {
    let mut compiler = Command::new("cc");
    compiler.args(["-shared", "-fPIC", "-Wl,--no-as-needed", "-ldl"]);
    build(compiler, "cc", source)
}

/// Runs a compiler, and returns the program. `flavour` goes into the program's name, which keeps
/// the builds of one source apart.
pub(super) fn build(mut command: Command, flavour: &str, source: &str) -> Option<PathBuf> {
    let source = Path::new(env!("CARGO_MANIFEST_DIR")).join(source);
    let name = format!("{}-{flavour}", source.file_stem()?.display());
    let program = Path::new(env!("CARGO_TARGET_TMPDIR")).join(&name);
    // The program is renamed into place, since another run in this checkout may be executing the last build.
    let draft = program.with_file_name(format!("{name}.{}", std::process::id()));
    command.args(["-O2", "-Wall", "-Wextra", "-o"]).arg(&draft).arg(&source);
    let output = command.output().ok()?;
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    std::fs::rename(draft, &program).unwrap();
    Some(program)
}
