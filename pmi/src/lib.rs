//! The server side of PMI-1 and PMI-2, with no I/O.
//!
//! A node runs one [`Server`] for each world. Bytes read from the ranks' sockets go in, and
//! [`Effect`]s come out for the caller to carry out in order.
//!
//! Puts are acknowledged at once and held until every local rank is in a barrier. They then leave
//! as one [`Effect::Contribute`], and all nodes' contributions come back through
//! [`Server::release`]. No get ever leaves the node.

mod command;
mod decode;
mod effect;
mod error;
mod fields;
pub mod limits;
mod reply;
mod server;
mod spawn;
mod store;
mod v1;
mod v2;
mod world;

pub use effect::{Answer, Effect, Request, Ticket};
pub use error::{ProtocolError, ReleaseError};
pub use server::Server;
pub use spawn::{Spawn, SpawnCommand};
pub use world::{LocalRank, World, process_mapping};
