//! Puts a share's inputs in its job directory, and makes the directories for its outputs.
//!
//! Archives are unpacked after everything else is in place, so that nothing of ours is ever written
//! through a link that one of them brought.

use std::collections::HashMap;
use std::fs::{self, DirBuilder, File, OpenOptions, Permissions};
use std::io::{self, Read, Seek, SeekFrom};
use std::os::unix::fs::{DirBuilderExt, FileExt, PermissionsExt};
use std::path::{Path, PathBuf};

use mpictl_common::files::{self, CHUNK_BYTES, Digest, Hasher, entry_uri};
use mpictl_common::units::Size;
use mpictl_proto::v1::{self as pb, InputKind, file_request};

use super::cache::{self, Cache};
use super::{Stopped, Work, archive};

const MORE_ROOM: &str = "free some space, or set TMPDIR for the agent";

/// One entry's content, and where it goes.
struct Piece<'a> {
    at: pb::ReadChunk,
    input: &'a pb::StagedInput,
    entry: &'a pb::FileEntry,
    path: PathBuf,
    /// Above zero in a joined file.
    start: u64,
}

impl Piece<'_> {
    fn uri(&self) -> String {
        entry_uri(&self.input.uri, &self.entry.path)
    }

    fn digest(&self) -> Option<Digest> {
        Digest::from_bytes(&self.entry.sha256)
    }

    fn write(&self, offset: u64, data: &[u8]) -> Result<(), String> {
        let file = OpenOptions::new().write(true).open(&self.path);
        let written = file.and_then(|file| file.write_all_at(data, self.start + offset));
        written.map_err(|error| unwritable(&self.path, &error))
    }
}

fn unwritable(path: &Path, error: &io::Error) -> String {
    let full = matches!(error.kind(), io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded);
    let remedy = if full { format!("; {MORE_ROOM}") } else { String::new() };
    format!("cannot write {}: {error}{remedy}", path.display())
}

