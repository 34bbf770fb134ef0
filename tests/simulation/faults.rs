//! Which faults happen, and when. Most come just after something else has, since that is when a
//! message or a write is under way.

use fastrand::Rng;

use crate::environment::{Environment, Ms};
use crate::network::Ending;

/// After this, the cluster is left in peace to finish its jobs.
const FAULTS_END: Ms = 60_000;
/// Survivable faults begin in the first part of each round and are over by the second. With the
/// three heartbeats that it takes to notice a dead link, no outage lasts the node timeout.
const ROUND: Ms = 12_000;
const BEGIN_BY: Ms = 3000;
const OVER_BY: Ms = 6000;

#[derive(Debug, Clone, Copy)]
pub enum Fault {
    ResetLink(Ending),
    StallLink,
    Partition,
    CrashCoordinator(Ending),
    FreezeCoordinator,
    FillDisk,
    KillAgent,
    StopAgent,
    FreezeAgent,
    KillShepherd,
    Reboot,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum FaultMix {
    None,
    /// Only what a job is promised to survive.
    Survivable,
    Any,
}

pub struct Faults {
    pub mix: FaultMix,
    /// A run that has few kinds of fault goes deeper into each.
    kinds: Vec<Fault>,
    /// The odds against a fault, after an eventful step.
    odds: u32,
}

impl Faults {
    pub fn new(mix: FaultMix, rng: &mut Rng) -> Self {
        let mut kinds = vec![
            Fault::ResetLink(Ending::Reset),
            Fault::ResetLink(Ending::Silence),
            Fault::StallLink,
            Fault::Partition,
            Fault::Partition,
            Fault::CrashCoordinator(Ending::Reset),
            Fault::CrashCoordinator(Ending::Silence),
            Fault::FreezeCoordinator,
            Fault::FillDisk,
            Fault::KillAgent,
            Fault::StopAgent,
            Fault::FreezeAgent,
        ];
        if mix == FaultMix::Any {
            kinds.extend([Fault::KillShepherd, Fault::Reboot]);
        }
        rng.shuffle(&mut kinds);
        kinds.truncate(rng.usize(2..=kinds.len()));
        Self { mix, kinds, odds: rng.choice([4, 10, 30]).unwrap() }
    }

    /// The fault that follows this step, if any, and when it is over.
    pub fn next(&self, env: &mut Environment) -> Option<(Fault, Ms)> {
        let (now, rng) = (env.now, &mut env.rng);
        let odds = if std::mem::take(&mut env.eventful) { self.odds } else { self.odds * 30 };
        if now >= FAULTS_END || rng.u32(..odds) > 0 {
            return None;
        }
        let longest = match self.mix {
            FaultMix::Survivable if now % ROUND < BEGIN_BY => OVER_BY - now % ROUND,
            FaultMix::Survivable | FaultMix::None => return None,
            FaultMix::Any => rng.choice([200, 200, 3000, 6000, 20_000, 40_000]).unwrap(),
        };
        Some((*rng.choice(&self.kinds).unwrap(), now + rng.u64(..longest)))
    }
}
