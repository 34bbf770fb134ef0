//! The client's part in moving a job's files.
//!
//! [`Options`] names inputs and outputs in the job's specification. Then [`Shipment::survey`] lists
//! and checksums the inputs and checks the destinations, and [`Shipment::send`] uploads what the
//! coordinator lacks, both before the job is submitted. While the job runs, a [`Collector`] takes
//! the results that are meant for this host. Nodes deal with HDFS themselves.

mod collect;
mod destinations;
mod meter;
mod options;
mod shelf;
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
    /// With every input's entries.
    pub spec: Spec,
    contents: HashMap<Digest, Content>,
}

#[derive(Clone)]
struct Content {
    path: PathBuf,
    size: u64,
}
