//! Runs the contract of `Storage` on local paths. `tests/hadoop/hdfs.rs` runs it on HDFS.

#![allow(clippy::unwrap_used, reason = "a panic is how a test fails")]

mod suite;

use mpictl_storage::Uri;

use self::suite::Fixture;

fn fixture() -> Option<Fixture> {
    let dir = tempfile::tempdir().unwrap();
    Some(Fixture::new(Uri::local(dir.path()), dir))
}
