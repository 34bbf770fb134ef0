//! Jobs on a real YARN, which checks virtual memory as it does by default.

mod detached;
mod edge_node;
mod failures;
mod files;
mod jobs;
mod succession;
#[path = "../../batch/unstartable.rs"]
#[allow(dead_code, reason = "a shared module, and each run on YARN takes seconds")]
mod unstartable;
