//! Takes a share's outputs to their destinations, in the steps upload, commit and confirm. If the
//! attempt fails before the last, one share discards the results of all.
//!
//! A destination that nodes reach is written through its storage. A destination on the submitting
//! host is sent to the client in parcels, and the client writes it.

use std::fs::File;
use std::io::{self, Read};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use bytes::Bytes;
use mpictl_common::files::{self, CHUNK_BYTES};
use mpictl_common::ids::AttemptId;
use mpictl_proto::v1::{self as pb, ParcelKind, file_request};
use mpictl_storage::tree::{self, Names, within};
use mpictl_storage::{Draft, Entry, ErrorKind, UndoError, Uri};

use super::{ProgressReporter, StepError, StepRunner, parse_uri};

/// The most files and directories that one node may write to one result.
const MAX_RESULT_ENTRIES: usize = 200_000;

/// This share's part of one result.
struct ResultPart {
    /// The index of the output in the job's specification.
    output: u32,
    /// The rank that owns the result, or `None` if all ranks share it.
    rank: Option<u32>,
    /// The directory that the ranks wrote to.
    dir: PathBuf,
    draft: Draft,
}

impl ResultPart {
    fn destination(&self) -> &Uri {
        &self.draft.destination
    }

    /// Returns the URI that an entry will have once the result is committed.
    fn uri(&self, entry: &Entry) -> Uri {
        self.destination().join(&entry.path)
    }

    fn parcel(&self, kind: ParcelKind) -> pb::Parcel {
        pb::Parcel { output: self.output, rank: self.rank, kind: kind.into(), ..Default::default() }
    }

    /// Makes the parcel for a directory, or for the chunk of a file that starts at `offset`.
    fn read_parcel(&self, entry: &Entry, offset: u64) -> Result<pb::Parcel, StepError> {
        let mut data = vec![0; (entry.size - offset).min(CHUNK_BYTES as u64) as usize];
        if !entry.directory {
            let file = File::open(within(&self.dir, &entry.path));
            let read = file.and_then(|file| file.read_exact_at(&mut data, offset));
            read.map_err(|error| StepError::at(self.uri(entry), error))?;
        }
        let kind = if entry.directory { ParcelKind::Directory } else { ParcelKind::Data };
        let path = Bytes::copy_from_slice(entry.path.as_os_str().as_bytes());
        Ok(pb::Parcel { path, mode: entry.mode, offset, data: data.into(), ..self.parcel(kind) })
    }
}

impl From<UndoError> for StepError {
    fn from(error: UndoError) -> Self {
        Self::Failed(error.to_string())
    }
}

/// Reads a file, and counts what it has read as progress.
struct CountingReader<'a>(File, &'a ProgressReporter<'a>);

impl Read for CountingReader<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.0.read(buffer).inspect(|count| self.1.add(*count as u64))
    }
}

