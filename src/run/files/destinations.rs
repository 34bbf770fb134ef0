//! Refuses, before a job starts, a destination that exists or that could not be made.

use std::collections::HashSet;
use std::fs;
use std::path::Path;

use mpictl_common::files::{self, is_hdfs};
use mpictl_proto::v1::StagedOutput;
use mpictl_storage::hdfs::{self, Hdfs};
use nix::unistd::{AccessFlags, access};

pub const EXISTS: &str =
    "it already exists, and nothing is overwritten; remove it or choose another";

pub fn check(outputs: &[StagedOutput], ranks: u32, hdfs: &Hdfs) -> Result<(), String> {
    let mut probed = HashSet::new();
    for output in outputs {
        for rank in files::results(output, 0..ranks) {
            let uri = files::destination(output, rank);
            let checked =
                if is_hdfs(&uri) { remote(&uri, hdfs, &mut probed) } else { local(uri.as_ref()) };
            checked.map_err(|cause| format!("cannot stage out {uri}: {cause}"))?;
        }
    }
    Ok(())
}

fn local(path: &Path) -> Result<(), String> {
    match path.ancestors().find(|path| fs::symlink_metadata(path).is_ok()) {
        Some(found) if found == path => Err(EXISTS.to_owned()),
        Some(found) if !found.is_dir() => Err(format!("{} is not a directory", found.display())),
        Some(found) => access(found, AccessFlags::W_OK | AccessFlags::X_OK)
            .map_err(|errno| format!("cannot write to {}: {}", found.display(), errno.desc())),
        None => Ok(()),
    }
}

/// Only trying shows whether a directory of HDFS may be written to.
fn remote(uri: &str, hdfs: &Hdfs, probed: &mut HashSet<String>) -> Result<(), String> {
    let (scheme, authority, path) = hdfs::parse(uri)?;
    for (depth, path) in Path::new(&path).ancestors().enumerate() {
        let uri = format!("{scheme}://{authority}{}", path.display());
        if depth > 0 && probed.contains(&uri) {
            break;
        }
        match hdfs.stat(&uri).map_err(|trouble| trouble.to_string())? {
            None => continue,
            Some(_) if depth == 0 => return Err(EXISTS.to_owned()),
            Some(_) => {}
        }
        let name = format!(".mpictl-{:016x}", getrandom::u64().map_err(|error| error.to_string())?);
        let probe = files::entry_uri(&uri, name.as_bytes());
        hdfs.mkdirs(&probe).and_then(|()| hdfs.delete(&probe)).map_err(|it| it.to_string())?;
        probed.insert(uri);
        break;
    }
    Ok(())
}
