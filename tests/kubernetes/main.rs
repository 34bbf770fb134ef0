//! Jobs on a real Kubernetes, which `scripts/with-kubernetes` starts around these tests.

#![allow(clippy::unwrap_used, clippy::expect_used, reason = "a panic is how a test fails")]
#![allow(clippy::disallowed_methods, reason = "a test may start bare threads and tasks")]

mod detached;
mod failures;
mod jobs;
mod manifest;
mod namespace;
mod refusals;
#[path = "../system/rig/mod.rs"]
#[allow(unused_macros, unused_imports, clippy::new_without_default, reason = "a shared module")]
pub mod rig;
