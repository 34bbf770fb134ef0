//! A second coordinator, which takes over when the leader's lease on the store has run out.
//!
//! The former leader lives on, as one would whose clock stood still. Nodes that have met its successor still dial it.

use mpictl_common::ids::NodeName;
use mpictl_coordinator::cluster::{Cluster, Effect, Event, Hello};

use super::{Coordinator, time};
use crate::checker::Situation;
use crate::environment::{Environment, Ms};
use crate::network::Ending;

#[derive(Default)]
pub struct Succession {
    /// When the standby takes over.
    due: Option<Ms>,
    /// The former leader, with its term.
    former: Option<(Cluster, u64)>,
}

impl Succession {
    pub fn due(&self) -> Option<Ms> {
        self.due
    }

    /// The leader has crashed, and is started again instead.
    pub fn cancel(&mut self) {
        self.due = None;
    }
}

impl Coordinator {
    /// Keeps the leader from its store, and has the standby take over at `until`. Meanwhile the leader goes on
    /// serving nodes and clients, unless it is frozen.
    pub fn cut_off_from_store(&mut self, until: Ms) {
        if self.cluster.is_some() && self.succession.due.is_none() {
            (self.succession.due, self.disk.out_of_reach_until) = (Some(until), until);
        }
    }

    pub(super) fn take_over_if_due(&mut self, env: &mut Environment) {
        if self.succession.due.is_none_or(|due| env.now < due) {
            return;
        }
        env.trace(format_args!("the standby takes over"));
        env.checker.note(Situation::StandbyTookOver);
        let former = self.cluster.take();
        self.crash(env.now, Ending::Silence, env);
        let term = &mut self.disk.contents.epoch.term;
        self.succession.former = former.map(|former| (former, *term));
        *term += 1;
    }

    /// Says whether a node that knows a later term has dialled the former leader, and checks what that one does.
    pub(super) fn reaches_former_leader(
        &mut self,
        node: &NodeName,
        hello: &Hello,
        env: &mut Environment,
    ) -> bool {
        let is_later = |term: u64| hello.last_epoch.is_some_and(|seen| seen.term > term);
        let Some((mut former, _)) = self.succession.former.take_if(|(_, term)| is_later(*term))
        else {
            return false;
        };
        env.checker.note(Situation::FormerLeaderDialled);
        assert!(former.turns_away(node, hello), "the former leader has welcomed {node}");
        former.handle(Event::TurnedAway(hello.last_epoch), time(env));
        // The store refuses this write, which is how the former leader learns that it must step down.
        let effects = former.drain_effects(time(env));
        assert!(effects.iter().any(|effect| matches!(effect, Effect::SaveTerm(_))));
        true
    }
}
