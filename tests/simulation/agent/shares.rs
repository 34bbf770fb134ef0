//! The agent's supervisor of each share: it starts a shepherd, relays for it, and reports its end.

use mpictl_common::ids::AttemptId;
use mpictl_common::states::State;
use mpictl_common::verdict;
use mpictl_proto::v1::{self as pb, Milestone, from_node, news, order};
use mpictl_shepherd::rank_set::STUCK_SHEPHERD;

use super::Machine;
use crate::checker::Situation;
use crate::environment::{Environment, Ms, earliest, node_name};
use crate::shepherd::{FromAgent, Shepherd};

/// How long after the end of a lease the agent kills a shepherd that does not answer.
const LEASE_ANSWER_TIMEOUT: Ms = 500;

/// A share from its Assign until it is reported as released.
pub(super) struct Held {
    /// The shepherd, until the agent has seen it exit.
    pub shepherd: Option<Shepherd>,
    pub released: bool,
    /// What to say if the shepherd goes before it is released.
    verdict: pb::Verdict,
    /// The length of the coordinator's half of the lease, and when that was last renewed.
    lease: Option<(Ms, Ms)>,
}

impl Machine {
    pub(super) fn shares_due(&self) -> Option<Ms> {
        let due = |held: &Held| earliest([held.shepherd.as_ref()?.outbox.due(), held.kill_at()]);
        self.shares.values().filter_map(due).min()
    }

    /// Takes back the shepherds of the last agent.
    pub(super) fn adopt(&mut self, env: &mut Environment) {
        for shepherd in self.shares.values_mut().filter_map(|held| held.shepherd.as_mut()) {
            // What it said to the last agent is lost.
            while shepherd.outbox.receive(Ms::MAX).is_some() {}
            if shepherd.exited {
                shepherd.outbox.send(env.now, None);
            } else if shepherd.has_ranks() {
                env.checker.note(Situation::ShepherdAdopted);
            }
        }
        self.tell_all(|| FromAgent::Repeat, env);
    }

    pub(super) fn obey(&mut self, id: AttemptId, order: order::Kind, env: &mut Environment) {
        env.trace(format_args!("n{} hears of {id}: {order:?}", self.node));
        env.eventful = true;
        if let order::Kind::Assign(pb::Assign { epoch, .. })
        | order::Kind::Release(pb::Release { epoch }) = order
        {
            self.last_epoch = epoch;
        }
        match (order, self.shares.get_mut(&id)) {
            (order::Kind::Assign(assign), None) => {
                let (place, beat) = ((self.node, self.cores.clone()), beat(self.renewed_at));
                let shepherd = Some(Shepherd::start(place, id, &assign, beat, env));
                let verdict = verdict::internal("the shepherd died");
                let lease = assign.lease.map(|lease| (lease.coordinator_ms, self.renewed_at));
                self.shares.insert(id, Held { shepherd, released: false, verdict, lease });
            }
            (order::Kind::Release(_), _) => self.release(id, env),
            (order::Kind::Assign(_), Some(_)) | (_, None) => {}
            (order, Some(held)) => held.tell(FromAgent::Order(order.into()), env),
        }
    }

    /// Releases a share that a Welcome named.
    pub(super) fn release_stale(&mut self, id: AttemptId, env: &mut Environment) {
        let shepherd = self.shares.get(&id).and_then(|held| held.shepherd.as_ref());
        if shepherd.is_some_and(Shepherd::has_ranks) {
            env.checker.note(Situation::StaleShareHadRanks);
        }
        self.release(id, env);
    }

    /// Has everything said again, on a new link.
    pub(super) fn repeat_all(&mut self, env: &mut Environment) {
        self.tell_all(|| FromAgent::Repeat, env);
        self.held().collect::<Vec<_>>().into_iter().for_each(|id| self.report_end(id, env));
    }

