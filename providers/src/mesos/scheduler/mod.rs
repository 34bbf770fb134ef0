//! The framework's decisions: events and demand in, calls and news out. It has no I/O and no clock.
//!
//! ```text
//! Starting -> Joined    its agent has registered with the coordinator
//! either   -> Leaving   the job is over or has no use for it; KILL is repeated at each heartbeat
//! any      -> forgotten Mesos says that it has ended, or cannot vouch for it
//! ```
//!
//! Every offer is answered in the step that brings it. A call may be lost with its stream, so each
//! new subscription says again what still holds, and asks after every task.

mod progress;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use mpictl_common::demand::Wanted;
use mpictl_common::ids::NodeName;
use mpictl_common::spec::Spec;
use mpictl_common::verdict;
use mpictl_proto::v1::Verdict;
use serde_json::Value;

use super::choice::Candidates;
use super::event::Event;
use super::offer::{Amounts, Machine, Offer};
use super::plan::{Lack, Plan};
use super::status::{Status, TaskOutcome};

/// How long the master keeps what we declined from us. A larger offer gets through regardless, and
/// REVIVE lifts all three.
const REFUSE_UNFIT: Duration = Duration::from_secs(120);
const REFUSE_UNUSED: Duration = Duration::from_secs(5);
const REFUSE_WHILE_ARRANGING: Duration = Duration::from_secs(1);
/// A machine that loses this many tasks before they are of use is not tried again.
const MAX_LOSSES: u32 = 3;
const GIVEN_BACK: &str = "its task was given back to Mesos";

/// A call that the scheduler wants made to the master.
#[derive(Debug)]
pub enum Call {
    /// Accepts an offer with these tasks. The rest of the offer is refused for the time in
    /// `refuse`.
    Launch {
        offer: String,
        tasks: Vec<TaskLaunch>,
        refuse: Duration,
    },
    Decline {
        offers: Vec<String>,
        refuse: Duration,
    },
    Acknowledge {
        task: TaskId,
        uuid: String,
    },
    Kill(TaskId),
    Reconcile(Vec<TaskId>),
    Suppress,
    Revive,
}

#[derive(Debug, Clone)]
pub struct TaskId {
    pub task: String,
    pub machine: String,
}

/// A task to launch. Its id is the name of its node.
#[derive(Debug)]
pub struct TaskLaunch {
    pub node: NodeName,
    pub machine: Arc<Machine>,
    pub ranks: u32,
    pub amounts: Amounts,
    pub resources: Vec<Value>,
}

/// What is to be done, in the order of the fields.
#[derive(Debug, Default)]
pub struct Effects {
    pub failure: Option<Verdict>,
    pub lost: Vec<(NodeName, String)>,
    /// Tasks that Mesos has lost touch with, which may still be running.
    pub abandoned: Vec<(NodeName, String)>,
    pub calls: Vec<Call>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Stage {
    Starting,
    Joined,
    Leaving,
}

/// Whether the master is known to know a task.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Confirmation {
    /// It was launched since the last heartbeat.
    Awaited,
    Overdue,
    Heard,
}

struct Task {
    machine: Arc<Machine>,
    ranks: u32,
    for_spawn: bool,
    stage: Stage,
    confirmation: Confirmation,
}

/// The state of one job's tasks, and of the offers that it has seen.
pub struct Scheduler {
    /// Its job has the size that is being gathered: an elastic one gets its smallest first.
    plan: Plan,
    /// The job as it was submitted.
    spec: Spec,
    wanted: Wanted,
    tasks: BTreeMap<NodeName, Task>,
    launched: u64,
    /// What is left of the latest offer of each usable machine to each role, while something lacks.
    seen: BTreeMap<(String, String), Offer>,
    /// Some machine has made a second offer, so every machine has probably made one.
    surveyed: bool,
    /// The machines that the job cannot use, by id, with why.
    unfit: BTreeMap<String, Unfit>,
    losses: BTreeMap<String, u32>,
    /// The ranks that lacked after the last step, unless the stream is new.
    lacked: Option<u32>,
    stopped: bool,
    effects: Effects,
}

