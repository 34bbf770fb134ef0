//! A job's moves between phases, and the deadlines that cause them.
//!
//! ```text
//! Queued -> Placed   all ranks fit (see `queue`)
//! Placed -> Queued   every share is done, and the failure is one to restart on
//! Placed -> Ended    every share is done
//! Queued -> Ended    killed, timed out, or it cannot fit
//! ```

use std::time::Duration;

use mpictl_common::ids::JobId;
use mpictl_common::signal::Signal;
use mpictl_common::units::show_duration;
use mpictl_common::verdict;
use mpictl_proto::v1::Reason;

use super::attempt::Attempt;
use super::job::{Job, Phase, Stop, Waiting};
use super::node::Link;
use super::traces::LastTrace;
use super::{Cluster, Effect, Settings, Time};

/// How long a stopped job's end is kept from watchers for the sake of a slow reader of its output.
const READER_PATIENCE: Duration = Duration::from_secs(1);

#[derive(Debug, Clone, Copy)]
pub enum Deadline {
    Timeout(Duration),
    ClientLost,
    Fence,
    Queue(Duration),
    Start,
    Reader,
    Spawn,
    Trace,
}

impl Job {
    /// Every deadline that applies now. Acting on one must take it off this list.
    pub fn deadlines(&self, settings: Settings) -> impl Iterator<Item = (Time, Deadline)> + use<> {
        let (in_phase, working) = match &self.phase {
            Phase::Queued(Waiting { fenced: true, .. }) => {
                (Some((self.since, Deadline::Fence)), true)
            }
            Phase::Queued(_) => (
                settings
                    .patience(&self.spec)
                    .map(|limit| (self.since + limit, Deadline::Queue(limit))),
                true,
            ),
            Phase::Placed(attempt) => {
                let start = (!attempt.has_run && self.stop.is_none())
                    .then(|| self.since + self.spec.start_timeout());
                let spawn = attempt.spawns.iter().map(|spawn| (spawn.give_up_at, Deadline::Spawn));
                let reader = attempt
                    .ranks_gone_at
                    .filter(|_| {
                        self.stop.is_some() && self.ended_at.is_none() && !self.will_restart()
                    })
                    .map(|gone_at| (gone_at + READER_PATIENCE, Deadline::Reader));
                (
                    start
                        .map(|at| (at, Deadline::Start))
                        .into_iter()
                        .chain(reader)
                        .chain(spawn)
                        .min_by_key(|(at, _)| *at),
                    attempt.ranks_gone_at.is_none() || self.will_restart(),
                )
            }
            Phase::Ended { .. } => return [None; 4].into_iter().flatten(),
        };
        let timeout = self
            .started_at
            .zip(self.spec.timeout())
            .filter(|_| working && !self.last_attempt && self.last_trace != LastTrace::Gathering);
        let depends = settings.policy.watches_clients
            && !self.spec.message().detached
            && !self.client.excused
            && !self.client.gone;
        let client = depends
            .then(|| (self.client.heard + settings.timeouts.lost_after(), Deadline::ClientLost));
        let trace = self.gathering.as_ref().map(|it| (it.give_up_at, Deadline::Trace));
        [
            timeout.map(|(start, limit)| (start + limit, Deadline::Timeout(limit))),
            client,
            in_phase,
            trace,
        ]
        .into_iter()
        .flatten()
    }
}

impl Cluster {
    /// Takes in a new or a restored job.
    pub(super) fn admit(&mut self, job: Job) {
        let id = job.id;
        let placed = matches!(job.phase, Phase::Placed(_));
        self.jobs.insert(id, job);
        if placed { self.occupy(id) } else { self.enqueue(id) }
    }

    /// Enters a placed attempt in its nodes' books.
    pub(super) fn occupy(&mut self, id: JobId) {
        let Some(job) = self.jobs.get_mut(&id) else { return };
        let share_id = job.share_id();
        let Some(attempt) = job.placed() else { return };
        let mut missing = Vec::new();
        for (number, share) in (0..).zip(&mut attempt.shares) {
            let node = self.nodes.get_mut(&share.node);
            let link = node.as_ref().map_or(Link::Lost, |node| node.link);
            if let Some(node) = node {
                node.booked = node.booked + share.booking;
                share.enforcement = node.facts.enforcement();
                node.shares.extend((!share.lost).then_some((id, number)));
            }
            match link {
                _ if share.lost => {
                    attempt.fence = Some(self.now + self.settings.timeouts.lease_margin())
                }
                Link::Up => {}
                Link::Down => drop(attempt.suspects.insert(number)),
                Link::Lost => missing.push((number, share.node.clone())),
            }
        }
        let spawned = attempt.worlds.iter().filter_map(|world| world.spawned.as_ref());
        for (number, booking) in spawned.flat_map(|spawned| &spawned.bookings) {
            let node = attempt
                .shares
                .get(*number as usize)
                .and_then(|share| self.nodes.get_mut(&share.node));
            node.into_iter().for_each(|node| node.booked = node.booked + *booking);
        }
        let nodes = attempt.shares.iter().map(|share| share.node.clone()).collect();
        self.effects.push(Effect::AttemptPlaced(share_id, nodes));
        self.touched.insert(id);
        for (number, node) in missing {
            self.lose_share(id, number, &node, "it was gone before the coordinator restarted");
        }
    }

