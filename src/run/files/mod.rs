//! Does the client's part in moving a job's files.
//!
//! 1. [`Options`] names the inputs and outputs in the job's specification.
//! 2. [`Shipment::survey`] lists the inputs, computes checksums, and checks the destinations.
//! 3. [`Shipment::send`] uploads what the coordinator lacks. Then the job is submitted.
//! 4. While the job runs, a [`Collector`] writes the results that are meant for this host.
//!
//! Only the content of local paths passes through here. Nodes read and write other URIs themselves.

mod collect;
mod options;
mod progress;
mod result_writer;
mod survey;
mod upload;

use std::collections::HashMap;
use std::path::PathBuf;

use mpictl_common::files::Digest;
use mpictl_common::spec::Spec;

pub use self::collect::Collector;
pub use self::options::Options;

/// A job that is ready to be submitted, once its content has been sent.
pub struct Shipment {
    /// The job's specification, in which every input now lists its entries.
    pub spec: Spec,
    /// A file for each distinct content that the coordinator must have.
    contents: HashMap<Digest, LocalFile>,
}

/// A file on this host, with the size that it had when its checksum was computed.
#[derive(Clone)]
struct LocalFile {
    path: PathBuf,
    size: u64,
}
