//! Writes the `--result-file`. Its path is checked before the job starts, and the file is replaced
//! in one step when the job has ended.

use std::fs;
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use crate::console;
use crate::failure::Failure;

/// A path that has been checked, and where the result will be written.
pub struct ResultFile {
    path: PathBuf,
    /// The file that is written first and then renamed. It is `None` for a link, a pipe or a device
    /// such as `/dev/stdout`, which must be written to and not replaced.
    temporary: Option<PathBuf>,
}

impl ResultFile {
    /// Checks that the result can be written at `path`. A failure is a usage error.
    pub fn check(path: &Path) -> Result<Self, Failure> {
        let refuse = |cause: io::Error| Failure::usage(error_message(path, cause));
        if path.is_dir() || path.as_os_str().as_encoded_bytes().ends_with(b"/") {
            return Err(refuse(io::ErrorKind::IsADirectory.into()));
        }
        if path.symlink_metadata().is_ok_and(|found| !found.is_file()) {
            // If the path is a link with no target, the target is made now.
            if !path.exists() {
                fs::File::create(path).map_err(refuse)?;
            }
            return Ok(Self { path: path.into(), temporary: None });
        }
        let unique = getrandom::u64().map_err(Failure::launcher)?;
        let temporary = path.with_file_name(format!(".mpictl-{unique:x}"));
        fs::File::create_new(&temporary)
            .and_then(|_| fs::remove_file(&temporary))
            .map_err(refuse)?;
        Ok(Self { path: path.into(), temporary: Some(temporary) })
    }

    /// Writes the result. This may block, for example on a pipe with no reader.
    pub fn write(&self, json: &str) -> Result<(), Failure> {
        let written = match &self.temporary {
            None => console::own_stream(&self.path)
                .map_or_else(|| fs::File::create(&self.path), Ok)
                .and_then(|mut file| writeln!(file, "{json}")),
            Some(temporary) => fs::File::create_new(temporary)
                .and_then(|mut file| writeln!(file, "{json}"))
                .and_then(|()| fs::rename(temporary, &self.path))
                .inspect_err(|_| drop(fs::remove_file(temporary))),
        };
        written.map_err(|cause| Failure::launcher(error_message(&self.path, cause)))
    }
}

fn error_message(path: &Path, cause: io::Error) -> String {
    format!("cannot write the --result-file {}: {cause}", path.display())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn nothing_appears_until_the_result_does() {
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().join("result.json");
        let file = ResultFile::check(&path).unwrap();
        assert_eq!(fs::read_dir(directory.path()).unwrap().count(), 0);
        file.write("{}").unwrap();
        assert_eq!(fs::read_to_string(&path).unwrap(), "{}\n");
        assert_eq!(fs::read_dir(directory.path()).unwrap().count(), 1);
    }

    #[test]
    fn a_link_is_written_through() {
        let directory = tempfile::tempdir().unwrap();
        let (link, target) = (directory.path().join("link"), directory.path().join("target"));
        std::os::unix::fs::symlink(&target, &link).unwrap();
        ResultFile::check(&link).unwrap().write("{}").unwrap();
        assert_eq!(fs::read_to_string(&target).unwrap(), "{}\n");
    }

    #[test]
    fn a_path_that_cannot_be_written_is_refused_at_once() {
        let directory = tempfile::tempdir().unwrap();
        assert!(ResultFile::check(directory.path()).is_err());
        assert!(ResultFile::check(&directory.path().join("missing/result.json")).is_err());
    }
}
