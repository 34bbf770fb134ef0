//! Unpacks tar, gzipped tar and zip archives, and keeps their modes and links.
//!
//! A link may point anywhere, as those of a Python environment do, but nothing is written through
//! one that leads out of the directory. Set-id bits and owners are dropped.

use std::error::Error;
use std::ffi::OsStr;
use std::fs::{self, File, Permissions};
use std::io::{self, BufRead, BufReader, Read};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Component, Path, PathBuf};

use flate2::bufread::MultiGzDecoder;

const MAX_LINK_BYTES: u64 = 4096;

/// Unpacks an archive into `dir`, which must exist. The archive's first bytes tell its format.
pub fn unpack(archive: &Path, dir: &Path) -> io::Result<()> {
    let dir = dir.canonicalize()?;
    let mut file = BufReader::with_capacity(64 << 10, File::open(archive)?);
    let start = file.fill_buf()?;
    // Know a tar by its header's checksum, since the oldest have no magic. An empty tar is all zeros.
    let is_tar = start.first_chunk::<512>().is_some_and(|block| {
        let mut header = tar::Header::from_byte_slice(block).clone();
        let given = header.cksum().ok();
        header.set_cksum();
        given == header.cksum().ok() || *block == [0; 512]
    });
    match start {
        _ if is_tar => untar(file, &dir),
        [0x1f, 0x8b, ..] => untar(MultiGzDecoder::new(file), &dir),
        [b'P', b'K', ..] => unzip(file, &dir),
        _ => Err(io::Error::other("it is not a tar, tar.gz or zip archive; use --file for others")),
    }
}

fn untar(source: impl Read, dir: &Path) -> io::Result<()> {
    let damaged = |error| io::Error::other(format!("it is damaged or holds no tar: {error}"));
    let mut archive = tar::Archive::new(source);
    let mut directories = Vec::new();
    let extract = |entry: &mut tar::Entry<_>| {
        let name = entry.path()?.into_owned();
        let extracted = prepare_path(dir, &name).and_then(|_| entry.unpack_in(dir));
        extracted.map(drop).map_err(|error| entry_error(&name, &error))
    };
    for entry in archive.entries()? {
        let mut entry = entry.map_err(damaged)?;
        match entry.header().entry_type() {
            tar::EntryType::Directory => directories.push(entry),
            tar::EntryType::Char | tar::EntryType::Block | tar::EntryType::Fifo => {}
            _ => extract(&mut entry)?,
        }
    }
    // Directories come last, and the deepest first, since a directory's mode may forbid writing to it.
    directories.sort_by(|a, b| b.path_bytes().cmp(&a.path_bytes()));
    directories.iter_mut().try_for_each(extract)?;
    drop(directories);
    // Read to the very end, where gzip has its checksum.
    io::copy(&mut archive.into_inner(), &mut io::sink()).map(drop).map_err(damaged)
}

fn unzip(source: BufReader<File>, dir: &Path) -> io::Result<()> {
    let mut archive = zip::ZipArchive::new(source)?;
    for index in 0..archive.len() {
        let mut entry = archive.by_index(index)?;
        let name = PathBuf::from(OsStr::from_bytes(entry.name_raw()));
        let mut extract = || {
            let path = prepare_path(dir, &name)?;
            if entry.is_dir() {
                return fs::create_dir_all(path);
            }
            // Replacing a link must not follow it.
            let _ = fs::remove_file(&path);
            if entry.is_symlink() {
                let mut target = Vec::new();
                entry.by_ref().take(MAX_LINK_BYTES).read_to_end(&mut target)?;
                return symlink(OsStr::from_bytes(&target), path);
            }
            let mut file = File::create_new(path)?;
            io::copy(&mut entry, &mut file)?;
            let mode = entry.unix_mode().map(|mode| mode & 0o777).filter(|mode| *mode != 0);
            file.set_permissions(Permissions::from_mode(mode.unwrap_or(0o644)))
        };
        extract().map_err(|error| entry_error(&name, &error))?;
    }
    Ok(())
}

/// Makes the parents of an entry, and returns its path. Fails if a parent lies outside `dir`.
pub fn prepare_path(dir: &Path, name: &Path) -> io::Result<PathBuf> {
    let outside = || io::Error::other("it would land outside the archive's directory");
    let mut path = dir.to_owned();
    for part in name.components() {
        match part {
            Component::Normal(part) => {
                match fs::symlink_metadata(&path) {
                    Ok(found) if found.is_symlink() => path = path.canonicalize()?,
                    Ok(_) => {}
                    Err(_) => fs::create_dir(&path)?,
                }
                if !path.starts_with(dir) {
                    return Err(outside());
                }
                path.push(part);
            }
            Component::ParentDir => return Err(outside()),
            Component::RootDir | Component::CurDir | Component::Prefix(_) => {}
        }
    }
    Ok(path)
}

