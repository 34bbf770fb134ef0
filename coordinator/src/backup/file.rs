//! Writes and reads a backup's file.

use std::fs::{self, DirBuilder, File};
use std::io::{self, BufRead, BufReader, BufWriter, Read, Write};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Component, Path, PathBuf};

use mpictl_common::files::Hasher;
use mpictl_common::trust::Key;
use mpictl_proto::v1::backup_part::Content;
use mpictl_proto::v1::{BackupHeader, BackupPart, StoredRow};
use prost::Message;
use tempfile::NamedTempFile;

use super::{AUDIT_LOGS, LOGS, UPLOADS};

const FIRST_LINE: &[u8] = b"mpictl backup\n";
/// A real part holds at most one job's status more than a mebibyte.
const MAX_PART_BYTES: usize = 256 << 20;

#[derive(Debug, thiserror::Error)]
#[error("cannot {action} the backup {path:?}: {cause}")]
pub struct BackupError {
    action: &'static str,
    path: PathBuf,
    cause: io::Error,
}

/// A backup that is being written. Until it is finished it has another name, and dropping it leaves nothing.
pub struct BackupWriter {
    path: PathBuf,
    draft: BufWriter<NamedTempFile>,
    is_complete: bool,
}

/// A backup's file, of which only the header has been read.
pub struct Backup {
    path: PathBuf,
    pub id: u64,
    pub ca: Key,
}

impl BackupError {
    fn new(action: &'static str, path: &Path) -> impl Fn(io::Error) -> Self {
        move |cause| Self { action, path: path.to_owned(), cause }
    }
}

impl BackupWriter {
    /// Begins a file that only its owner can read.
    pub fn create(path: &Path) -> Result<Self, BackupError> {
        let begin = || {
            if path.metadata().is_ok_and(|found| !found.is_file()) {
                return Err(io::Error::other("it is not a regular file"));
            }
            let mut draft = BufWriter::new(NamedTempFile::new_in(
                std::path::absolute(path)?.with_file_name(""),
            )?);
            draft.write_all(FIRST_LINE).map(|()| draft)
        };
        Ok(Self {
            draft: begin().map_err(BackupError::new("write", path))?,
            path: path.to_owned(),
            is_complete: false,
        })
    }

    pub fn add(&mut self, part: &BackupPart) -> Result<(), BackupError> {
        self.is_complete = matches!(part.content, Some(Content::Checksum(_)));
        self.draft
            .write_all(&part.encode_length_delimited_to_vec())
            .map_err(BackupError::new("write", &self.path))
    }

    /// Gives the file its name, in place of any that has it, and waits for the disk.
    pub fn finish(self) -> Result<(), BackupError> {
        let Self { path, draft, is_complete } = self;
        let finish = || {
            if !is_complete {
                return Err(io::Error::other("the coordinator did not send all of it"));
            }
            let draft = draft.into_inner()?;
            draft.as_file().sync_all()?;
            draft.persist(&path)?;
            File::open(std::path::absolute(&path)?.with_file_name(""))?.sync_all()
        };
        finish().map_err(BackupError::new("write", &path))
    }
}

impl Backup {
    pub fn open(path: &Path) -> Result<Self, BackupError> {
        let read = || {
            let Some(Content::Header(BackupHeader { id, ca_key_pem })) =
                next_part(&mut open(path)?)?.content
            else {
                return Err(damaged());
            };
            Ok(Self {
                path: path.to_owned(),
                id,
                ca: Key::from_pem(&ca_key_pem).map_err(|_| damaged())?,
            })
        };
        read().map_err(BackupError::new("read", path))
    }

    /// Checks the whole file, and returns the rows of the database.
    pub fn rows(&self) -> Result<Vec<StoredRow>, BackupError> {
        let mut rows = Vec::new();
        let take = |content| {
            match content {
                Content::Rows(part) => rows.extend(part.rows),
                Content::File(file) => drop(destination(&file.path, [Path::new(""); 2])?),
                Content::Header(_) | Content::Checksum(_) => {}
            }
            Ok(())
        };
        self.each_part(take).map_err(BackupError::new("read", &self.path))?;
        Ok(rows)
    }