/// Why the job cannot use a machine.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Unfit {
    /// Its offer failed this test, which is made again on the next offer.
    Offer(String),
    /// An agent that was started there failed this test.
    Agent(String),
    /// It kept losing tasks. This is the cause of the last loss.
    Losses(String),
}

impl Task {
    fn id(&self, node: &NodeName) -> TaskId {
        TaskId { task: node.to_string(), machine: self.machine.id.clone() }
    }
}

impl Scheduler {
    pub fn new(plan: Plan) -> Self {
        Self {
            spec: plan.spec.clone(),
            plan,
            wanted: Wanted::default(),
            tasks: BTreeMap::new(),
            launched: 0,
            seen: BTreeMap::new(),
            surveyed: false,
            unfit: BTreeMap::new(),
            losses: BTreeMap::new(),
            lacked: None,
            stopped: false,
            effects: Effects::default(),
        }
    }

    /// Takes an event from the master.
    pub fn hear(&mut self, event: Event) {
        match event {
            Event::Subscribed { .. } => {
                self.lacked = None;
                self.tasks.values_mut().for_each(|task| task.confirmation = Confirmation::Overdue);
                self.repeat();
            }
            Event::Heartbeat => self.repeat(),
            Event::Offers(offers) => self.answer(offers),
            Event::Update(status) => self.update(&status),
            Event::AgentGone(gone) => self.seen.retain(|(machine, _), _| *machine != gone),
            Event::Error(_) | Event::Other => {}
        }
    }

    /// Takes the coordinator's latest demand, and gives back the tasks that are of no use to it.
    pub fn want(&mut self, wanted: Wanted) {
        let mut useless = Vec::new();
        for (node, task) in self.tasks.iter_mut().filter(|(_, task)| task.stage != Stage::Leaving) {
            let alive = wanted.nodes.get(node).copied();
            if let Some(test) = wanted.unfit.get(node) {
                self.unfit.insert(task.machine.id.clone(), Unfit::Agent(test.clone()));
                useless.push(node.clone());
            } else if alive == Some(false) || (alive.is_none() && task.stage == Stage::Joined) {
                useless.push(node.clone());
            } else if task.for_spawn && wanted.unplaced.is_some() {
                // A new attempt lacks room, and this task has no part in its layout.
                useless.push(node.clone());
            } else if alive.is_some() {
                task.stage = Stage::Joined;
            }
        }
        // An agent may register after its task has been given up.
        let is_held = |node| self.tasks.get(node).is_some_and(|task| task.stage != Stage::Leaving);
        let strays = wanted.nodes.iter().filter(|(node, alive)| **alive && !is_held(*node));
        self.effects.lost.extend(strays.map(|(node, _)| (node.clone(), GIVEN_BACK.into())));
        self.plan.spec =
            if wanted.unplaced.is_some() { self.spec.smallest() } else { self.spec.clone() };
        self.wanted = wanted;
        useless.iter().for_each(|node| self.give_back(node));
    }

    /// The job is over: kills every task, and launches no more.
    pub fn close(&mut self) {
        self.stopped = true;
        self.tasks.keys().cloned().collect::<Vec<_>>().iter().for_each(|it| self.give_back(it));
    }

    pub fn has_tasks(&self) -> bool {
        !self.tasks.is_empty()
    }

    pub fn is_satisfied(&self) -> bool {
        self.lack().ranks() == 0
    }

    /// Ends a step, and returns what is to be done. Offers are suppressed or revived as the job's
    /// needs have changed.
    pub fn effects(&mut self) -> Effects {
        let lacking = self.lack().ranks();
        match self.lacked.replace(lacking) {
            Some(0) if lacking == 0 => {}
            _ if lacking == 0 => {
                self.effects.calls.push(Call::Suppress);
                self.seen.clear();
                self.surveyed = false;
            }
            Some(before) if lacking <= before => {}
            _ => self.effects.calls.push(Call::Revive),
        }
        std::mem::take(&mut self.effects)
    }

