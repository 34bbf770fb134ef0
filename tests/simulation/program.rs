//! What the ranks of a job do: work, meet in a barrier, and so on, and then finalize and exit.

use bytes::Bytes;
use fastrand::Rng;
use mpictl_common::ids::{AttemptId, ProcessId};
use mpictl_proto::v1::{self as pb, Reason, StageStep, request};

use crate::environment::Ms;

/// The size of a large contribution, which takes more than one chunk.
const BULKY_BYTES: usize = 70 << 10;

#[derive(Debug, Clone, Copy, Default)]
pub struct Program {
    pub barriers: u32,
    /// The longest that a rank works before each barrier and before it exits.
    pub work: Ms,
    pub bulky: bool,
    pub ignores_sigterm: bool,
    /// Its ranks never finalize, so it must be killed or time out.
    pub endless: bool,
    pub flaw: Option<Flaw>,
    pub spawn: Option<Spawn>,
    /// Each rank of world 0 has a result.
    pub has_results: bool,
    /// They are uploaded even if the job fails.
    pub always_stages_out: bool,
    /// The job keeps checkpoints in the storage.
    pub has_checkpoints: bool,
    /// In the first attempt, the storage refuses this step for the result of rank 0.
    pub refused: Option<StageStep>,
}

/// Rank 0 does this in place of its last barrier, in the first attempt.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Flaw {
    Exits,
    Aborts,
    /// It finalizes and exits well, and leaves the others waiting.
    Leaves,
}

/// Before its first barrier, rank 0 publishes a name and then spawns a world.
#[derive(Debug, Clone, Copy)]
pub struct Spawn {
    pub ranks: u32,
    /// The last of them cannot be started.
    pub broken: bool,
}

pub enum Act {
    Ask(request::Kind),
    Barrier,
    Fail(Flaw),
    Hang,
    Finish,
}

impl Program {
    pub fn random(rng: &mut Rng) -> Self {
        let flaws = [Flaw::Exits, Flaw::Aborts, Flaw::Leaves];
        let has_results = rng.u8(..3) == 0;
        let refused = rng.choice([StageStep::Upload, StageStep::Commit]);
        Self {
            has_results,
            refused: refused.filter(|_| has_results && rng.u8(..4) == 0),
            barriers: rng.u32(1..6),
            work: rng.choice([50, 500, 3000]).unwrap(),
            bulky: rng.u8(..5) == 0,
            ignores_sigterm: rng.u8(..3) == 0,
            endless: rng.u8(..6) == 0,
            flaw: rng.choice(flaws).filter(|_| rng.u8(..5) == 0),
            spawn: (rng.u8(..3) == 0)
                .then(|| Spawn { ranks: rng.u32(1..4), broken: rng.u8(..3) == 0 }),
            always_stages_out: has_results && rng.bool(),
            has_checkpoints: rng.u8(..4) == 0,
        }
    }

    /// The next act of a rank that has had `answers` and passed `barriers`.
    pub fn next(&self, id: AttemptId, process: ProcessId, answers: u32, barriers: u32) -> Act {
        let leader = process == ProcessId::default();
        match (self.spawn, self.flaw) {
            (Some(_), _) if leader && answers == 0 => {
                let name = pb::Name { key: "port".into(), ..Default::default() };
                Act::Ask(request::Kind::Publish(pb::Names { names: vec![name] }))
            }
            (Some(spawn), _) if leader && answers == 1 => {
                let apps = vec![app(spawn.ranks)];
                Act::Ask(request::Kind::Spawn(pb::Spawn { apps, ..Default::default() }))
            }
            (_, Some(flaw)) if leader && id.attempt == 1 && barriers + 1 == self.barriers => {
                Act::Fail(flaw)
            }
            _ if barriers < self.barriers => Act::Barrier,
            _ if self.endless && process.world == 0 => Act::Hang,
            _ => Act::Finish,
        }
    }

    /// How its first attempt fails by itself, if it does.
    pub fn failure(&self, outlives_ranks: bool) -> Option<Reason> {
        let fatal = self.flaw.filter(|flaw| !outlives_ranks || *flaw != Flaw::Exits);
        fatal.map(Flaw::reason).or(self.refused.map(|_| Reason::Staging))
    }

    pub fn can_start(&self, process: ProcessId) -> bool {
        let fails = |spawn: Spawn| spawn.broken && process.rank + 1 == spawn.ranks;
        process.world == 0 || !self.spawn.is_some_and(fails)
    }

    /// A share's data for a barrier. No two are alike, so a release shows what it was made of.
    pub fn contribution(&self, id: AttemptId, world: u32, barrier: u32, share: u32) -> Bytes {
        let label = format!("{id}/{world}/{barrier}/{share};");
        label.repeat(if self.bulky { BULKY_BYTES / label.len() } else { 1 }).into()
    }
}

impl Flaw {
    fn reason(self) -> Reason {
        match self {
            Self::Exits => Reason::RankExit,
            Self::Aborts => Reason::Abort,
            Self::Leaves => Reason::NoFinalize,
        }
    }
}

pub fn app(ranks: u32) -> pb::App {
    pb::App { argv: vec!["app".into()], ranks, ..Default::default() }
}
