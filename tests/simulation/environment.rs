//! What every simulated part shares: the time, the random numbers, the network and the checker.

use std::collections::BTreeMap;
use std::fmt;
use std::time::Duration;

use fastrand::Rng;
use mpictl_common::ids::{JobId, NodeName};
use mpictl_coordinator::cluster::Timeouts;

use crate::checker::Checker;
use crate::kind::Kind;
use crate::ledger::Ledger;
use crate::network::Network;
use crate::program::Program;
use crate::promises::Promises;
use crate::storage::Storage;

/// Milliseconds since the simulation began.
pub type Ms = u64;

pub const NEVER: Ms = Ms::MAX;
/// The pause before a user repeats a call that was not answered.
pub const RETRY: Ms = 700;
/// The timeouts that a run begins with. They are short, so that few of a run's steps are heartbeats.
pub const TIMEOUTS: Timeouts =
    Timeouts { node: Duration::from_secs(10), orphan: Duration::from_secs(30) };
const LONGEST_TRACE_LINE: usize = 600;

pub struct Environment {
    pub kind: Kind,
    pub now: Ms,
    pub rng: Rng,
    pub network: Network,
    pub ledger: Ledger,
    pub storage: Storage,
    pub checker: Checker,
    pub promises: Promises,
    pub programs: BTreeMap<JobId, Program>,
    /// This step was more than a heartbeat, so it is a good moment for a fault.
    pub eventful: bool,
    pub tracing: bool,
}

impl Environment {
    pub fn new(kind: Kind, nodes: usize, mut rng: Rng) -> Self {
        Self {
            kind,
            now: 0,
            network: Network::new(nodes, rng.fork()),
            rng,
            ledger: Ledger::default(),
            storage: Storage::default(),
            checker: Checker::default(),
            promises: Promises::default(),
            programs: BTreeMap::new(),
            eventful: false,
            tracing: crate::seeds::only().is_some(),
        }
    }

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
