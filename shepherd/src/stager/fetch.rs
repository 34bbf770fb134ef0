//! Puts a share's inputs in its job directory, and makes the directories for its outputs.
//!
//! Archives come after everything else is in place, and no file is opened through a link. So nothing of
//! ours is written through a link that one of them brought.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::fs::{self, DirBuilder, File, Permissions};
use std::io::{self, Read, Seek, SeekFrom};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{DirBuilderExt, PermissionsExt};
use std::path::Path;
use std::rc::Rc;

use mpictl_common::files::{self, CHUNK_BYTES, Digest, Hasher};
use mpictl_common::units::Size;
use mpictl_proto::v1::{self as pb, InputKind};

use super::cache::{self, Cache, Lookup};
use super::input_file::InputFile;
use super::unpacked::{self, Origin};
use super::{StepError, StepRunner, archive, parse_uri};

const DISK_FULL_REMEDY: &str = "free some space, or set TMPDIR for the agent";

/// Describes a failed write, with a remedy if the disk is full.
pub(super) fn unwritable(path: &Path, error: &io::Error) -> String {
    let full = matches!(error.kind(), io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded);
    let remedy = if full { format!("; {DISK_FULL_REMEDY}") } else { String::new() };
    format!("cannot write {}: {error}{remedy}", path.display())
}