impl StepRunner<'_> {
    /// Writes this share's outputs to the drafts of their results.
    pub(super) fn upload(&self) -> Result<(), StepError> {
        // An earlier attempt may have had no node left to undo it.
        if self.is_committer() && self.id.attempt > 1 {
            self.undo_up_to(self.id.attempt - 1)?;
        }
        let parts = self.parts()?;
        let listings: Vec<_> =
            parts.iter().map(|part| self.list(part)).collect::<Result<_, _>>()?;
        self.progress.start(listings.iter().flatten().map(|entry| entry.size).sum());
        for (part, entries) in parts.iter().zip(&listings) {
            if part.destination().is_reached_by_nodes() {
                self.write_to_storage(part, entries)?;
            } else {
                self.send_to_client(entries.iter().flat_map(|entry| {
                    let offsets = (0..entry.size.max(1)).step_by(CHUNK_BYTES);
                    offsets.map(|offset| Ok((part.uri(entry), part.read_parcel(entry, offset)?)))
                }))?;
            }
        }
        Ok(())
    }

    /// Gives this share's results their names.
    pub(super) fn commit(&self) -> Result<(), StepError> {
        for part in self.own_parts()? {
            if self.task.salvage.is_some() {
                self.mark_as_partial(&part)?;
            }
            let destination = part.destination();
            if destination.is_reached_by_nodes() {
                let committed = self.storages.of(destination).commit(&part.draft);
                committed.map_err(|error| StepError::at(destination, error))?;
            } else {
                let parcel = (destination.clone(), part.parcel(ParcelKind::Commit));
                self.send_to_client(std::iter::once(Ok(parcel)))?;
            }
        }
        Ok(())
    }

    /// Makes this share's commits final. The client does the same for its own.
    pub(super) fn confirm(&self) -> Result<(), StepError> {
        let drafts = self.own_parts()?.map(|part| part.draft);
        let drafts: Vec<_> = drafts.filter(|it| it.destination.is_reached_by_nodes()).collect();
        Ok(self.storages.discard_all(&drafts)?)
    }

    /// Removes the results that any share has written itself. The client removes its own.
    pub(super) fn discard(&self) -> Result<(), StepError> {
        self.undo_up_to(self.id.attempt)
    }

    /// Removes what this job's attempts up to `last` have in the storages that nodes reach.
    fn undo_up_to(&self, last: u32) -> Result<(), StepError> {
        let all = files::destinations(&self.files.outputs, self.task.size);
        let mut all: Vec<_> = all.map(|text| parse_uri(&text)).collect::<Result<_, _>>()?;
        all.retain(Uri::is_reached_by_nodes);
        let is_undone = |id: AttemptId| id.job == self.id.job && id.attempt <= last;
        Ok(self.storages.undo(&self.storages.unfinished(&all, is_undone)?)?)
    }

    /// Lists the results that this share commits: those of its ranks, and for the committer also
    /// those that all shares have written to.
    fn own_parts(&self) -> Result<impl Iterator<Item = ResultPart>, StepError> {
        Ok(self.parts()?.into_iter().filter(|part| part.rank.is_some() || self.is_committer()))
    }

    /// Tells whether this share commits the results that all shares write to.
    fn is_committer(&self) -> bool {
        self.task.share == self.task.salvage.map_or(self.task.committer, |it| it.committer)
    }

    /// Adds the file that marks a result as partial, unless the result has one.
    fn mark_as_partial(&self, part: &ResultPart) -> Result<(), StepError> {
        let marker = Entry { path: files::PARTIAL_MARKER.into(), mode: 0o644, ..Entry::default() };
        if !part.destination().is_reached_by_nodes() {
            let (path, mode) = (files::PARTIAL_MARKER.into(), marker.mode);
            let parcel = pb::Parcel { path, mode, ..part.parcel(ParcelKind::Data) };
            return self.send_to_client(std::iter::once(Ok((part.uri(&marker), parcel))));
        }
        let storage = self.storages.of(part.destination());
        match storage.write(&part.draft, &marker, &|| Ok(Box::new(io::empty()))) {
            Err(error) if error.kind() != ErrorKind::AlreadyExists => {
                Err(StepError::at(part.uri(&marker), error))
            }
            _ => Ok(()),
        }
    }

    /// Lists this share's parts of all results. Those for the submitting host come first, because
    /// only they can be cut off, which makes the whole step start again.
    fn parts(&self) -> Result<Vec<ResultPart>, StepError> {
        let mut parts = Vec::new();
        for (index, output) in (0..).zip(&self.files.outputs) {
            for rank in files::results(output, self.task.ranks.iter().copied()) {
                let destination = parse_uri(&files::destination(output, rank))?;
                let draft = Draft { destination, attempt: self.id };
                let dir = self.layout.output(output, rank);
                parts.push(ResultPart { output: index, rank, dir, draft });
            }
        }
        parts.sort_by_key(|part| part.destination().is_reached_by_nodes());
        Ok(parts)
    }

    /// Lists what the ranks have written for a part.
    fn list(&self, part: &ResultPart) -> Result<Vec<Entry>, StepError> {
        let dir = Uri::local(&part.dir);
        let listed = tree::list(self.storages.of(&dir), &dir, MAX_RESULT_ENTRIES, Names::All);
        let mut entries = listed.map_err(|error| {
            let cause =
                format!("cannot read {:?}: {}", within(&part.dir, &error.path), error.cause);
            StepError::at(part.destination(), cause)
        })?;
        entries.retain(|entry| {
            self.task.salvage.is_none() || entry.path != Path::new(files::SUCCESS_MARKER)
        });
        if entries.len() > MAX_RESULT_ENTRIES {
            let cause = format!("a node may write at most {MAX_RESULT_ENTRIES} files to it");
            return Err(StepError::at(part.destination(), cause));
        }
        Ok(entries)
    }

    /// Sends parcels and waits for their receipts. Each has the URI that an error about it names.
    fn send_to_client(
        &self,
        parcels: impl Iterator<Item = Result<(Uri, pb::Parcel), StepError>>,
    ) -> Result<(), StepError> {
        let request = |(uri, parcel): (Uri, pb::Parcel)| {
            ((uri, parcel.data.len() as u64), file_request::Kind::Parcel(parcel))
        };
        self.exchange.run(parcels.map(|parcel| parcel.map(request)), |(uri, size), receipt| {
            self.progress.add(size);
            receipt.map(drop).map_err(|cause| StepError::at(uri, cause))
        })
    }

    fn write_to_storage(&self, part: &ResultPart, entries: &[Entry]) -> Result<(), StepError> {
        let storage = self.storages.of(part.destination());
        storage.begin(&part.draft).map_err(|error| StepError::at(part.destination(), error))?;
        for entry in entries {
            let written = if entry.directory {
                storage.create_dir(&part.draft, &entry.path)
            } else {
                storage.write(&part.draft, entry, &|| {
                    let file = File::open(within(&part.dir, &entry.path))?;
                    Ok(Box::new(CountingReader(file, &self.progress)))
                })
            };
            written.map_err(|error| match error.kind() {
                ErrorKind::AlreadyExists => StepError::at(part.uri(entry), files::COLLISION),
                _ => StepError::at(part.uri(entry), error),
            })?;
        }
        Ok(())
    }
}
