//! Sets the variables through which Open MPI's launcher tells its library about the job. The facts that
//! travel by PMIx are in `sidecar/worlds.rs`.

use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use mpictl_common::ids::AttemptId;
use mpictl_proto::v1 as pb;

use crate::environment::Environment;

/// The longest value that is set for `MPI_INFO_ENV`. Open MPI gives out only 255 bytes of one, and Linux
/// runs no program that has a variable of 128 KiB.
const MAX_VALUE_BYTES: usize = 4096;

/// Adds the variables for `app`, which is one of its world's `apps` and starts in `directory`.
pub fn add_to(
    env: &mut Environment,
    id: AttemptId,
    apps: &[pb::App],
    app: &pb::App,
    directory: &Path,
) {
    env.set_default("OMPI_MCA_orte_precondition_transports", fabric_key(id));
    let Some((program, arguments)) = app.argv.split_first() else { return };
    let list = |numbers: &mut dyn Iterator<Item = u32>| {
        let words: Vec<_> = numbers.take(MAX_VALUE_BYTES).map(|it| it.to_string()).collect();
        words.join(" ").into_bytes()
    };
    let sizes = || apps.iter().map(|app| app.ranks);
    let mut firsts = sizes().scan(0, |next, ranks| Some(std::mem::replace(next, *next + ranks)));
    // Open MPI 4 fills MPI_INFO_ENV from these.
    for (name, mut value) in [
        ("OMPI_COMMAND", program.rsplit(|byte| *byte == b'/').next().unwrap_or_default().into()),
        ("OMPI_ARGV", arguments.join(&b' ')),
        ("OMPI_MCA_initial_wdir", directory.as_os_str().as_bytes().into()),
        ("OMPI_NUM_APP_CTX", apps.len().to_string().into()),
        ("OMPI_FIRST_RANKS", list(&mut firsts)),
        ("OMPI_APP_CTX_NUM_PROCS", list(&mut sizes())),
    ] {
        value.truncate(MAX_VALUE_BYTES);
        if value.is_empty() { env.remove(name) } else { env.set(name, value) }
    }
}

/// Turns on the fault tolerance of Open MPI 5, as `mpirun --with-ft ulfm` does.
pub fn tolerate_faults(env: &mut Environment) {
    env.set_default("OMPI_MCA_mpi_ft_enable", "1");
}

/// Returns the key by which Omni-Path keeps jobs apart. It is 128 bits, the same for all worlds of an
/// attempt, and no secret.
fn fabric_key(id: AttemptId) -> String {
    let bytes = id.job.to_string().into_bytes().into_iter().chain(id.attempt.to_be_bytes());
    let key = bytes.fold(0_u128, |key, byte| key << 8 | u128::from(byte));
    format!("{:016x}-{:016x}", key >> 64, key as u64)
}
