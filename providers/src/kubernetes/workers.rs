//! Decides what is done about each of a job's worker pods. It does no I/O.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Instant;

use mpictl_common::demand::Wanted;
use mpictl_common::ids::NodeName;
use mpictl_common::units::count;
use mpictl_common::verdict;
use mpictl_proto::v1::Verdict;

use super::pod_state::{PodState, PullFailures};
use crate::link::ProviderMessage;

/// What must be done about a pod. Its name is also that of its node.
#[derive(Debug)]
pub enum Action {
    HandOver(NodeName),
    Delete(NodeName),
    /// Create no pod for a while, since one did not start for this cause.
    Pause(String),
    Tell(ProviderMessage),
}

struct Worker {
    created_at: Instant,
    state: PodState,
    pulls: PullFailures,
    has_joined: bool,
}

impl Worker {
    fn is_leaving(&self) -> bool {
        matches!(self.state, PodState::Leaving(_))
    }
}

/// The pods that have been created and have not ended.
pub struct Workers {
    ranks_per_pod: u32,
    pods: BTreeMap<NodeName, Worker>,
    /// A pod has gone, so the room that the job's first pods had may not be free yet.
    pub has_lost_one: bool,
    /// Some pod has joined, so the manifest is sound.
    is_proven: bool,
}

impl Workers {
    pub fn new(ranks_per_pod: u32) -> Self {
        Self {
            ranks_per_pod: ranks_per_pod.max(1),
            pods: BTreeMap::new(),
            has_lost_one: false,
            is_proven: false,
        }
    }

    /// Counts the pods that are still to be created.
    pub fn lacking(&self, wanted: &Wanted) -> u32 {
        self.needed(wanted).saturating_sub(self.starting().count() as u32)
    }

    /// Whether the job can start once the pods that exist have joined.
    pub fn has_enough(&self, wanted: &Wanted) -> bool {
        self.starting().count() as u32 >= wanted.required_ranks().div_ceil(self.ranks_per_pod)
    }

    pub fn created(&mut self, name: NodeName, now: Instant) {
        let state = PodState::Unscheduled(None);
        self.pods.insert(
            name,
            Worker { created_at: now, state, pulls: PullFailures::default(), has_joined: false },
        );
    }

    /// Takes in what the coordinator wants, and the time. Returns a verdict if a pod cannot be had.
    pub fn review(&mut self, wanted: &Wanted, now: Instant) -> Result<Vec<Action>, Verdict> {
        let (mut unpulled, mut actions) = (Vec::new(), Vec::new());
        for (name, worker) in &mut self.pods {
            worker.has_joined |= wanted.nodes.contains_key(name);
            self.is_proven |= worker.has_joined;
            unpulled
                .extend(worker.pulls.judge(&worker.state, now).map(|cause| (name.clone(), cause)));
        }
        for (name, cause) in unpulled {
            actions.extend(self.replace_unstarted(name, &cause)?);
        }
        let dead = self.pods.keys().filter(|name| wanted.nodes.get(name) == Some(&false));
        // A spawn that was refused leaves pods that nothing waits for.
        let cannot_join_yet = |(_, it): &(_, &Worker)| it.state != PodState::Running;
        let surplus = self.starting().filter(|_| wanted.ranks == 0).filter(cannot_join_yet);
        let unwanted: Vec<_> = dead.chain(surplus.map(|(name, _)| name)).cloned().collect();
        actions.extend(unwanted.into_iter().map(|name| self.give_up(name)));
        Ok(actions)
    }

    /// Takes in a pod's state. Returns a verdict if another pod would most likely fail in the same way.
    pub fn changed(&mut self, name: NodeName, state: PodState) -> Result<Vec<Action>, Verdict> {
        let Some(worker) = self.pods.get_mut(&name) else {
            // It has been given up, or the answer to its creation was lost.
            let is_going = matches!(state, PodState::Leaving(_) | PodState::Ended(_));
            return Ok(if is_going { Vec::new() } else { vec![Action::Delete(name)] });
        };
        let was = std::mem::replace(&mut worker.state, state.clone());
        Ok(match state {
            _ if was == state => Vec::new(),
            PodState::Unscheduled(_) | PodState::Preparing | PodState::PullFailed(_) => Vec::new(),
            PodState::Running => vec![Action::HandOver(name)],
            PodState::Broken(cause) => self.replace_unstarted(name, &cause)?,
            PodState::Leaving(cause) => {
                self.has_lost_one = true;
                vec![Action::Tell(ProviderMessage::Preempting(name, cause))]
            }
            PodState::Ended(end) if worker.has_joined || end.was_taken_away => {
                let tell = if end.is_confirmed {
                    ProviderMessage::Lost
                } else {
                    ProviderMessage::Abandoned
                };
                vec![Action::Tell(tell(name.clone(), end.cause)), self.give_up(name)]
            }
            PodState::Ended(end) => self.replace_unstarted(name, &end.cause)?,
        })
    }

