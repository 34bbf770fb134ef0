//! Drives the built `mpictl` as a user would. It is one test binary so that it is linked once.
//! `rig` holds the helpers, and every other module tests one subject.

#![allow(clippy::unwrap_used, clippy::expect_used, reason = "a panic is how a test fails")]
#![allow(clippy::disallowed_methods, reason = "a test may start bare threads and tasks")]

mod rig;

mod arrays;
mod attributes;
mod batch;
mod buffering;
mod bulk_data;
mod chaos;
mod chapel;
mod clocks;
mod deaths;
mod devices;
mod elastic;
mod environment;
mod failures;
mod files;
mod garbage;
mod gpus;
mod hints;
mod inheritance;
mod input;
mod inside;
mod internal_faults;
mod leases;
mod leftovers;
mod libraries;
mod limits;
mod logs;
mod mpi;
mod mpiexec;
mod networks;
mod old_kernel;
mod open_mpi;
mod output;
mod packaging;
mod placement;
mod pmix;
mod policy;
mod programs_and_hosts;
mod queueing;
mod rendezvous;
mod restarts;
mod restores;
mod scripts;
mod sharing;
mod sick_nodes;
mod signal_masks;
mod signals;
mod sizes;
mod spawn;
mod stalled_logs;
mod stalls;
mod standbys;
mod status;
mod storage;
mod survival;
mod trust;
mod unusable;
mod upgrades;
mod usage;
mod users;
mod watching;
mod web;
