//! The tests that every [`Storage`] must pass. They use only the trait.
//!
//! To run them on a storage, include this file as a module and define a function `fixture` in the
//! parent module. It returns a [`Fixture`] for each test, or `None` to skip the test.

use std::ops::Range;
use std::path::Path;
use std::time::Duration;

use mpictl_common::ids::{AttemptId, JobId};
use mpictl_storage::tree::{self, Names};
use mpictl_storage::{Draft, Entry, Error, ErrorKind, Storage, Storages, Uri};

use super::fixture;

/// A directory for one test, and the storages of one process.
pub struct Fixture {
    root: Uri,
    storages: Storages,
    _cleanup: Box<dyn std::any::Any>,
}

impl Fixture {
    /// Takes a directory that is empty or does not exist yet. `cleanup` is dropped after the test.
    pub fn new(root: Uri, cleanup: impl std::any::Any) -> Self {
        let storages = Storages::new(Duration::from_secs(30));
        Self { root, storages, _cleanup: Box::new(cleanup) }
    }

    /// Returns what another process would have: the same directory, and no shared memory.
    fn other_process(&self) -> Self {
        Self::new(self.root.clone(), ())
    }

    fn storage(&self) -> &dyn Storage {
        self.storages.of(&self.root)
    }

    fn uri(&self, path: &str) -> Uri {
        self.root.join(path.as_ref())
    }

    fn draft(&self, path: &str, attempt: u32) -> Draft {
        let attempt = AttemptId { job: JobId::from_bits(1), attempt };
        Draft { destination: self.uri(path), attempt }
    }

    fn write(&self, draft: &Draft, path: &str, content: &[u8]) -> Result<(), Error> {
        let size = content.len() as u64;
        let file = Entry { path: path.into(), directory: false, size, mode: 0o600 };
        self.storage().write(draft, &file, &|| Ok(Box::new(content)))
    }

    /// Begins a draft and writes these files in it. Each holds its own path.
    fn begin_with(&self, path: &str, attempt: u32, files: &[&str]) -> Draft {
        let draft = self.draft(path, attempt);
        self.storage().begin(&draft).unwrap();
        for file in files {
            self.write(&draft, file, file.as_bytes()).unwrap();
        }
        draft
    }

    fn commit_with(&self, path: &str, files: &[&str]) {
        self.storage().commit(&self.begin_with(path, 1, files)).unwrap();
    }

    /// Reads a range, and checks that its pieces come in order with the right offsets.
    fn read(&self, path: &str, range: Range<u64>, size: Option<u64>) -> Result<Vec<u8>, Error> {
        let (start, mut content) = (range.start, Vec::new());
        self.storage().read(&self.uri(path), range, size, &mut |offset, piece| {
            assert_eq!(offset, start + content.len() as u64);
            content.extend_from_slice(piece);
            Ok(())
        })?;
        Ok(content)
    }

    /// Lists the files at all depths beneath `path`, but not a storage's marker of a whole result.
    fn files(&self, path: &str, names: Names) -> Vec<String> {
        let all = match tree::list(self.storage(), &self.uri(path), 100, names) {
            Err(error) if error.cause.kind() == ErrorKind::NotFound => Vec::new(),
            listed => listed.unwrap(),
        };
        let files = all.into_iter().filter(|it| !it.directory && !it.path.ends_with("_SUCCESS"));
        files.map(|file| file.path.to_str().unwrap().to_owned()).collect()
    }
}

#[test]
fn what_is_missing_is_not_found() {
    let Some(fixture) = fixture() else { return };
    let missing = fixture.storage().stat(&fixture.uri("absent"));
    assert_eq!(missing.unwrap_err().kind(), ErrorKind::NotFound);
    assert_eq!(fixture.read("absent", 0..1, None).unwrap_err().kind(), ErrorKind::NotFound);
}