    /// Takes in that a pod is gone. Unless it was seen to end, its ranks may still be running.
    pub fn removed(&mut self, name: NodeName) -> Option<Action> {
        let cause = match self.pods.remove(&name)?.state {
            PodState::Leaving(cause) => cause,
            _ => "its pod was deleted".to_owned(),
        };
        self.has_lost_one = true;
        Some(Action::Tell(ProviderMessage::Abandoned(name, cause)))
    }

    /// Returns the pods that should be in a list that was asked for at this time, and are not.
    pub fn missing_from(&self, listed: &BTreeSet<NodeName>, asked_at: Instant) -> Vec<NodeName> {
        let missing = self
            .pods
            .iter()
            .filter(|(name, it)| it.created_at <= asked_at && !listed.contains(name));
        missing.map(|(name, _)| name.clone()).collect()
    }

    /// Says whether a pod is still waiting for its handover to begin or end.
    pub fn awaits_handover(&self, name: &NodeName) -> bool {
        self.pods.get(name).is_some_and(|it| it.state == PodState::Running && !it.has_joined)
    }

    /// Returns a pod of which only its events can say why it has not started.
    pub fn one_preparing(&self) -> Option<&NodeName> {
        self.starting().find(|(_, it)| it.state == PodState::Preparing).map(|(name, _)| name)
    }

    /// Says how many pods are ready, and why one is not. `otherwise` is a reason from elsewhere.
    pub fn progress(&self, wanted: &Wanted, otherwise: Option<&str>) -> String {
        let ready =
            self.pods.values().filter(|it| it.has_joined && !it.is_leaving()).count() as u32;
        let why = self.starting().find_map(|(_, it)| match &it.state {
            PodState::Unscheduled(why) => why.as_deref(),
            PodState::PullFailed(why) => Some(why),
            _ => None,
        });
        let text = format!("{ready} of {} ready", count(ready + self.needed(wanted), "pod"));
        why.or(otherwise).into_iter().fold(text, |text, why| format!("{text}; {why}"))
    }

    fn needed(&self, wanted: &Wanted) -> u32 {
        wanted.ranks.div_ceil(self.ranks_per_pod)
    }

    /// Lists the pods whose agents are still expected.
    fn starting(&self) -> impl Iterator<Item = (&NodeName, &Worker)> {
        self.pods.iter().filter(|(_, it)| !it.has_joined && !it.is_leaving())
    }

    /// Gives up a pod that did not start. Returns a verdict instead, unless another one has started.
    fn replace_unstarted(&mut self, name: NodeName, cause: &str) -> Result<Vec<Action>, Verdict> {
        let text = format!("worker {name} did not start: {cause}");
        match self.is_proven {
            true => Ok(vec![Action::Pause(text), self.give_up(name)]),
            false => Err(verdict::internal(text)),
        }
    }

    fn give_up(&mut self, name: NodeName) -> Action {
        self.pods.remove(&name);
        self.has_lost_one = true;
        Action::Delete(name)
    }
}

#[cfg(test)]
mod tests {
    use super::super::pod_state::PodEnd;
    use super::*;