    /// Writes the backup's files into the state directory and the data directory. A file that is there already
    /// stays, since it is at least as new.
    pub fn unpack(&self, directories: [&Path; 2]) -> Result<(), BackupError> {
        let mut open: Option<(PathBuf, Option<NamedTempFile>)> = None;
        let take = |content| {
            let next = if let Content::File(file) = content {
                Some((destination(&file.path, directories)?, file.data))
            } else {
                None
            };
            let is_over =
                |(path, _): &mut (PathBuf, _)| next.as_ref().is_none_or(|(next, _)| next != path);
            if let Some((path, Some(draft))) = open.take_if(is_over) {
                draft.persist(path)?;
            }
            let Some((path, data)) = next else { return Ok(()) };
            if open.is_none() {
                let folder = path.with_file_name("");
                DirBuilder::new().recursive(true).mode(0o700).create(&folder)?;
                let draft =
                    (!fs::exists(&path)?).then(|| NamedTempFile::new_in(folder)).transpose()?;
                open = Some((path, draft));
            }
            open.as_mut()
                .and_then(|(_, draft)| draft.as_mut())
                .map_or(Ok(()), |draft| draft.write_all(&data))
        };
        let sync =
            |()| directories.iter().try_for_each(|it| Ok(nix::unistd::syncfs(File::open(it)?)?));
        self.each_part(take).and_then(sync).map_err(BackupError::new("unpack", &self.path))
    }

    /// Passes on each part's content. It fails at the end if the checksum is wrong.
    fn each_part(&self, mut take: impl FnMut(Content) -> io::Result<()>) -> io::Result<()> {
        let (mut reader, mut hasher) = (open(&self.path)?, Hasher::default());
        loop {
            let part = next_part(&mut reader)?;
            if let Some(Content::Checksum(checksum)) = &part.content {
                let is_whole =
                    *checksum == hasher.finish().to_bytes() && reader.fill_buf()?.is_empty();
                return part.content.filter(|_| is_whole).map_or(Err(damaged()), take);
            }
            hasher.update(&part.encode_to_vec());
            take(part.content.ok_or_else(damaged)?)?;
        }
    }
}

fn open(path: &Path) -> io::Result<BufReader<File>> {
    let (mut reader, mut line) = (BufReader::new(File::open(path)?), Vec::new());
    reader.by_ref().take(FIRST_LINE.len() as u64).read_to_end(&mut line)?;
    if line == FIRST_LINE {
        Ok(reader)
    } else {
        Err(io::Error::other("`mpictl backup` did not write it"))
    }
}

fn next_part(reader: &mut BufReader<File>) -> io::Result<BackupPart> {
    // A length has at most ten bytes, and only its last is below 128.
    let mut length = Vec::new();
    for byte in reader.by_ref().bytes().take(10) {
        length.push(byte?);
        if length.last() < Some(&0x80) {
            break;
        }
    }
    let length = prost::decode_length_delimiter(&length[..])
        .ok()
        .filter(|it| *it <= MAX_PART_BYTES)
        .ok_or_else(damaged)?;
    let mut bytes = Vec::new();
    reader.take(length as u64).read_to_end(&mut bytes)?;
    BackupPart::decode(&bytes[..]).ok().filter(|_| bytes.len() == length).ok_or_else(damaged)
}

/// Says where one of a backup's files belongs.
fn destination(name: &str, [state_dir, data_dir]: [&Path; 2]) -> io::Result<PathBuf> {
    let path = Path::new(name);
    let is_plain = path.components().all(|part| matches!(part, Component::Normal(_)));
    match [LOGS, UPLOADS].iter().any(|folder| path.starts_with(folder)) {
        true if is_plain => Ok(data_dir.join(path)),
        false if AUDIT_LOGS.contains(&name) => Ok(state_dir.join(path)),
        _ => Err(damaged()),
    }
}

fn damaged() -> io::Error {
    io::Error::other("it is damaged or cut short, or a newer mpictl wrote it")
}
