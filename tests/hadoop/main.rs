//! The tests that need the real HDFS and YARN of scripts/with-hadoop, and skip without them. They
//! are a binary of their own so that Hadoop runs only while they do.

#![allow(clippy::unwrap_used, clippy::expect_used, reason = "a panic is how a test fails")]
#![allow(clippy::disallowed_methods, reason = "a test may start bare threads and tasks")]

/// Public, since only a part of it is used here.
#[path = "../system/rig/mod.rs"]
#[expect(unused_macros, unused_imports, clippy::new_without_default)]
pub mod rig;

mod hdfs;
mod yarn;