    /// Kills the share's shepherd if it is frozen past its lease, and passes on what it has said.
    pub(super) fn supervise(&mut self, id: AttemptId, env: &mut Environment) {
        if let Some(held) = self.shares.get_mut(&id)
            && held.kill_at().is_some_and(|at| at <= env.now)
        {
            env.checker.note(Situation::FrozenPastLease);
            held.verdict = verdict::node_lost(&node_name(self.node), STUCK_SHEPHERD);
            held.shepherd.iter_mut().for_each(|shepherd| shepherd.exit(env));
        }
        let linked = self.is_linked();
        while let Some(held) = self.shares.get_mut(&id)
            && let Some(said) = held.shepherd.as_mut().and_then(|it| it.outbox.receive(env.now))
        {
            let Some(news) = said else {
                held.shepherd = None;
                return self.report_end(id, env);
            };
            if let news::Kind::Report(report) = &news {
                if report.failure.as_ref().is_some_and(|it| it.reason() == pb::Reason::NodeLost) {
                    held.verdict = verdict::node_lost(&node_name(self.node), "its lease ran out");
                }
                let ranks_ended = report.state().is_final() || report.milestone() > Milestone::None;
                if linked && ranks_ended && !report.drained {
                    held.tell(FromAgent::Delivered, env);
                }
            }
            if !held.released {
                self.send_news(id, news, env);
            }
        }
    }

    pub(super) fn beat(&mut self, renewed_at: Ms, env: &mut Environment) {
        self.renewed_at = renewed_at;
        let wanted = self.shares.values_mut().filter(|held| !held.released);
        for (_, start) in wanted.filter_map(|held| held.lease.as_mut()) {
            *start = renewed_at.max(*start);
        }
        self.tell_all(|| FromAgent::Beat(beat(renewed_at)), env);
    }

    pub(super) fn tell_all(&mut self, message: impl Fn() -> FromAgent, env: &mut Environment) {
        self.shares.values_mut().for_each(|held| held.tell(message(), env));
    }

    fn release(&mut self, id: AttemptId, env: &mut Environment) {
        if let Some(held) = self.shares.get_mut(&id) {
            held.tell(FromAgent::Order(order::Kind::Release(pb::Release::default()).into()), env);
            held.released = true;
        }
        self.report_end(id, env);
    }

    /// Says Broken or Released, if the share has no shepherd and there is a link to say it on.
    fn report_end(&mut self, id: AttemptId, env: &mut Environment) {
        let news = match self.shares.get(&id) {
            _ if !self.is_linked() => return,
            Some(Held { shepherd: Some(_), .. }) => return,
            None | Some(Held { released: true, .. }) => {
                self.shares.remove(&id);
                news::Kind::Released(pb::Released {})
            }
            Some(Held { verdict, .. }) => {
                env.checker.note(Situation::ShareBroken);
                news::Kind::Broken(pb::Broken {
                    verdict: Some(verdict.clone()),
                    ..Default::default()
                })
            }
        };
        self.send_news(id, news, env);
    }

    fn send_news(&self, id: AttemptId, kind: news::Kind, env: &mut Environment) {
        let news = pb::ShareNews { id: Some(id.into()), news: Some(pb::News { kind: Some(kind) }) };
        self.send(from_node::Message::News(news), env);
    }
}

impl Held {
    /// When the shepherd must be killed, if it will still be frozen then.
    fn kill_at(&self) -> Option<Ms> {
        let at = self.lease.map(|(length, start)| start + length + LEASE_ANSWER_TIMEOUT)?;
        self.shepherd.as_ref()?.is_frozen_at(at).then_some(at)
    }

    /// Sends the shepherd a message, unless it has had its Release.
    fn tell(&mut self, message: FromAgent, env: &mut Environment) {
        if let Some(shepherd) = self.shepherd.as_mut().filter(|_| !self.released) {
            shepherd.inbox.send(env.soon(), message);
        }
    }
}

fn beat(renewed_at_ms: Ms) -> pb::Beat {
    pb::Beat { renewed_at_ms, coordinator_is_there: false }
}
