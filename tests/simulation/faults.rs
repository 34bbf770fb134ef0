//! Which faults happen, and when. Most come just after something else has, since that is when a
//! message or a write is under way.

use fastrand::Rng;

use crate::environment::{Environment, Ms};
use crate::kind::Kind;
use crate::network::Ending;

/// After this, the cluster is left in peace to finish its jobs.
const FAULTS_END: Ms = 60_000;
/// Survivable faults begin in the first part of each round and are over by the second. With the
/// three heartbeats that it takes to notice a dead link, no outage lasts the node timeout.
const ROUND: Ms = 12_000;
const BEGIN_BY: Ms = 3000;
const OVER_BY: Ms = 6000;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Fault {
    ResetLink(Ending),
    StallLink,
    Partition,

    CrashCoordinator(Ending),
    FreezeCoordinator,
    /// The leader loses its store, and a standby takes over.
    CutLeaderOff,
    /// The same, and the leader is frozen meanwhile.
    FreezeLeader,
    /// The store is left with its reserve.
    FillDisk,
    /// No write succeeds.
    BreakDisk,
    /// The coordinator restarts with timeouts that are a third as long.
    ShortenTimeouts,
    /// The coordinator restarts with timeouts that are three times as long.
    LengthenTimeouts,
    /// The store is copied. If there is a copy already, the coordinator restarts from that.
    BackUpOrRestore,

    KillAgent,
    StopAgent,
    FreezeAgent,
    /// The agent is killed, and comes back with a new incarnation and no shares.
    LoseAgentState,
    /// The agent is killed, and comes back without one of its shares.
    LoseShareRecord,
    KillShepherd,
    FreezeShepherd,
    Reboot,

    Drain,
    Remove,
    Preempt,
    /// The node is cut off, and its provider gives it up without knowing of its ranks.
    Abandon,
    FailProvider,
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
    pub fn new(kind: Kind, mix: FaultMix, rng: &mut Rng) -> Self {
        let mut kinds = survivable(kind);
        if mix == FaultMix::Any {
            kinds.extend(harmful(kind));
        }
        rng.shuffle(&mut kinds);
        let most = if rng.bool() { kinds.len().min(6) } else { kinds.len() };
        kinds.truncate(rng.usize(2..=most));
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

/// The faults that harm no job in this kind of cluster, as long as they are short.
fn survivable(kind: Kind) -> Vec<Fault> {
    let reset = Fault::ResetLink(Ending::Reset);
    let mut faults =
        vec![reset, Fault::FreezeCoordinator, Fault::FreezeAgent, Fault::FreezeShepherd];
    if kind != Kind::OneMachine {
        let silence = Fault::ResetLink(Ending::Silence);
        faults.extend([silence, Fault::StallLink, Fault::Partition, Fault::Partition]);
    }
    if kind.is_standing() {
        faults.extend([Ending::Reset, Ending::Silence].map(Fault::CrashCoordinator));
        faults.extend([Fault::FillDisk, Fault::BreakDisk, Fault::LengthenTimeouts, Fault::Drain]);
        faults.extend([
            Fault::KillAgent,
            Fault::StopAgent,
            Fault::CutLeaderOff,
            Fault::FreezeLeader,
        ]);
    }
    faults
}

/// The faults that may cost a job an attempt.
fn harmful(kind: Kind) -> Vec<Fault> {
    let mut faults = vec![Fault::KillShepherd];
    faults.extend(match kind {
        Kind::Standing => &[
            Fault::Reboot,
            Fault::ShortenTimeouts,
            Fault::BackUpOrRestore,
            Fault::LoseAgentState,
            Fault::LoseShareRecord,
            Fault::Remove,
        ][..],
        Kind::OneMachine => &[Fault::KillAgent, Fault::StopAgent],
        Kind::Roster => &[
            Fault::KillAgent,
            Fault::StopAgent,
            Fault::Reboot,
            Fault::Abandon,
            Fault::FailProvider,
        ],
        Kind::OnDemand => &[
            Fault::KillAgent,
            Fault::StopAgent,
            Fault::Preempt,
            Fault::Abandon,
            Fault::FailProvider,
        ],
    });
    faults
}