#[test]
fn a_listing_is_in_order_of_path_and_can_leave_out_what_is_not_data() {
    let Some(fixture) = fixture() else { return };
    fixture.commit_with("in", &["b", "a b/%20", "_logs/x", ".crc", "a b/_y"]);
    assert_eq!(fixture.files("in", Names::All), [".crc", "_logs/x", "a b/%20", "a b/_y", "b"]);

    let list = |path| tree::list(fixture.storage(), &fixture.uri(path), 100, Names::Data).unwrap();
    let describe = |it: Entry| (it.path.to_str().unwrap().to_owned(), it.directory, it.size);
    let expected = [("", true, 0), ("a b", true, 0), ("a b/%20", false, 7), ("b", false, 1)];
    let listed: Vec<_> = list("in").into_iter().map(describe).collect();
    assert_eq!(listed, expected.map(|(path, directory, size)| (path.to_owned(), directory, size)));
    let one: Vec<_> = list("in/b").into_iter().map(describe).collect();
    assert_eq!(one, [(String::new(), false, 1)]);
}

#[test]
fn a_listing_stops_at_its_limit_and_counts_only_wanted_names() {
    let Some(fixture) = fixture() else { return };
    fixture.commit_with("in", &[".a", "_b", "c", "d", "e"]);
    let (storage, dir) = (fixture.storage(), fixture.uri("in"));
    assert_eq!(storage.list(&dir, 2, &|_| true).unwrap().len(), 2);
    assert!(tree::list(storage, &dir, 3, Names::Data).unwrap().len() > 3);
    assert_eq!(tree::list(storage, &dir, 4, Names::Data).unwrap().len(), 4);
}

#[test]
fn a_read_gives_exactly_its_range() {
    // This is more than any storage reads at once.
    const SIZE: u64 = (9 << 20) + 3;
    let Some(fixture) = fixture() else { return };
    let content: Vec<u8> = (0..SIZE).map(|offset| (offset % 251) as u8).collect();
    let draft = fixture.begin_with("in", 1, &[]);
    fixture.write(&draft, "large", &content).unwrap();
    fixture.write(&draft, "empty", b"").unwrap();
    fixture.storage().commit(&draft).unwrap();

    for range in
        [0..u64::MAX, 5..SIZE - 7, 1000..1001, 7..7, SIZE - 2..SIZE + 9, SIZE + 1..SIZE + 2]
    {
        let expected = &content[range.start.min(SIZE) as usize..range.end.min(SIZE) as usize];
        assert!(
            fixture.read("in/large", range.clone(), Some(SIZE)).unwrap() == expected,
            "{range:?}"
        );
    }
    assert_eq!(fixture.read("in/empty", 0..u64::MAX, None).unwrap(), b"");
}

#[test]
fn a_read_fails_if_the_size_has_changed_or_its_sink_fails() {
    let Some(fixture) = fixture() else { return };
    fixture.commit_with("in", &["four"]);
    let changed = fixture.read("in/four", 0..2, Some(5)).unwrap_err().to_string();
    assert!(changed.contains("has changed"), "{changed}");
    let full = &mut |_, _: &[u8]| Err("no room".to_owned());
    let refused = fixture.storage().read(&fixture.uri("in/four"), 0..4, None, full);
    assert_eq!(refused.unwrap_err().to_string(), "no room");
}

#[test]
fn a_destination_is_checked_without_a_trace() {
    let Some(fixture) = fixture() else { return };
    fixture.commit_with("there", &["f"]);
    let check = |path| fixture.storage().check_destination(&fixture.uri(path));
    assert_eq!(check("there").unwrap_err().kind(), ErrorKind::AlreadyExists);
    check("new").unwrap();
    check("new/deep/out").unwrap();
    let left = fixture.storage().list(&fixture.root, 100, &|_| true).unwrap();
    assert_eq!(left.iter().map(|it| &it.path).collect::<Vec<_>>(), [Path::new("there")]);
}

