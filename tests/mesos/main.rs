//! `mpictl run --on mesos`, against a real master and against the double in `double/`.
//!
//! `MPICTL_TEST_MESOS` is the real master's `HOST:PORT`. docs/mesos.md says what it must be like.

#![allow(clippy::unwrap_used, clippy::expect_used, reason = "a panic is how a test fails")]
#![allow(clippy::disallowed_methods, reason = "a test may start bare threads and tasks")]

#[path = "../system/rig/mod.rs"]
#[allow(unused_macros, unused_imports, clippy::new_without_default, reason = "a shared module")]
pub mod rig;

mod binary;
mod double;
mod jobs;
mod master;
mod masters;
mod offers;
mod standing;

use serde_json::Value;

fn list(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

fn text(text: &Value) -> &str {
    text.as_str().unwrap_or_default()
}
