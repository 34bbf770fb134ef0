//! What a [`Server`](crate::Server) asks of its caller, and what the caller answers.

use bytes::Bytes;

use crate::{ProtocolError, Spawn};

/// Something that the server's caller must do or know. Each `local` is an index into
/// [`World::local`](crate::World::local).
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Effect {
    /// Write this to the rank's socket. The caller bounds what a rank leaves unread.
    Reply { local: usize, bytes: Bytes },
    /// The rank has begun to speak PMI, or has begun again after finalizing.
    Initialized { local: usize },
    /// The rank has finalized. This comes before the reply that lets it exit.
    Finalized { local: usize },
    /// The rank has entered a barrier, and waits until the next release.
    EnteredBarrier { local: usize },
    /// Every living local rank is in the barrier. These are their puts since the last one, possibly none.
    Contribute(Bytes),
    /// The rank asks for the job to end. Its further input is ignored.
    Abort { local: usize, code: i32 },
    /// The rank broke the protocol or a limit. Its further input is ignored.
    Violation { local: usize, error: ProtocolError },
    /// The rank asks for something that the node cannot decide. It waits until `ticket` is passed
    /// to [`Server::answer`](crate::Server::answer).
    Request { local: usize, ticket: Ticket, request: Request },
    /// A rank asks for the node's hwloc file, and waits for
    /// [`Server::supply_topology`](crate::Server::supply_topology).
    TopologyWanted,
}

/// Names one request of one server.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Ticket(pub u64);

/// What a node cannot decide alone. Any of these may be answered with [`Answer::Failed`].
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Request {
    /// Starts a new world. Answer [`Answer::Spawned`] once every process has been executed.
    Spawn(Spawn),
    /// Publishes a port under a service name. Answer [`Answer::Done`], or fail if the name is
    /// taken.
    Publish { service: Bytes, port: Bytes },
    /// Finds a service's port. Answer [`Answer::Port`], or fail at once if the name is unknown.
    Lookup { service: Bytes },
    /// Withdraws a service name. Answer [`Answer::Done`], or fail if the name is unknown.
    Unpublish { service: Bytes },
}

/// The outcome of a [`Request`].
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Answer {
    Done,
    Port(Bytes),
    /// The new world has started, and has this `kvs_name`.
    Spawned {
        kvs_name: String,
    },
    /// The request failed for this reason. The rank's MPI call returns an error.
    Failed(String),
}
