//! Implements [`Storage`] for paths on this host. A draft is a hidden directory beside its
//! destination, and a commit renames it.

use std::ffi::OsStr;
use std::fs::{self, File, OpenOptions};
use std::io::{self, Read, Seek, SeekFrom};
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use nix::unistd::{AccessFlags, access};
use rustix::fs::{CWD, RenameFlags, renameat_with};
use rustix::io::Errno;

use crate::renaming::{self, Renaming, Seal};
use crate::tree::within;
use crate::{Draft, Entry, Error, ListError, Sink, Source, Storage, Uri};

/// The most that one read from a file asks for.
const READ_BYTES: usize = 64 << 10;

/// The file systems of this host.
pub struct Local;

impl Storage for Local {
    fn stat(&self, uri: &Uri) -> Result<Entry, Error> {
        describe(uri.path(), PathBuf::new())
    }

    fn list(
        &self,
        dir: &Uri,
        limit: usize,
        wanted: &dyn Fn(&OsStr) -> bool,
    ) -> Result<Vec<Entry>, ListError> {
        let mut entries = Vec::new();
        for child in fs::read_dir(dir.path()).map_err(Error::from)? {
            if entries.len() == limit {
                break;
            }
            let child = child.map_err(Error::from)?;
            let name = child.file_name();
            if wanted(&name) {
                let entry = describe(&child.path(), name.clone().into());
                entries.push(entry.map_err(|cause| ListError { path: name.into(), cause })?);
            }
        }
        Ok(entries)
    }

    fn read(
        &self,
        file: &Uri,
        range: Range<u64>,
        expected_size: Option<u64>,
        sink: &mut Sink,
    ) -> Result<(), Error> {
        let mut file = File::open(file.path())?;
        if let Some(size) = expected_size
            && file.metadata()?.len() != size
        {
            return Err(Error::size_changed());
        }
        if range.start > 0 {
            file.seek(SeekFrom::Start(range.start))?;
        }
        let mut rest = file.take(range.end.saturating_sub(range.start));
        let (mut buffer, mut offset) = (vec![0; READ_BYTES], range.start);
        while let count @ 1.. = rest.read(&mut buffer)? {
            sink(offset, &buffer[..count]).map_err(Error::other)?;
            offset += count as u64;
        }
        Ok(())
    }

    fn check_writable(&self, uri: &Uri) -> Result<(), Error> {
        let Some(nearest) = uri.path().ancestors().skip(1).find(|path| exists(path)) else {
            return Ok(());
        };
        if !nearest.is_dir() {
            return Err(Error::other(format!("{} is not a directory", nearest.display())));
        }
        access(nearest, AccessFlags::W_OK | AccessFlags::X_OK).map_err(|errno| {
            Error::other(format!("cannot write to {}: {}", nearest.display(), errno.desc()))
        })
    }

    fn check_destination(&self, destination: &Uri) -> Result<(), Error> {
        if exists(destination.path()) {
            return Err(Error::destination_exists());
        }
        self.check_writable(destination)
    }

    fn replace(&self, uri: &Uri, file: &Entry, source: &Source) -> Result<(), Error> {
        let draft = Draft::of_no_job(uri)?;
        let hidden = draft.hidden();
        let written = self.write(&draft, &Entry { path: PathBuf::new(), ..file.clone() }, source);
        let renamed = written.and_then(|()| Ok(fs::rename(hidden.path(), uri.path())?));
        renamed.or_else(|error| self.delete(&hidden).and(Err(error)))
    }

    fn remove(&self, uri: &Uri) -> Result<(), Error> {
        let path = uri.path();
        match if path.is_dir() { fs::remove_dir(path) } else { fs::remove_file(path) } {
            Err(error) if !is_absent(&error) => Err(error.into()),
            _ => Ok(()),
        }
    }

    fn begin(&self, draft: &Draft) -> Result<(), Error> {
        // The first write makes the hidden name, because the result may be a single file.
        Ok(fs::create_dir_all(draft.hidden().path().with_file_name(""))?)
    }

    fn create_dir(&self, draft: &Draft, path: &Path) -> Result<(), Error> {
        Ok(fs::create_dir_all(within(draft.hidden().path(), path))?)
    }