/// Names the entry in an error, with its root cause. The tar library wraps that in other errors.
fn entry_error(name: &Path, error: &io::Error) -> io::Error {
    let chain = std::iter::successors(Some(error as &dyn Error), |error| (*error).source());
    let cause = chain.last().map(ToString::to_string).unwrap_or_default();
    io::Error::new(error.kind(), format!("cannot unpack {name:?}: {cause}"))
}

#[cfg(test)]
mod tests {
    use std::io::{Cursor, Write};

    use proptest::collection::vec;
    use proptest::prelude::*;
    use proptest::sample::select;
    use proptest::test_runner::RngSeed;
    use tar::EntryType::{self, Directory, Link, Regular, Symlink};

    use super::*;

    type Entries<'a> = [(EntryType, &'a str, &'a str)];

    fn tar_of(entries: &Entries) -> Vec<u8> {
        let mut archive = tar::Builder::new(Vec::new());
        for (kind, name, target) in entries {
            let mut header = tar::Header::new_gnu();
            header.as_old_mut().name[..name.len()].copy_from_slice(name.as_bytes());
            header.set_link_name_literal(target).unwrap();
            header.set_entry_type(*kind);
            header.set_mode(0o711);
            header.set_size(0);
            header.set_cksum();
            archive.append(&header, io::empty()).unwrap();
        }
        archive.into_inner().unwrap()
    }

    fn zip_of(entries: &Entries) -> Vec<u8> {
        let mut archive = zip::ZipWriter::new(Cursor::new(Vec::new()));
        let options = zip::write::SimpleFileOptions::default().unix_permissions(0o711);
        for (kind, name, target) in entries {
            // The writer refuses a name that it has had.
            let _ = match kind {
                Directory => archive.add_directory(*name, options),
                Symlink => archive.add_symlink(*name, *target, options),
                _ => archive.start_file(*name, options),
            };
        }
        archive.finish().unwrap().into_inner()
    }

    /// Unpacks beside a file of someone else's, and checks that nothing out there has changed.
    fn unpack_beside(archive: &[u8]) -> io::Result<()> {
        let top = tempfile::tempdir().unwrap();
        let [file, job, other] = ["archive", "a/b/job", "a/b/other"].map(|it| top.path().join(it));
        fs::create_dir_all(&job).unwrap();
        fs::write(&file, archive).unwrap();
        fs::write(&other, "kept").unwrap();
        let outside = || {
            let modes =
                [&other, &top.path().join("a/b")].map(|it| it.metadata().unwrap().permissions());
            let counts = ["", "a", "a/b"].map(|it| top.path().join(it).read_dir().unwrap().count());
            (modes, counts, fs::read(&other).unwrap())
        };
        let (before, outcome) = (outside(), unpack(&file, &job));
        assert_eq!(outside(), before);
        outcome
    }

    #[test]
    fn an_entry_that_leads_out_is_named() {
        let through_link = [(Symlink, "up", ".."), (Regular, "up/other", "")];
        for entries in [&through_link[..], &[(Regular, "../other", "")]] {
            for archive in [tar_of(entries), zip_of(entries)] {
                let error = unpack_beside(&archive).unwrap_err().to_string();
                assert!(error.contains("/other\": it would land outside"), "{error}");
            }
        }
    }

    #[test]
    fn what_is_no_whole_archive_is_refused() {
        let mut gzip = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
        gzip.write_all(&tar_of(&[(Regular, "a", "")])).unwrap();
        let gzip = gzip.finish().unwrap();
        unpack_beside(&gzip).unwrap();
        for bad in [&gzip[..gzip.len() - 3], b"", b"PK", &[b'x'; 2000]] {
            assert!(unpack_beside(bad).is_err(), "{bad:?}");
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn no_archive_changes_anything_outside(entries in vec((
            select(&[Regular, Directory, Symlink, Symlink, Link][..]),
            select(&["x", "y", "x/y", "x/other", "x/new/z", "./y/", "/x", "y/../../new"][..]),
            select(&["..", "../other", "../new", "x", "y/other", "."][..]),
        ), 1..6)) {
            let _ = unpack_beside(&tar_of(&entries));
            let _ = unpack_beside(&zip_of(&entries));
        }
    }
}
