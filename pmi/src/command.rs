//! A rank's request, whichever version of PMI it came in.

use bytes::Bytes;

use crate::Request;
use crate::reply::Envelope;

/// One decoded request, with what is needed to reply to it.
#[derive(Debug)]
pub struct Message {
    pub command: Command,
    pub envelope: Envelope,
    /// The request's size on the wire, in bytes.
    pub size: usize,
}

/// What a rank asks for. Where a command has a `kvs`, `None` means the rank's own key-value store.
#[derive(Debug)]
pub enum Command {
    Init {
        version: u32,
    },
    /// Opens a PMI-2 conversation, and asks for the rank's number and the world's size.
    FullInit,
    /// Asks for the greatest lengths of names, keys and values.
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
    /// A request that this node cannot answer alone, which goes to the server's caller.
    Forward(Request),
    /// A command of the protocol that this server does not offer. The rank gets an error and may go
    /// on.
    Declined,
    Abort {
        code: i32,
    },
    Finalize,
}
