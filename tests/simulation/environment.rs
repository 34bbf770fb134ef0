//! What every simulated part shares: the time, the random numbers, the network and the checker.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::time::Duration;

use fastrand::Rng;
use mpictl_common::ids::{JobId, NodeName};
use mpictl_coordinator::cluster::Timeouts;

use crate::checker::Checker;
use crate::network::Network;
use crate::program::Program;

/// Milliseconds since the simulation began.
pub type Ms = u64;

/// The timeouts are short, so that few of a run's steps are heartbeats.
pub const TIMEOUTS: Timeouts =
    Timeouts { node: Duration::from_secs(10), orphan: Duration::from_secs(30) };
const LONGEST_TRACE_LINE: usize = 600;

pub struct Environment {
    pub now: Ms,
    pub rng: Rng,
    pub network: Network,
    pub names: Names,
    pub checker: Checker,
    pub programs: BTreeMap<JobId, Program>,
    /// This step was more than a heartbeat, so it is a good moment for a fault.
    pub eventful: bool,
    pub tracing: bool,
}

/// The trust ledger, for agents with no state. Their incarnation stands for their key.
#[derive(Default)]
pub struct Names {
    pub bound: BTreeMap<usize, String>,
    pub revoked: BTreeSet<String>,
}

impl Environment {
    /// When something that is sent now within one machine arrives.
    pub fn soon(&mut self) -> Ms {
        self.now + delay(&mut self.rng) / 4
    }

    pub fn trace(&self, what: fmt::Arguments<'_>) {
        if self.tracing {
            println!("{:>6} {:.LONGEST_TRACE_LINE$}", self.now, what.to_string());
        }
    }
}

/// Draws a delay. It is mostly short, and now and then long enough for much else to happen first.
pub fn delay(rng: &mut Rng) -> Ms {
    if rng.u8(..8) == 0 { rng.u64(..300) } else { rng.u64(..20) }
}

pub fn node_name(node: usize) -> NodeName {
    format!("n{node}").parse().unwrap()
}

pub fn node_index(name: &NodeName) -> usize {
    name.as_str()[1..].parse().unwrap()
}

pub fn earliest<const N: usize>(times: [Option<Ms>; N]) -> Option<Ms> {
    times.into_iter().flatten().min()
}
