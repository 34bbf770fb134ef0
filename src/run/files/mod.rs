//! Does the client's part in moving a job's files.
//!
//! 1. [`Options`] names the inputs and outputs in the job's specification.
//! 2. [`Shipment::survey`] lists the inputs, computes checksums, and checks the destinations.
//! 3. [`Shipment::send`] uploads what the coordinator lacks. Then the job is submitted.
//! 4. While the job runs, a [`Collector`] writes the results that are meant for this host, and a
//!    [`Supplier`] uploads again whatever the coordinator loses.
//! 5. [`Collector::finish`] makes the results final, or undoes them.
//!
//! Only the content of local paths passes through here. Nodes read and write other URIs themselves.

mod collect;
mod cut;
mod listing;
mod options;
mod progress;
mod result_writer;
mod standing_call;
mod supply;
mod survey;
mod upload;

use std::collections::HashMap;
use std::ops::Range;
use std::path::PathBuf;
use std::time::Duration;

use mpictl_common::files::Digest;
use mpictl_common::spec::Spec;

pub use self::collect::{Collector, JobEnd};
pub use self::options::{Options, parse_uri};
pub use self::supply::Supplier;

/// How long a storage retries a temporary failure. It is short, since the user waits at a prompt.
const STORAGE_RETRY_TIMEOUT: Duration = Duration::from_secs(5);

/// A job that is ready to be submitted, once its content has been sent.
pub struct Shipment {
    /// The job's specification, in which every input now lists its entries.
    pub spec: Spec,
    /// A file for each distinct content that the coordinator must have.
    contents: HashMap<Digest, LocalFile>,
}

/// A file on this host, with the bytes of it that its checksum was computed from.
#[derive(Clone)]
struct LocalFile {
    path: PathBuf,
    range: Range<u64>,
}

impl LocalFile {
    fn size(&self) -> u64 {
        self.range.end - self.range.start
    }
}
