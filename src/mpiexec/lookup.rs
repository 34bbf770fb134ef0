//! Finds a program in the working directory, as Open MPI's launcher does when it is not on `PATH`.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use mpictl_proto::v1 as pb;
use mpictl_shepherd::linkage;
use nix::unistd::{AccessFlags, access};

use super::dialect::Dialect;

/// Puts `./` before a program's name if only its working directory has it. In Hydra's dialect, the
/// file there must also be an Open MPI program. `app` must have its whole environment.
pub fn try_working_directory(app: &mut pb::App, dialect: Dialect) {
    let Some(name) = app.argv.first().filter(|name| !name.contains(&b'/')) else { return };
    let directory = path(&app.working_dir);
    let can_run = |file: &Path| file.is_file() && access(file, AccessFlags::X_OK).is_ok();
    let file = directory.join(path(name));
    if !can_run(&file) {
        return;
    }
    let search_path = app.env.iter().find(|variable| variable.name == "PATH");
    let search_path = search_path.map_or(&b"/usr/local/bin:/usr/bin:/bin"[..], |it| &it.value);
    let mut entries = search_path.split(|byte| *byte == b':');
    if !entries.any(|entry| can_run(&directory.join(path(entry)).join(path(name))))
        && (dialect == Dialect::OpenMpi || linkage::is_open_mpi(&file))
    {
        app.argv[0] = [b"./", &name[..]].concat().into();
    }
}

fn path(bytes: &[u8]) -> &Path {
    Path::new(OsStr::from_bytes(bytes))
}