    fn held(&self) -> impl Iterator<Item = &Task> {
        self.tasks.values().filter(|task| task.stage != Stage::Leaving)
    }

    /// Whether the tasks that are wanted now are for a spawn, and not for world 0.
    fn is_for_spawn(&self) -> bool {
        self.wanted.unplaced.is_none() && self.wanted.optional_ranks == 0
    }

    fn lack(&self) -> Lack {
        let for_spawn = self.is_for_spawn();
        let mut lack = match for_spawn {
            _ if self.stopped => return Lack::Ranks(0),
            false => self.plan.whole(),
            true => Lack::Ranks(self.wanted.ranks),
        };
        for task in self.held().filter(|task| !for_spawn || task.stage == Stage::Starting) {
            lack.meet(task.ranks);
        }
        lack
    }

    fn give_back(&mut self, node: &NodeName) {
        if let Some(task) = self.tasks.get_mut(node).filter(|task| task.stage != Stage::Leaving) {
            task.stage = Stage::Leaving;
            self.effects.calls.push(Call::Kill(task.id(node)));
            self.effects.lost.push((node.clone(), GIVEN_BACK.into()));
        }
    }

    /// Says again what may have been lost: kills the leaving tasks, and asks after those that the
    /// master has not confirmed.
    fn repeat(&mut self) {
        let mut doubted = Vec::new();
        for (node, task) in &mut self.tasks {
            match (task.stage, task.confirmation) {
                (Stage::Leaving, _) => self.effects.calls.push(Call::Kill(task.id(node))),
                (_, Confirmation::Awaited) => task.confirmation = Confirmation::Overdue,
                (_, Confirmation::Overdue) => doubted.push(task.id(node)),
                (_, Confirmation::Heard) => {}
            }
        }
        if !doubted.is_empty() {
            self.effects.calls.push(Call::Reconcile(doubted));
        }
    }

    fn update(&mut self, status: &Status) {
        let id = TaskId { task: status.task.clone(), machine: status.machine.clone() };
        if let Some(uuid) = status.uuid.clone() {
            self.effects.calls.push(Call::Acknowledge { task: id.clone(), uuid });
        }
        let Ok(node) = status.task.parse::<NodeName>() else { return };
        if status.outcome() == TaskOutcome::Alive {
            match self.tasks.get_mut(&node) {
                Some(task) => task.confirmation = Confirmation::Heard,
                None => self.effects.calls.push(Call::Kill(id)),
            }
            return;
        }
        let Some(task) = self.tasks.remove(&node).filter(|task| task.stage != Stage::Leaving)
        else {
            return;
        };
        let cause = status.cause();
        let is_needed = !self.stopped && !self.wanted.are_all_optional();
        if task.stage == Stage::Starting && status.outcome() == TaskOutcome::Failed && is_needed {
            self.stopped = true;
            let cause = format!("before its agent started, {cause}");
            self.effects.failure = Some(verdict::node_lost(&node, cause));
        }
        if task.stage == Stage::Starting || self.wanted.unplaced.is_some() {
            let losses = self.losses.entry(task.machine.id.clone()).or_default();
            *losses += 1;
            if *losses >= MAX_LOSSES {
                self.unfit.insert(task.machine.id.clone(), Unfit::Losses(cause.clone()));
            }
        }
        match status.may_still_run() {
            true => self.effects.abandoned.push((node, cause)),
            false => self.effects.lost.push((node, cause)),
        }
    }

