//! Gathering backtraces from a job's nodes. A job has one gathering at a time, which is not stored.

use std::collections::BTreeSet;
use std::time::Duration;

use mpictl_common::ids::JobId;
use mpictl_common::stacks;
use mpictl_proto::v1::{self as pb, order::Kind};

use super::job::{Job, Phase};
use super::orders::order;
use super::{Cluster, Effect, Time};

const PATIENCE: Duration = Duration::from_secs(30);
/// Besides the summary, this many groups get a notice of their own after a timeout.
const NOTICED_GROUPS: usize = 8;

pub struct Gathering {
    pub give_up_at: Time,
    awaited: BTreeSet<u32>,
    stacks: Vec<pb::Stack>,
}

/// How far `--stacks-on-timeout` has got.
#[derive(Default, Clone, Copy, PartialEq, Eq)]
pub enum LastTrace {
    #[default]
    NotDue,
    Gathering,
    Taken,
}

impl Job {
    pub fn traced(&mut self, share: u32, traced: pb::Traced) {
        if let Some(gathering) = &mut self.gathering
            && gathering.awaited.remove(&share)
        {
            gathering.stacks.extend(traced.stacks);
        }
    }

    pub(super) fn start_trace(&mut self, now: Time, effects: &mut Vec<Effect>) {
        if self.gathering.is_some() {
            return;
        }
        let mut awaited = BTreeSet::new();
        if let Phase::Placed(attempt) = &self.phase {
            for (number, share) in
                (0..).zip(&attempt.shares).filter(|(_, it)| it.assigned && !it.done)
            {
                awaited.insert(number);
                effects.push(order(&share.node, self.share_id(), Kind::Trace(pb::Trace {})));
            }
        }
        self.gathering =
            Some(Gathering { give_up_at: now + PATIENCE, awaited, stacks: Vec::new() });
    }
}

impl Cluster {
    /// [`Effect::Traced`] follows, unless the job is unknown.
    pub(super) fn trace(&mut self, id: JobId) {
        if let Some(job) = self.jobs.get_mut(&id) {
            job.start_trace(self.now, &mut self.effects);
            self.touched.insert(id);
        }
    }

    /// Ends a gathering that has heard from every node that can still answer, or has had its time.
    pub(super) fn note_traces(&mut self, id: JobId) {
        let Some(job) = self.jobs.get_mut(&id) else { return };
        let Some(gathering) = &job.gathering else { return };
        let attempt = if let Phase::Placed(attempt) = &job.phase { Some(attempt) } else { None };
        let live = |number: &u32| attempt?.shares.get(*number as usize).filter(|share| !share.done);
        let can_answer = |number| {
            live(number).is_some() && attempt.is_some_and(|it| !it.suspects.contains(number))
        };
        if self.now < gathering.give_up_at && gathering.awaited.iter().any(can_answer) {
            return;
        }
        let silent = gathering.awaited.iter().filter_map(live).map(|share| pb::Stack {
            processes: share.ranks.keys().map(|process| (*process).into()).collect(),
            frames: Vec::new(),
            error: "no answer came from the node".to_owned(),
        });
        let stacks = stacks::group(gathering.stacks.iter().cloned().chain(silent));
        job.gathering = None;
        if job.last_trace == LastTrace::Gathering {
            job.last_trace = LastTrace::Taken;
            job.notice(&format!("at the timeout: {}", stacks::summary(&stacks)));
            stacks
                .iter()
                .filter(|it| it.frames.len() > 1)
                .take(NOTICED_GROUPS)
                .for_each(|it| job.notice(&stacks::line(it)));
        }
        self.effects.push(Effect::Traced(id, stacks));
    }
}
