//! Jobs on a real YARN, which checks virtual memory as it does by default.

mod failures;
mod jobs;
mod site;