    fn write(&self, draft: &Draft, file: &Entry, source: &Source) -> Result<(), Error> {
        let mut content = source()?;
        let mut file = open_in(draft, &file.path, file.mode, OpenOptions::new().create_new(true))?;
        io::copy(&mut content, &mut file)?;
        Ok(())
    }

    fn write_piece(
        &self,
        draft: &Draft,
        path: &Path,
        mode: u32,
        offset: u64,
        data: &[u8],
    ) -> Result<(), Error> {
        let file = open_in(draft, path, mode, OpenOptions::new().create(true).truncate(false))?;
        Ok(file.write_all_at(data, offset)?)
    }

    fn commit(&self, draft: &Draft) -> Result<(), Error> {
        renaming::commit(self, draft)
    }

    fn cancel(&self, draft: &Draft) -> Result<bool, Error> {
        renaming::cancel(self, draft)
    }

    fn withdraw(&self, draft: &Draft) -> Result<(), Error> {
        renaming::withdraw(self, draft)
    }

    fn discard(&self, draft: &Draft) -> Result<(), Error> {
        renaming::discard(self, draft)
    }
}

impl Renaming for Local {
    fn owner(&self, uri: &Uri) -> Result<Option<String>, Error> {
        match fs::symlink_metadata(uri.path()) {
            Ok(found) => Ok(Some(found.uid().to_string())),
            Err(error) if is_absent(&error) => Ok(None),
            Err(error) => Err(error.into()),
        }
    }

    fn rename(&self, from: &Uri, to: &Uri) -> Result<(), Error> {
        let (from, to) = (from.path(), to.path());
        match renameat_with(CWD, from, CWD, to, RenameFlags::NOREPLACE) {
            // NFS does not know the flag.
            Err(Errno::INVAL | Errno::NOSYS) if !exists(to) => Ok(fs::rename(from, to)?),
            renamed => Ok(renamed.map_err(io::Error::from)?),
        }
    }

    fn mkdirs(&self, uri: &Uri) -> Result<(), Error> {
        Ok(fs::create_dir_all(uri.path())?)
    }

    fn delete(&self, uri: &Uri) -> Result<(), Error> {
        match crate::remove_tree(uri.path()) {
            Err(error) if !is_absent(&error) => Err(error.into()),
            _ => Ok(()),
        }
    }

    fn seal(&self, uri: &Uri) -> Result<Seal, Error> {
        let (mut seal, mut left) = (Seal::default(), vec![PathBuf::new()]);
        while let Some(path) = left.pop() {
            let whole = within(uri.path(), &path);
            let found = fs::symlink_metadata(&whole)?;
            let written =
                i128::from(found.mtime()) * 1_000_000_000 + i128::from(found.mtime_nsec());
            seal.add(
                path.as_os_str().as_bytes(),
                (!found.is_dir()).then_some((found.len(), written)),
            );
            if found.is_dir() {
                for child in fs::read_dir(whole)? {
                    left.push(path.join(child?.file_name()));
                }
            }
        }
        Ok(seal)
    }
}

fn is_absent(error: &io::Error) -> bool {
    matches!(error.kind(), io::ErrorKind::NotFound | io::ErrorKind::NotADirectory)
}

/// Tells whether anything has this name, even a link that leads nowhere.
fn exists(path: &Path) -> bool {
    fs::symlink_metadata(path).is_ok()
}

/// Describes what `path` leads to, in an entry called `name`.
fn describe(path: &Path, name: PathBuf) -> Result<Entry, Error> {
    let metadata = fs::metadata(path)?;
    let (directory, mode) = (metadata.is_dir(), metadata.mode() & 0o777);
    if !directory && !metadata.is_file() {
        return Err(Error::other("it is neither a regular file nor a directory"));
    }
    let size = if directory { 0 } else { metadata.len() };
    let version = format!("{}.{}", metadata.mtime(), metadata.mtime_nsec());
    Ok(Entry { path: name, directory, size, mode, version })
}

/// Opens a file of a draft for writing, after making its parents. Whatever `mode` says, the owner
/// may read and write a new file.
fn open_in(draft: &Draft, path: &Path, mode: u32, options: &mut OpenOptions) -> io::Result<File> {
    let path = within(draft.hidden().path(), path);
    fs::create_dir_all(path.with_file_name(""))?;
    options.write(true).mode(mode & 0o777 | 0o600).open(path)
}