impl Work<'_> {
    pub(super) fn fetch(&self) -> Result<(), Stopped> {
        let pieces = self.lay_out()?;
        let total = pieces.iter().map(|piece| piece.entry.size).sum();
        self.check_room(&pieces, total)?;
        self.meter.start(total);

        let limit = self.task.cache_bytes;
        let cache = (limit > 0).then_some(Cache { dir: Path::new("."), limit });
        let (mut firsts, mut wanted, mut repeats) = (HashMap::new(), Vec::new(), Vec::new());
        for piece in &pieces {
            let Some(digest) = piece.digest() else { continue };
            if let Some(first) = firsts.get(&digest) {
                repeats.push((*first, piece));
                continue;
            }
            firsts.insert(digest, piece);
            let cached = cache.as_ref().and_then(|cache| cache.get(digest));
            if !cached.map_or(Ok(false), |file| self.copy(file, piece))? {
                cache.iter().for_each(|cache| cache.forget(digest));
                wanted.push(piece);
            }
        }
        self.download(&wanted)?;
        for (first, piece) in repeats {
            let open = |mut file: File| file.seek(SeekFrom::Start(first.start)).map(|_| file);
            let source = File::open(&first.path).and_then(open);
            if !source.map_or(Ok(false), |file| self.copy(file, piece))? {
                self.download(&[piece])?;
            }
        }
        for piece in pieces.iter().filter(|piece| piece.digest().is_none()) {
            let take = |offset, data: &[u8]| {
                self.meter.add(data.len() as u64);
                piece.write(offset, data)
            };
            let uri = piece.uri();
            self.hdfs.read(&uri, piece.entry.size, take).map_err(|it| Stopped::at(&uri, it))?;
        }
        self.unpack()?;
        if let Some(cache) = cache {
            let _ = cache.keep(wanted.iter().filter_map(|piece| {
                let Piece { path, start, entry, .. } = piece;
                Some(cache::Source {
                    digest: piece.digest()?,
                    path,
                    start: *start,
                    size: entry.size,
                })
            }));
        }
        let _ = fs::remove_dir_all(self.layout.archives());
        Ok(())
    }

    /// Makes every directory and every file, empty. Returns what is to fill them.
    fn lay_out(&self) -> Result<Vec<Piece<'_>>, Stopped> {
        // The step may be starting over.
        for entry in fs::read_dir(self.layout.0).into_iter().flatten().flatten() {
            let _ = fs::remove_file(entry.path()).or_else(|_| fs::remove_dir_all(entry.path()));
        }
        let ranks = &self.task.ranks;
        let mut pieces = Vec::new();
        for (index, input) in self.files.inputs.iter().enumerate() {
            let make = |path: &Path, file_mode| make(path, file_mode, &input.uri);
            let split = input.kind() == InputKind::Split;
            if split || input.joined {
                for rank in if split { &ranks[..] } else { &[0] } {
                    make(&self.layout.input(index, input, *rank), input.joined.then_some(0o644))?;
                }
            }
            if input.kind() == InputKind::Archive {
                make(&self.layout.unpacked(input), None)?;
            }
            let mut ends = HashMap::<u32, u64>::new();
            for (number, entry) in (0..).zip(&input.entries) {
                if split && ranks.binary_search(&entry.rank).is_err() {
                    continue;
                }
                let (path, mut start) = (self.layout.entry(index, input, entry), 0);
                if input.joined {
                    let end = ends.entry(entry.rank).or_default();
                    start = std::mem::replace(end, *end + entry.size);
                } else {
                    make(&path, (!entry.directory).then_some(entry.mode))?;
                }
                if entry.size > 0 {
                    let at = pb::ReadChunk { input: index as u32, entry: number, offset: 0 };
                    pieces.push(Piece { at, input, entry, path, start });
                }
            }
        }
        for output in &self.files.outputs {
            // It stays private if it is moved out of the job directory.
            let top = self.layout.outputs();
            let made = DirBuilder::new().recursive(true).mode(0o700).create(&top);
            made.map_err(|error| Stopped::at(&output.uri, unwritable(&top, &error)))?;
            for rank in files::results(output, ranks.iter().copied()) {
                make(&self.layout.output(output, rank), None, &output.uri)?;
            }
        }
        Ok(pieces)
    }

    fn check_room(&self, pieces: &[Piece], total: u64) -> Result<(), Stopped> {
        let free = cache::free_bytes(self.layout.0).unwrap_or(u64::MAX);
        let largest = pieces.iter().max_by_key(|piece| piece.entry.size).filter(|_| free < total);
        let Some(largest) = largest else { return Ok(()) };
        let (total, free, dir) = (Size(total), Size(free), self.layout.0.with_file_name(""));
        let dir = dir.display();
        let cause = format!("the inputs take {total} and {dir} has {free} free; {MORE_ROOM}");
        Err(Stopped::at(&largest.uri(), cause))
    }

    /// Whether `source` held the right content.
    fn copy(&self, source: File, piece: &Piece) -> Result<bool, Stopped> {
        let mut source = source.take(piece.entry.size);
        let mut buffer = vec![0; piece.entry.size.min(CHUNK_BYTES as u64) as usize];
        let (mut hasher, mut offset) = (Hasher::default(), 0);
        while let Ok(count @ 1..) = source.read(&mut buffer) {
            piece.write(offset, &buffer[..count]).map_err(|it| Stopped::at(&piece.uri(), it))?;
            hasher.update(&buffer[..count]);
            self.meter.add(count as u64);
            offset += count as u64;
        }
        Ok(Some(hasher.finish()) == piece.digest())
    }

    fn download(&self, pieces: &[&Piece]) -> Result<(), Stopped> {
        let requests = pieces.iter().flat_map(|piece| {
            let request = |offset| file_request::Kind::Read(pb::ReadChunk { offset, ..piece.at });
            (0..piece.entry.size)
                .step_by(CHUNK_BYTES)
                .map(move |at| Ok(((*piece, at), request(at))))
        });
        let mut hasher = Hasher::default();
        self.exchange.run(requests, |(piece, offset), data| {
            let failed = |cause| Stopped::at(&piece.uri(), cause);
            let data = data.map_err(failed)?;
            piece.write(offset, &data).map_err(failed)?;
            hasher.update(&data);
            self.meter.add(data.len() as u64);
            let last = offset + CHUNK_BYTES as u64 >= piece.entry.size;
            if last && Some(std::mem::take(&mut hasher).finish()) != piece.digest() {
                let cause = "its checksum is wrong: it has changed since the job was submitted";
                return Err(failed(cause.to_owned()));
            }
            Ok(())
        })
    }

    fn unpack(&self) -> Result<(), Stopped> {
        let inputs = self.files.inputs.iter().enumerate();
        for (index, input) in inputs.filter(|(_, input)| input.kind() == InputKind::Archive) {
            let (file, into) = (self.layout.input(index, input, 0), self.layout.unpacked(input));
            archive::unpack(&file, &into).map_err(|error| match error.kind() {
                io::ErrorKind::StorageFull => Stopped::at(&input.uri, unwritable(&into, &error)),
                _ => Stopped::at(&input.uri, error),
            })?;
        }
        Ok(())
    }
}

/// A new, empty file of this mode, or else a directory.
fn make(path: &Path, file_mode: Option<u32>, uri: &str) -> Result<(), Stopped> {
    let made = match file_mode {
        None => fs::create_dir_all(path),
        Some(mode) => fs::create_dir_all(path.with_file_name("")).and_then(|()| {
            File::create_new(path)?.set_permissions(Permissions::from_mode(mode & 0o777 | 0o600))
        }),
    };
    made.map_err(|error| Stopped::at(uri, unwritable(path, &error)))
}
