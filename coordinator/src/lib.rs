//! The coordinator of mpictl: it enrols agents, queues and places jobs, joins barriers, and keeps
//! jobs and their output.
//!
//! [`cluster`] makes every decision and does no I/O. One task owns it and carries out its effects;
//! the gRPC services check callers and pass events to that task. Output never goes through it.

mod audit;
mod clock;
pub mod cluster;
mod database;
mod engine;
mod files;
mod metrics;
mod plain_http;
mod remains;
mod server;
mod services;
pub mod standing;
mod store;
pub mod streams;
pub mod trust;
mod web;

pub use self::server::{Coordinator, OpenError, Standing};
