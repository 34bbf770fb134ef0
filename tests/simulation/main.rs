//! The coordinator's and the shepherd's real state machines, in a simulated cluster where time,
//! the network, the disk and every crash follow from a seed.
//!
//! `checker`, `promises` and `storage` hold the rules that are checked as a run goes, and `run` and `client`
//! those for its end. The tests are in `random` and `directed`. `SIMULATION_SEEDS=N` runs N seeds of
//! each random test, and `SIMULATION_SEED=N` runs that one with a trace.

#![allow(clippy::unwrap_used, reason = "a panic is how a test fails")]

mod admin;
mod agent;
mod checker;
mod client;
mod coordinator;
mod directed;
mod disk;
mod environment;
mod faults;
mod inflict;
mod kind;
mod ledger;
mod network;
mod program;
mod promises;
mod provider;
mod random;
mod restore;
mod run;
mod seeds;
mod shepherd;
mod stager;
mod storage;
