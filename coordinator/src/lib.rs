//! The coordinator of mpictl: it enrols agents, queues and places jobs, joins barriers, and keeps
//! jobs and their output.
//!
//! [`cluster`] makes every decision and does no I/O. The task in `engine` owns it and carries out
//! its effects. The gRPC `services` check their callers and send commands to that task. Output
//! takes a separate path, through [`streams`]. `server` connects these parts.

#![cfg_attr(test, allow(clippy::disallowed_methods, reason = "tests may start bare tasks"))]

mod audit;
pub mod backup;
mod clock;
pub mod cluster;
mod connection_limit;
pub mod database;
mod ended_job;
mod engine;
pub mod etcd;
mod expiry;
pub mod files;
mod log_history;
mod metrics;
mod pages;
mod plain_http;
mod policy_file;
mod server;
mod services;
pub mod standing;
mod store;
pub mod streams;
mod summary;
pub mod trust;
mod web;

pub use self::server::{Coordinator, OpenError, StandingSettings};