    /// A cluster in which pods start, join, and are taken away at any moment, with or without notice.
    #[test]
    fn whatever_is_taken_away_the_job_ends_up_with_just_the_pods_that_it_needs() {
        for seed in 0..300 {
            let (mut random, now) = (fastrand::Rng::with_seed(seed), Instant::now());
            let needed = random.u32(1..6);
            let (mut workers, mut wanted) = (Workers::new(2), Wanted::default());
            let (mut cluster, mut handed_over) = (BTreeMap::new(), BTreeSet::new());
            for step in 0..600 {
                wanted.ranks =
                    2 * (needed - wanted.nodes.values().filter(|alive| **alive).count() as u32);
                let mut actions = workers.review(&wanted, now).unwrap();
                if workers.lacking(&wanted) > 0 {
                    let name: NodeName = format!("w{step}").parse().unwrap();
                    workers.created(name.clone(), now);
                    cluster.insert(name, PodState::Preparing);
                }
                let (name, state) = random.choice(cluster.clone()).unwrap();
                let end = PodEnd {
                    cause: "evicted".into(),
                    was_taken_away: true,
                    is_confirmed: random.bool(),
                };
                let next = match (random.u8(..12), state) {
                    (0, _) if step < 200 => Some(PodState::Leaving("evicted".into())),
                    (1, _) if step < 200 => None,
                    (_, PodState::Leaving(_)) => Some(PodState::Ended(end)),
                    (_, _) => Some(PodState::Running),
                };
                if next == Some(PodState::Running) && handed_over.contains(&name) {
                    wanted.nodes.entry(name.clone()).or_insert(true);
                }
                match next {
                    Some(next) => {
                        cluster.insert(name.clone(), next.clone());
                        actions.extend(workers.changed(name, next).unwrap());
                    }
                    None => {
                        actions.extend(cluster.remove(&name).and_then(|_| workers.removed(name)))
                    }
                }
                for action in actions {
                    match action {
                        Action::HandOver(name) => assert!(handed_over.insert(name), "seed {seed}"),
                        Action::Delete(name) => drop(cluster.remove(&name)),
                        Action::Tell(
                            ProviderMessage::Lost(name, _)
                            | ProviderMessage::Abandoned(name, _)
                            | ProviderMessage::Preempting(name, _),
                        ) => drop(wanted.nodes.entry(name).and_modify(|alive| *alive = false)),
                        other => panic!("{other:?}"),
                    }
                }
                let live =
                    cluster.values().filter(|it| !matches!(it, PodState::Leaving(_))).count();
                assert!(live <= needed as usize, "seed {seed}");
            }
            assert_eq!((cluster.len(), wanted.ranks), (needed as usize, 0), "seed {seed}");
        }
    }

    #[test]
    fn a_pod_that_does_not_start_ends_the_job_only_if_none_has_joined() {
        let [first, second] = ["first", "second"].map(|name| name.parse::<NodeName>().unwrap());
        let end =
            PodEnd { cause: "it was refused".into(), was_taken_away: false, is_confirmed: false };
        for has_joined in [false, true] {
            let (mut workers, now) = (Workers::new(1), Instant::now());
            let mut wanted = Wanted { ranks: 2, ..Wanted::default() };
            workers.created(first.clone(), now);
            workers.created(second.clone(), now);
            wanted.nodes.extend(has_joined.then(|| (first.clone(), true)));
            workers.review(&wanted, now).unwrap();
            let actions = workers.changed(second.clone(), PodState::Ended(end.clone()));
            assert_eq!(
                matches!(actions.as_deref(), Ok([Action::Pause(_), Action::Delete(_)])),
                has_joined
            );
            assert_eq!(actions.is_err(), !has_joined);
        }
    }

    #[test]
    fn a_pod_that_only_a_controller_has_ended_may_still_have_ranks() {
        let (mut workers, name) = (Workers::new(1), "w".parse::<NodeName>().unwrap());
        workers.created(name.clone(), Instant::now());
        let end =
            PodEnd { cause: "its node is gone".into(), was_taken_away: true, is_confirmed: false };
        let actions = workers.changed(name, PodState::Ended(end)).unwrap();
        assert!(matches!(actions[0], Action::Tell(ProviderMessage::Abandoned(..))));
    }

    #[test]
    fn a_list_that_is_older_than_a_pod_does_not_lose_it() {
        let (mut workers, asked_at) = (Workers::new(1), Instant::now());
        let [old, new] = ["old", "new"].map(|name| name.parse::<NodeName>().unwrap());
        workers.created(old.clone(), asked_at);
        workers.created(new, asked_at + std::time::Duration::from_millis(1));
        assert_eq!(workers.missing_from(&BTreeSet::new(), asked_at), [old]);
    }
}
