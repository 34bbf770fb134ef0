//! A rank's request, whichever version of PMI it came in.

use bytes::Bytes;

use crate::Request;
use crate::reply::Envelope;

#[derive(Debug)]
pub struct Message {
    pub command: Command,
    pub envelope: Envelope,
    /// Its size on the wire.
    pub size: usize,
}

/// A `kvs` of `None` means the rank's own.
#[derive(Debug)]
pub enum Command {
    Init {
        version: u32,
    },
    FullInit,
    Maxes,
    Appnum,
    KvsName,
    JobId,
    UniverseSize,
    Put {
        kvs: Option<Bytes>,
        key: Bytes,
        value: Bytes,
    },
    Get {
        kvs: Option<Bytes>,
        key: Bytes,
    },
    PutNodeAttribute {
        key: Bytes,
        value: Bytes,
    },
    GetNodeAttribute {
        key: Bytes,
        wait: bool,
    },
    Barrier,
    Forward(Request),
    /// Part of the protocol, but not offered: the rank gets an error and may go on.
    Declined,
    Abort {
        code: i32,
    },
    Finalize,
}