    pub(super) fn advance(&mut self, id: JobId) {
        self.note_progress(id);
        self.note_traces(id);
        self.apply_deadlines(id);
        self.note_progress(id);
        self.note_worlds(id);
        let Some(job) = self.jobs.get(&id) else { return };
        match &job.phase {
            Phase::Queued(_) if job.verdict.is_some() => self.end(id),
            Phase::Placed(attempt) if attempt.tally.done == attempt.shares.len() => {
                if job.will_restart() { self.restart(id) } else { self.end(id) }
            }
            Phase::Queued(_) | Phase::Placed(_) | Phase::Ended { .. } => {}
        }
    }

    fn apply_deadlines(&mut self, id: JobId) {
        let Some(job) = self.jobs.get_mut(&id) else { return };
        for (_, deadline) in job.deadlines(self.settings).filter(|(at, _)| *at <= self.now) {
            match deadline {
                Deadline::Timeout(_)
                    if job.spec.stacks_on_timeout() && job.last_trace == LastTrace::NotDue =>
                {
                    job.last_trace = LastTrace::Gathering;
                    job.start_trace(self.now, &mut self.effects);
                    self.touched.insert(id);
                }
                Deadline::Trace => {}
                Deadline::Timeout(limit) => {
                    job.interrupt(
                        verdict::timeout(limit),
                        Stop { signal: job.spec.timeout_signal(), now: false },
                    );
                }
                Deadline::ClientLost => {
                    let stop = Stop { signal: Signal::TERM, now: false };
                    job.interrupt(verdict::client_lost(self.settings.timeouts.node), stop);
                    job.client.gone = true;
                    self.effects.push(Effect::Detach(id));
                }
                Deadline::Fence => {
                    if let Phase::Queued(waiting) = &mut job.phase {
                        waiting.fenced = false;
                    }
                    self.reschedule = true;
                    self.touched.insert(id);
                }
                Deadline::Queue(limit) => {
                    let (limit, why) = (show_duration(limit), job.progress());
                    let option = if job.spec.queue_timeout().is_some() {
                        "--queue-timeout"
                    } else {
                        "--start-timeout"
                    };
                    job.fail(verdict::unschedulable(format!(
                        "the job passed its {option} of {limit} while {why}"
                    )));
                }
                Deadline::Start => {
                    let (limit, why) = (show_duration(job.spec.start_timeout()), job.progress());
                    job.fail(verdict::unschedulable(format!(
                        "the job passed its --start-timeout of {limit}: {why}"
                    )));
                }
                Deadline::Spawn => self.reschedule = true,
                Deadline::Reader => {
                    job.ended_at = Some(self.now);
                    job.saving.dirty = true;
                }
            }
        }
    }

    /// Notes when every share has started, and gives the bookings back when every rank is gone.
    fn note_progress(&mut self, id: JobId) {
        let Some(job) = self.jobs.get_mut(&id) else { return };
        let Phase::Placed(attempt) = &mut job.phase else { return };
        let never_ran =
            |reason| matches!(reason, Reason::ExecFailed | Reason::Staging | Reason::Unschedulable);
        if !attempt.has_run
            && attempt.tally.running == attempt.shares.len()
            && attempt.shares.iter().all(|share| share.assigned && !share.lost)
            && !job.verdict.as_ref().is_some_and(|verdict| never_ran(verdict.reason()))
        {
            attempt.has_run = true;
            job.started_at.get_or_insert(self.now);
            job.saving.dirty = true;
        }
        if attempt.ranks_gone_at.is_none() && attempt.tally.ended == attempt.shares.len() {
            attempt.ranks_gone_at = Some(self.now);
            for share in &attempt.shares {
                let Some(node) = self.nodes.get_mut(&share.node) else { continue };
                node.booked = node.booked - share.booking;
                if (share.lost || !share.assigned) && !job.saving.is_done() {
                    node.unsettled.insert(id);
                    job.saving.awaited_by.push(share.node.clone());
                }
            }
            self.reschedule = true;
        }
    }

    fn restart(&mut self, id: JobId) {
        let fence = self
            .leave_phase(id, Phase::Queued(Waiting::default()))
            .and_then(|attempt| attempt.fence);
        let Some(job) = self.jobs.get_mut(&id) else { return };
        let cause = job.verdict.take().unwrap_or_default().message;
        job.attempt += 1;
        job.notices.push(format!(
            "{cause}; starting attempt {} of {}",
            job.attempt,
            job.spec.restarts() + 1
        ));
        job.stop = None;
        job.since = fence.unwrap_or_default().max(self.now);
        job.phase = Phase::Queued(Waiting { fenced: job.since > self.now, ..Waiting::default() });
        self.enqueue(id);
    }

    fn end(&mut self, id: JobId) {
        let shares = self.jobs.get(&id).map(|job| job.share_statuses(|_| None)).unwrap_or_default();
        self.leave_phase(id, Phase::Ended { shares, over: false });
        self.jobs.entry(id).and_modify(|job| job.ended_at = job.ended_at.or(Some(self.now)));
    }

    /// Takes the job out of the queue or off its nodes, which are to be released once this is stored.
    fn leave_phase(&mut self, id: JobId, next: Phase) -> Option<Box<Attempt>> {
        let job = self.jobs.get_mut(&id)?;
        job.saving.dirty = true;
        self.reschedule |= self.queue.remove(&job.arrival).is_some();
        let Phase::Placed(attempt) = std::mem::replace(&mut job.phase, next) else { return None };
        for share in &attempt.shares {
            let Some(node) = self.nodes.get_mut(&share.node) else { continue };
            if node.shares.remove(&id).is_some() && share.assigned && node.is_linked() {
                node.releasing.insert(id);
                job.releases.add(&share.node, job.attempt);
            }
        }
        self.effects.push(Effect::AttemptOver(job.share_id()));
        Some(attempt)
    }
}
