//! The tests that every [`Storage`] must pass. They use only the trait.
//!
//! To run them on a storage, include this file as a module and define a function `fixture` in the
//! parent module. It returns a [`Fixture`] for each test, or `None` to skip the test.

use std::io::{self, Read};
use std::ops::Range;
use std::path::Path;
use std::time::Duration;

use mpictl_common::ids::{AttemptId, JobId};
use mpictl_storage::glob::Glob;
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
        let file = Entry { path: path.into(), size, mode: 0o600, ..Entry::default() };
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
        self.commit_for_good(&self.begin_with(path, 1, files));
    }

    fn commit_for_good(&self, draft: &Draft) {
        self.storage().commit(draft).unwrap();
        self.storage().discard(draft).unwrap();
    }

    /// Begins the results `0`, `1` and `2` with a file in each, and commits the first `committed`.
    fn commit_some(&self, committed: usize) -> [Draft; 3] {
        let drafts = ["0", "1", "2"].map(|name| self.begin_with(name, 1, &["f"]));
        drafts[..committed].iter().for_each(|draft| self.storage().commit(draft).unwrap());
        drafts
    }

    /// Lists the names in the test's directory in order, with hidden ones.
    fn names(&self) -> Vec<String> {
        let all = self.storage().list(&self.root, 100, &|_| true).unwrap();
        let mut names: Vec<_> = all.iter().map(|it| it.path.display().to_string()).collect();
        names.sort();
        names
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

    /// Lists the files at all depths beneath `path`, but not a storage's marker of a whole result or its
    /// record of a commit.
    fn files(&self, path: &str, names: Names) -> Vec<String> {
        let all = match tree::list(self.storage(), &self.uri(path), 100, names) {
            Err(error) if error.cause.kind() == ErrorKind::NotFound => Vec::new(),
            listed => listed.unwrap(),
        };
        let is_own =
            |path: &Path| path.ends_with("_SUCCESS") || path.extension() == Some("commit".as_ref());
        let files = all.into_iter().filter(|it| !it.directory && !is_own(&it.path));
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
fn a_commit_may_be_repeated_and_is_final_after_a_discard() {
    let Some(fixture) = fixture() else { return };
    let (recovery, draft) = (fixture.other_process(), fixture.begin_with("out", 1, &["f"]));
    fixture.storage().commit(&draft).unwrap();
    recovery.commit_for_good(&draft);
    recovery.storages.undo(&[draft]).unwrap();
    assert_eq!(fixture.files("", Names::All), ["out/f"]);
    assert_eq!(fixture.names(), ["out"]);
}

#[test]
fn another_process_can_undo_a_commit_at_any_point() {
    let Some(fixture) = fixture() else { return };
    for committed in 0..=3 {
        let (recovery, drafts) = (fixture.other_process(), fixture.commit_some(committed));
        let found = recovery.storages.unfinished(&[fixture.uri("0")], |_| true).unwrap();
        recovery.storages.withdraw_all(&found).unwrap();
        assert!(fixture.storage().commit(&drafts[2]).is_err());
        assert!(fixture.files("", Names::Data).is_empty());
        recovery.storages.undo(&found).unwrap();
        assert!(fixture.names().is_empty());
    }
}

#[test]
fn an_undo_removes_nothing_that_its_attempt_did_not_make() {
    let Some(fixture) = fixture() else { return };
    let drafts = fixture.commit_some(2);
    fixture.commit_for_good(&fixture.begin_with("1/added", 2, &[""]));
    fixture.commit_for_good(&fixture.begin_with("2", 2, &["f"]));
    assert_eq!(fixture.storage().commit(&drafts[2]).unwrap_err().kind(), ErrorKind::AlreadyExists);
    let error = fixture.storages.undo(&drafts).unwrap_err().to_string();
    assert!(error.contains("/1: ") && error.contains("has changed"), "{error}");
    fixture.storages.undo(&drafts).unwrap();
    assert_eq!(fixture.files("", Names::All), ["1/added", "1/f", "2/f"]);
    assert_eq!(fixture.names(), ["1", "2"]);
}

#[test]
fn recovery_undoes_an_abandoned_commit_or_undo_and_keeps_a_whole_commit() {
    let Some(fixture) = fixture() else { return };
    let recover = || fixture.other_process().storages.recover(&[fixture.uri("0")]).unwrap();
    fixture.commit_some(2);
    recover();
    assert!(fixture.names().is_empty());

    fixture.storage().withdraw(&fixture.commit_some(3)[1]).unwrap();
    recover();
    assert!(fixture.names().is_empty());

    fixture.commit_some(3);
    recover();
    assert_eq!(fixture.files("", Names::Data), ["0/f", "1/f", "2/f"]);
}

#[test]
fn recovery_leaves_an_upload_that_may_be_alive() {
    let Some(fixture) = fixture() else { return };
    let drafts = fixture.commit_some(0);
    fixture.other_process().storages.recover(&[fixture.uri("0")]).unwrap();
    drafts.iter().for_each(|draft| fixture.commit_for_good(draft));
    assert_eq!(fixture.files("", Names::All), ["0/f", "1/f", "2/f"]);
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

#[test]
fn a_file_is_replaced_whole_or_not_at_all() {
    struct Failing;
    impl Read for Failing {
        fn read(&mut self, _: &mut [u8]) -> io::Result<usize> {
            Err(io::Error::other("it is being written"))
        }
    }
    let Some(fixture) = fixture() else { return };
    let (storage, uri) = (fixture.storage(), fixture.uri("new/f"));
    let mut versions = Vec::new();
    // The second is more than any storage writes at once.
    for content in [b"old".to_vec(), vec![7; 9 << 20]] {
        let file = Entry { size: content.len() as u64, mode: 0o600, ..Entry::default() };
        storage.replace(&uri, &file, &|| Ok(Box::new(&content[..]))).unwrap();
        let other = vec![8; content.len()];
        storage.replace(&uri, &file, &|| Ok(Box::new(other.chain(Failing)))).unwrap_err();
        assert!(fixture.read("new/f", 0..u64::MAX, None).unwrap() == content);
        assert_eq!(fixture.files("", Names::All), ["new/f"]);
        versions.push(storage.stat(&uri).unwrap().version);
    }
    assert_ne!(versions[0], versions[1]);
    ["new/f", "new/f", "new"].iter().for_each(|path| storage.remove(&fixture.uri(path)).unwrap());
    assert!(fixture.names().is_empty());
}

#[test]
fn a_pattern_matches_names_at_each_depth() {
    let Some(fixture) = fixture() else { return };
    fixture
        .commit_with("in", &["a1/x.txt", "a1/.y.txt", "a1/_z.txt", "a2/d/w.txt", "b/x.csv", "a3"]);
    let matches = |pattern: &str, names| {
        let glob = Glob::of(&fixture.uri(pattern)).unwrap();
        let found = glob.matches(fixture.storage(), 9, names).unwrap();
        found.iter().map(|it| it.path.to_str().unwrap()).collect::<Vec<_>>().join(" ")
    };
    for (pattern, expected) in [
        ("in/a?", "a1 a2 a3"),
        ("in/*/x.{txt,csv}", "a1/x.txt b/x.csv"),
        ("in/**/*.txt", "a1/x.txt a2/d/w.txt"),
        ("in/a[2-9]/**", "a2/d"),
        ("in/a1/_*", "_z.txt"),
        ("absent/*", ""),
    ] {
        assert_eq!(matches(pattern, Names::Data), expected, "{pattern}");
    }
    assert_eq!(matches("in/a1/*", Names::All), "_z.txt x.txt");
    assert!(Glob::of(&fixture.uri("in/a1")).is_none());
    assert!(
        Glob::of(&fixture.uri("in/*")).unwrap().matches(fixture.storage(), 2, Names::Data).is_err()
    );
}
