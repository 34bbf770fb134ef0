//! Runs in which chosen faults come at a chosen moment. The seed still decides every delay, and all
//! rules are checked as in a random run.

mod answers;
mod leases;
mod links;
mod providers;
mod restores;
mod results;

use fastrand::Rng;
use mpictl_common::ids::JobId;
use mpictl_proto::v1::{self as pb, Reason};

use crate::agent::Machine;
use crate::client::Client;
use crate::environment::Ms;
use crate::faults::{Fault, FaultMix};
use crate::kind::Kind;
use crate::network::Ending;
use crate::program::Program;
use crate::run::{READY_AT, Simulation};

/// How many seeds a directed test runs.
const SEEDS: u64 = 8;
/// An outage that outlasts every lease.
const LONG: Ms = 150_000;

/// Makes a cluster of nodes with one core each, and no random faults.
fn cluster(rng: Rng, kind: Kind, nodes: usize, clients: Vec<Client>) -> Simulation {
    let machines = (0..nodes).map(|node| Machine::new(node, 1, kind.is_standing())).collect();
    Simulation::new(rng, kind, FaultMix::None, machines, clients)
}

/// One rank that runs for a few seconds.
fn short_job(number: u64) -> Client {
    Client::new(number, Program { barriers: 5, work: 3000, ..Program::default() }, 1, READY_AT)
}

/// One rank that runs for about a minute, and may restart twice.
fn long_job(number: u64) -> Client {
    let program = Program { barriers: 40, work: 3000, ..Program::default() };
    let mut client = Client::new(number, program, 1, READY_AT);
    client.spec.restart = Some(pb::RestartPolicy { restarts: 2, ..Default::default() });
    client
}

impl Simulation {
    /// Causes a fault that lasts this long.
    fn inflict_for(&mut self, fault: Fault, node: usize, length: Ms) {
        self.inflict(fault, node, self.env.now + length);
    }

    /// Kills the coordinator, and runs until the next one has started.
    fn restart_coordinator(&mut self) {
        self.inflict_for(Fault::CrashCoordinator(Ending::Reset), 0, 0);
        self.run_until("the restart", |run| run.coordinator.cluster.is_some());
    }

    fn run_for(&mut self, length: Ms) {
        let until = self.env.now + length;
        self.run_until("some time to pass", |run| run.env.now >= until);
    }

    /// Runs until a client's job is stored, and its record passes the test.
    fn run_until_stored(&mut self, client: usize, test: impl Fn(&pb::StoredJob) -> bool) -> JobId {
        self.run_until("a job to be stored", |run| {
            let job = run.clients[client].job(&run.env);
            job.and_then(|job| run.coordinator.disk.contents.live(job)).is_some_and(&test)
        });
        self.clients[client].job(&self.env).unwrap()
    }

    /// Runs to the end, and returns the reason and the attempt that a client's job ended with.
    fn end_of(&mut self, client: usize) -> (Reason, u32) {
        self.finish();
        let status = self.clients[client].end(&self.coordinator, &self.env).unwrap();
        (status.verdict.as_ref().unwrap().reason(), status.attempt)
    }
}
