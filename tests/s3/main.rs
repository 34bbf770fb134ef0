//! The tests that need the MinIO of scripts/with-s3, and skip without it.

#![allow(clippy::unwrap_used, clippy::expect_used, reason = "a panic is how a test fails")]
#![allow(clippy::disallowed_methods, reason = "a test may start bare threads and tasks")]

/// Public, since only a part of it is used here.
#[path = "../system/rig/mod.rs"]
#[expect(unused_macros, unused_imports, clippy::new_without_default)]
pub mod rig;

mod bucket;
mod checkpoints;
#[path = "../../storage/tests/contract/suite.rs"]
mod contract;
mod files;
mod outages;
mod proxy;

/// Gives each test of the contract a bucket of its own.
fn fixture() -> Option<contract::Fixture> {
    let bucket = bucket::Bucket::new()?;
    Some(contract::Fixture::new(format!("s3://{}/top", bucket.name).parse().unwrap(), ()))
}
