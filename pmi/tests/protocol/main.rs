//! The server, driven through its public API with the traffic of real MPI libraries.

mod barrier;
mod exercise;
mod limits;
mod mapping;
mod node;
mod properties;
mod spawn;
mod v1;
mod v2;
