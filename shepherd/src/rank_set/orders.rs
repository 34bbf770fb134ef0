//! Carries out the coordinator's orders, and signals the ranks as those demand.

use std::time::Duration;

use mpictl_common::signal::Signal;
use mpictl_common::verdict;
use mpictl_proto::v1::{self as pb, FailureKind, order};
use nix::sys::signal::Signal::{SIGCONT, SIGSTOP};

use super::{Effect, Leaving, REPORT_DELAY, RankSet, Stopping};

impl RankSet {
    pub(super) fn obey(&mut self, order: order::Kind, now: Duration, effects: &mut Vec<Effect>) {
        match order {
            order::Kind::Assign(_) | order::Kind::Trace(_) | order::Kind::OpenExec(_) => {}
            order::Kind::Stop(stop) => {
                self.files.hear_stop(stop, effects);
                self.stop(stop, now, effects);
            }
            order::Kind::Cleared(milestone) => {
                self.files.cleared =
                    self.files.cleared.max(milestone.try_into().unwrap_or_default());
            }
            order::Kind::Deaths(deaths) => self.hear_of_deaths(deaths, effects),
            order::Kind::Event(event) => effects.push(Effect::RaiseEvent(event)),
            order::Kind::Undo(undo) => self.files.undo = Some(undo),
            order::Kind::Deliver(deliver) => {
                if [SIGSTOP as i32, SIGCONT as i32].contains(&deliver.signal) {
                    self.stopped_by_user = deliver.signal == SIGSTOP as i32;
                }
                if let Ok(signal) = Signal::try_from(deliver.signal)
                    && !self.user_signals.as_mut().is_some_and(|it| it.hold(signal, now))
                {
                    effects.push(Effect::Signal(signal));
                }
            }
            order::Kind::Suspend(pb::Suspend { suspended }) => {
                if let Some(lease) = &mut self.lease {
                    lease.suspend(suspended);
                }
                if self.stopping == Stopping::No {
                    self.suspended = suspended;
                    self.pause_or_resume(now, effects);
                }
            }
            order::Kind::ReleaseChunk(chunk) => {
                if let Err(error) = self.barriers.receive(&chunk, effects) {
                    let verdict = verdict::internal(error.to_string());
                    self.fail(FailureKind::Share, verdict);
                }
            }
            order::Kind::World(world) => {
                self.hear_of_world(&world, effects);
                self.report_at.get_or_insert(now + REPORT_DELAY);
            }
            order::Kind::Answer(answer) => self.requests.receive(answer, effects),
            order::Kind::Fetch(process) => effects.push(Effect::Fetch(process.into())),
            order::Kind::Release(_) => {
                self.leaving = Some(Leaving::Released);
                self.kill(effects);
            }
        }
    }

    /// Stops the ranks while the client or the lease demands it, and continues them afterwards.
    pub(super) fn pause_or_resume(&mut self, now: Duration, effects: &mut Vec<Effect>) {
        let is_held = self.lease.as_ref().is_some_and(|lease| lease.holds_ranks(now));
        let paused = match self.stopping {
            Stopping::No => self.suspended || is_held,
            Stopping::Grace { .. } => is_held,
            Stopping::Killed => return,
        };
        if std::mem::replace(&mut self.paused, paused) != paused {
            self.stopped_by_user = false;
            // A rank could catch or ignore SIGTSTP.
            effects.push(Effect::Signal(if paused { SIGSTOP } else { SIGCONT }.into()));
        }
    }

    /// Sends the ranks the forwarded signals that are due by the time `by`.
    pub(super) fn deliver_user_signals(&mut self, by: Duration, effects: &mut Vec<Effect>) {
        if let Some(signals) = &mut self.user_signals {
            effects.extend(signals.take_due(by).map(Effect::Signal));
        }
    }

    fn stop(&mut self, stop: pb::Stop, now: Duration, effects: &mut Vec<Effect>) {
        let deadline = now.saturating_add(Duration::from_millis(stop.grace_ms));
        if stop.cause.is_some() && self.stopping != Stopping::Killed {
            self.summary.stop = Some(stop);
        }
        match self.stopping {
            Stopping::No => {
                self.stopping = Stopping::Grace { kill_at: deadline };
                (self.summary.stopped, self.paused) = (true, false);
                self.deliver_user_signals(Duration::MAX, effects);
                let signal = Signal::try_from(stop.signal).unwrap_or(Signal::TERM);
                // A suspended rank would not act on the signal.
                let signals = [signal, SIGCONT.into()].map(Effect::Signal);
                effects.extend([Effect::Inspect].into_iter().chain(signals));
            }
            Stopping::Grace { kill_at } => {
                self.stopping = Stopping::Grace { kill_at: kill_at.min(deadline) };
            }
            Stopping::Killed => {}
        }
    }

    pub(super) fn kill(&mut self, effects: &mut Vec<Effect>) {
        if self.stopping != Stopping::Killed && self.ranks.live_pids().next().is_some() {
            effects.extend([Effect::Inspect, Effect::Signal(Signal::KILL)]);
        }
        self.stopping = Stopping::Killed;
    }
}