#[test]
fn a_result_of_several_writers_appears_only_when_another_process_commits_it() {
    let Some(fixture) = fixture() else { return };
    for file in ["d/0", "d/1"] {
        let writer = fixture.other_process();
        let draft = writer.begin_with("new/out", 1, &[file]);
        writer.storage().create_dir(&draft, "d".as_ref()).unwrap();
    }
    assert!(fixture.files("", Names::Data).is_empty());
    fixture.storage().check_destination(&fixture.uri("new/out")).unwrap();

    fixture.storage().commit(&fixture.draft("new/out", 1)).unwrap();
    assert_eq!(fixture.files("", Names::All), ["new/out/d/0", "new/out/d/1"]);
    assert_eq!(fixture.read("new/out/d/1", 0..9, None).unwrap(), b"d/1");
}

#[test]
fn a_result_may_be_an_empty_directory_or_one_file() {
    let Some(fixture) = fixture() else { return };
    let draft = fixture.begin_with("empty", 1, &[]);
    fixture.storage().create_dir(&draft, "".as_ref()).unwrap();
    fixture.storage().commit(&draft).unwrap();
    assert!(fixture.storage().stat(&draft.destination).unwrap().directory);

    fixture.commit_with("file", &[""]);
    fixture.storage().discard(&fixture.begin_with("dropped", 1, &[""])).unwrap();
    assert_eq!(fixture.files("", Names::All), ["file"]);
}

#[test]
fn two_writers_cannot_write_the_same_file() {
    let Some(fixture) = fixture() else { return };
    let draft = fixture.begin_with("out", 1, &["same"]);
    let second = fixture.other_process().write(&draft, "same", b"other");
    assert_eq!(second.unwrap_err().kind(), ErrorKind::AlreadyExists);
    fixture.storage().commit(&draft).unwrap();
    assert_eq!(fixture.read("out/same", 0..9, None).unwrap(), b"same");
}

#[test]
fn a_commit_may_be_repeated_and_a_discard_does_not_undo_it() {
    let Some(fixture) = fixture() else { return };
    fixture.commit_with("out", &["f"]);
    let (recovery, draft) = (fixture.other_process(), fixture.draft("out", 1));
    recovery.storage().commit(&draft).unwrap();
    recovery.storage().discard(&draft).unwrap();
    assert_eq!(fixture.files("", Names::All), ["out/f"]);
}

#[test]
fn another_process_can_discard_a_draft_any_number_of_times() {
    let Some(fixture) = fixture() else { return };
    let draft = fixture.begin_with("out", 1, &["d/f"]);
    let recovery = fixture.other_process();
    for draft in [&draft, &draft, &fixture.draft("never/begun", 1)] {
        recovery.storage().discard(draft).unwrap();
    }
    assert!(fixture.storage().commit(&draft).is_err());
    assert!(fixture.files("", Names::All).is_empty());
}

#[test]
fn attempts_neither_mix_nor_overwrite_each_other() {
    let Some(fixture) = fixture() else { return };
    let first = fixture.begin_with("out", 1, &["both", "first"]);
    let second = fixture.begin_with("out", 2, &["both", "second"]);
    fixture.storage().commit(&second).unwrap();
    assert_eq!(fixture.storage().commit(&first).unwrap_err().kind(), ErrorKind::AlreadyExists);
    fixture.storage().discard(&first).unwrap();
    assert_eq!(fixture.files("", Names::All), ["out/both", "out/second"]);
}

#[test]
fn pieces_come_in_any_order_unless_nodes_reach_the_storage() {
    let Some(fixture) = fixture() else { return };
    let draft = fixture.begin_with("out", 1, &[]);
    let write =
        |offset, data| fixture.storage().write_piece(&draft, "d/f".as_ref(), 0o400, offset, data);
    let written = write(2, b"cd").and_then(|()| write(0, b"ab")).and_then(|()| write(2, b"cd"));
    match written {
        Ok(()) => {
            fixture.storage().commit(&draft).unwrap();
            assert_eq!(fixture.read("out/d/f", 0..9, None).unwrap(), b"abcd");
        }
        Err(error) => assert!(fixture.root.is_reached_by_nodes(), "{error}"),
    }
}