impl StepRunner<'_> {
    /// Fills the job directory with this share's inputs.
    pub(super) fn fetch(&self) -> Result<(), StepError> {
        // Refuse now a destination that this node could not write to after the ranks have run.
        self.files.outputs.iter().try_for_each(|output| parse_uri(&output.uri).map(drop))?;
        let mut files = self.create_empty_files()?;
        let total = files.iter().map(|file| file.entry.size).sum();
        self.check_room(&files, total)?;
        self.progress.start(total);

        // The shepherd starts us in the directory of the user's cache.
        let limit = self.task.cache_bytes;
        let cache = (limit > 0).then_some(Cache { dir: Path::new("."), limit });
        let is_archive =
            |index: u32| self.files.inputs[index as usize].kind() == InputKind::Archive;
        let archives: Vec<_> =
            files.extract_if(.., |file| is_archive(file.request.input)).collect();
        let mut downloaded = self.fill(&files, cache.as_ref())?;
        for index in (0..self.files.inputs.len() as u32).filter(|index| is_archive(*index)) {
            // An empty archive has no file to fill.
            let file = archives.iter().find(|file| file.request.input == index);
            downloaded.extend(self.place_archive(index, file, cache.as_ref())?);
        }
        if let Some(cache) = cache {
            let _ = cache.keep(downloaded.iter().filter_map(|file| {
                let InputFile { path, start, entry, .. } = file;
                Some(cache::Source {
                    digest: file.digest()?,
                    path,
                    start: *start,
                    size: entry.size,
                })
            }));
        }
        let _ = mpictl_storage::remove_tree(&self.layout.archives());
        Ok(())
    }

    /// Fills files from wherever their content is. Returns those that the cache could keep.
    fn fill<'a>(
        &self,
        files: &'a [InputFile<'a>],
        cache: Option<&Cache>,
    ) -> Result<Vec<&'a InputFile<'a>>, StepError> {
        let downloaded = self.fill_by_digest(files, cache)?;
        files
            .iter()
            .filter(|file| file.digest().is_none())
            .try_for_each(|it| self.fill_from_storage(it))?;
        Ok(downloaded)
    }

    /// Fills the files that have a digest, from the cache or else from the coordinator. Content that
    /// several files share is downloaded once. Returns the files that the cache lacked.
    fn fill_by_digest<'a>(
        &self,
        files: &'a [InputFile<'a>],
        cache: Option<&Cache>,
    ) -> Result<Vec<&'a InputFile<'a>>, StepError> {
        let (mut firsts, mut missing, mut repeats) = (HashMap::new(), Vec::new(), Vec::new());
        for file in files {
            let Some(digest) = file.digest() else { continue };
            if let Some(first) = firsts.get(&digest) {
                repeats.push((*first, file));
                continue;
            }
            firsts.insert(digest, file);
            let cached = cache.and_then(|cache| cache.get(digest));
            if !cached.map_or(Ok(false), |source| self.copy(source, file))? {
                if let Some(cache) = cache {
                    cache.forget(digest);
                }
                missing.push(file);
            }
        }
        self.download(&missing)?;
        for (first, file) in repeats {
            let seek = |mut source: File| source.seek(SeekFrom::Start(first.start)).map(|_| source);
            let source = File::open(&first.path).and_then(seek);
            if !source.map_or(Ok(false), |source| self.copy(source, file))? {
                self.download(&[file])?;
            }
        }
        Ok(missing)
    }

    /// Fills a file from a storage that this node reads itself.
    fn fill_from_storage(&self, file: &InputFile) -> Result<(), StepError> {
        let uri = file.source.join(Path::new(OsStr::from_bytes(&file.entry.path)));
        if !uri.is_reached_by_nodes() {
            return Err(StepError::at(&uri, "it is on the submitting host, but has no checksum"));
        }
        let (range, size) = files::extent(file.entry);
        let (open, first) = (file.open().map_err(|cause| StepError::at(&uri, cause))?, range.start);
        let mut sink = |offset, data: &[u8]| {
            self.progress.add(data.len() as u64);
            file.write_to(&open, offset - first, data)
        };
        let read = self.storages.of(&uri).read(&uri, range, Some(size), &mut sink);
        read.map_err(|error| StepError::at(&uri, error))
    }

    /// Makes every directory, and every file with no content. Returns the files that need filling.
    fn create_empty_files(&self) -> Result<Vec<InputFile<'_>>, StepError> {
        // Remove what an earlier try at this step has left.
        for entry in fs::read_dir(self.layout.0).into_iter().flatten().flatten() {
            let _ = mpictl_storage::remove_tree(&entry.path());
        }
        let ranks = &self.task.ranks;
        let mut files = Vec::new();
        for (index, input) in self.files.inputs.iter().enumerate() {
            let make = |path: &Path, file_mode| make(path, file_mode, &input.uri);
            let source = Rc::new(parse_uri(&input.uri)?);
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
                    let request = pb::ReadChunk { input: index as u32, entry: number, offset: 0 };
                    files.push(InputFile {
                        request,
                        source: Rc::clone(&source),
                        entry,
                        path,
                        start,
                    });
                }
            }
        }
        for output in &self.files.outputs {
            // The mode keeps results private if a failed upload moves them out of the job directory.
            let top = self.layout.outputs();
            let made = DirBuilder::new().recursive(true).mode(0o700).create(&top);
            made.map_err(|error| StepError::at(&output.uri, unwritable(&top, &error)))?;
            for rank in files::results(output, ranks.iter().copied()) {
                make(&self.layout.output(output, rank), None, &output.uri)?;
            }
        }
        Ok(files)
    }

    /// Fails if the disk cannot hold `total` bytes, and names the largest file.
    fn check_room(&self, files: &[InputFile], total: u64) -> Result<(), StepError> {
        let free = cache::free_bytes(self.layout.0).unwrap_or(u64::MAX);
        let largest = files.iter().max_by_key(|file| file.entry.size).filter(|_| free < total);
        let Some(largest) = largest else { return Ok(()) };
        let (total, free, dir) = (Size(total), Size(free), self.layout.0.with_file_name(""));
        let dir = dir.display();
        let cause =
            format!("the inputs take {total} and {dir} has {free} free; {DISK_FULL_REMEDY}");
        Err(StepError::at(largest.uri(), cause))
    }

    /// Fills a file from `source`, and tells whether that held the right content.
    fn copy(&self, source: File, file: &InputFile) -> Result<bool, StepError> {
        let mut source = source.take(file.entry.size);
        let mut buffer = vec![0; file.entry.size.min(CHUNK_BYTES as u64) as usize];
        let (mut hasher, mut offset) = (Hasher::default(), 0);
        while let Ok(count @ 1..) = source.read(&mut buffer) {
            file.write(offset, &buffer[..count]).map_err(|it| StepError::at(file.uri(), it))?;
            hasher.update(&buffer[..count]);
            self.progress.add(count as u64);
            offset += count as u64;
        }
        Ok(Some(hasher.finish()) == file.digest())
    }

    /// Puts what an archive holds in the job directory. It copies that from where this host has it
    /// unpacked, or else fetches and unpacks the archive. Returns the archive if the cache could keep it.
    fn place_archive<'a>(
        &self,
        index: u32,
        file: Option<&'a InputFile<'a>>,
        cache: Option<&Cache>,
    ) -> Result<Vec<&'a InputFile<'a>>, StepError> {
        let input = &self.files.inputs[index as usize];
        let into = self.layout.unpacked(input);
        let failed = |error: io::Error| match error.kind() {
            io::ErrorKind::StorageFull => StepError::at(&input.uri, unwritable(&into, &error)),
            _ => StepError::at(&input.uri, error),
        };
        let target = into.canonicalize().map_err(failed)?;
        let provided =
            self.task.unpacked_archives.get(&index).map(|it| Path::new(OsStr::from_bytes(it)));
        // No cache is depended on, so any failure of one leads to the archive itself.
        let lookup = match provided.map(|tree| unpacked::copy(tree, Origin::Provider, &target)) {
            Some(Ok(())) => Some(Lookup::Copied),
            _ => cache
                .zip(file)
                .and_then(|(it, file)| it.copy_unpacked(self.cache_key(file)?, &target).ok()),
        };
        let vacancy = match lookup {
            Some(Lookup::Copied) => {
                self.progress.add(file.map_or(0, |file| file.entry.size));
                return Ok(Vec::new());
            }
            Some(Lookup::Missing(vacancy)) => Some(vacancy),
            None => None,
        };
        let downloaded = self.fill(file.map_or(&[], std::slice::from_ref), cache)?;
        let archive = self.layout.input(index as usize, input, 0);
        if let Some((cache, vacancy)) = cache.zip(vacancy) {
            let (scratch, tree) =
                (archive.with_extension("d"), archive.with_extension("d").join("files"));
            let kept = fs::create_dir(&scratch)
                .and_then(|()| fs::create_dir(&tree))
                .and_then(|()| archive::unpack(&archive, &tree))
                // This changes the directory around the tree, after which the tree can be copied.
                .and_then(|()| fs::create_dir(scratch.join("unpacked")))
                .and_then(|()| match cache.keep_unpacked(vacancy, &tree, &target) {
                    Ok(()) => Ok(Vec::new()),
                    Err(_) => {
                        unpacked::copy(&tree, Origin::Own, &target).map(|()| downloaded.clone())
                    }
                });
            let _ = mpictl_storage::remove_tree(&scratch);
            if let Ok(to_cache) = kept {
                return Ok(to_cache);
            }
        }
        archive::unpack(&archive, &into).map_err(failed)?;
        Ok(downloaded)
    }

    /// Names an archive's content: by its checksum, or else by its URI and its version there.
    fn cache_key(&self, archive: &InputFile) -> Option<Digest> {
        archive.digest().or_else(|| {
            let found = self.storages.of(&archive.source).stat(&archive.source).ok()?;
            let name = format!("{}\0{}\0{}", archive.source, found.size, found.version);
            Digest::of(name.as_bytes(), drop).ok().filter(|_| found.size == archive.entry.size)
        })
    }
}

/// Makes a new, empty file with `file_mode`, or a directory if there is no mode.
pub(super) fn make(path: &Path, file_mode: Option<u32>, uri: &str) -> Result<(), StepError> {
    let made = match file_mode {
        None => fs::create_dir_all(path),
        Some(mode) => fs::create_dir_all(path.with_file_name("")).and_then(|()| {
            File::create_new(path)?.set_permissions(Permissions::from_mode(mode & 0o777 | 0o600))
        }),
    };
    made.map_err(|error| StepError::at(uri, unwritable(path, &error)))
}