    /// Accepts or declines each of these offers.
    fn answer(&mut self, offers: Vec<Offer>) {
        let (mut batch, unfit): (Vec<_>, Vec<_>) =
            offers.into_iter().partition(|offer| self.check_machine(&offer.machine));
        self.decline(unfit.into_iter().map(|offer| offer.id).collect(), REFUSE_UNFIT);
        let mut tasks: Vec<Vec<TaskLaunch>> = batch.iter().map(|_| Vec::new()).collect();
        if !self.is_satisfied() {
            self.surveyed |= self.remember(&batch);
            for (index, ranks) in self.choose(&batch) {
                tasks[index].extend(self.launch(&mut batch[index], ranks));
            }
            self.remember(&batch);
        }
        let layout = self.plan.spec.layout();
        let arranging = (layout.spread.is_some() || layout.pack.is_some()) && !self.is_satisfied();
        let refuse = if arranging { REFUSE_WHILE_ARRANGING } else { REFUSE_UNUSED };
        let mut unused = Vec::new();
        for (offer, tasks) in batch.into_iter().zip(tasks) {
            match tasks.is_empty() {
                true => unused.push(offer.id),
                false => self.effects.calls.push(Call::Launch { offer: offer.id, tasks, refuse }),
            }
        }
        self.decline(unused, refuse);
    }

    /// Tests a machine, records the result, and says whether the job may use it.
    fn check_machine(&mut self, machine: &Machine) -> bool {
        if matches!(self.unfit.get(&machine.id), None | Some(Unfit::Offer(_))) {
            match self.plan.unmet(machine) {
                Some(test) => self.unfit.insert(machine.id.clone(), Unfit::Offer(test.to_owned())),
                None => self.unfit.remove(&machine.id),
            };
        }
        !self.unfit.contains_key(&machine.id)
    }

    /// Records these offers as their machines' latest. Says whether any of the machines had made
    /// one before.
    fn remember(&mut self, batch: &[Offer]) -> bool {
        let before = self.seen.len();
        let key = |offer: &Offer| (offer.machine.id.clone(), offer.role.clone());
        self.seen.extend(batch.iter().map(|offer| (key(offer), offer.clone())));
        self.seen.len() < before + batch.len()
    }

    fn usable(&self) -> impl Iterator<Item = &Offer> {
        self.seen.values().filter(|offer| !self.unfit.contains_key(&offer.machine.id))
    }

    fn choose(&mut self, batch: &[Offer]) -> Vec<(usize, u32)> {
        let (seen, surveyed) = (self.usable().collect(), self.surveyed);
        let candidates = Candidates { plan: &self.plan, batch, seen, surveyed };
        let held: Vec<_> = self.held().map(|task| (&*task.machine, task.ranks)).collect();
        let choice = match self.is_for_spawn() {
            false => candidates.for_job(&held),
            true => candidates.for_spawn(self.lack()),
        };
        // A job that can run keeps its tasks.
        if choice.afresh && self.wanted.unplaced.is_none() {
            return Vec::new();
        }
        if choice.afresh {
            self.tasks.keys().cloned().collect::<Vec<_>>().iter().for_each(|it| self.give_back(it));
        }
        choice.picks
    }

    fn launch(&mut self, offer: &mut Offer, ranks: u32) -> Option<TaskLaunch> {
        self.launched += 1;
        // Ranks are dealt in order of name, so those of one host come together.
        let named = |stem: &str| format!("{stem}-{}", self.launched).parse::<NodeName>();
        let node = named(&offer.machine.host).or_else(|_| named("task")).ok()?;
        let (machine, amounts) = (Arc::clone(&offer.machine), self.plan.task(ranks));
        let task = Task {
            machine: Arc::clone(&machine),
            ranks,
            for_spawn: self.is_for_spawn(),
            stage: Stage::Starting,
            confirmation: Confirmation::Awaited,
        };
        self.tasks.insert(node.clone(), task);
        Some(TaskLaunch { node, machine, ranks, amounts, resources: offer.cut(amounts) })
    }

    fn decline(&mut self, offers: Vec<String>, refuse: Duration) {
        if !offers.is_empty() {
            self.effects.calls.push(Call::Decline { offers, refuse });
        }
    }
}
