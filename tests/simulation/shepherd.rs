//! The real [`RankSet`], driven as the shepherd program drives it, with ranks that follow a
//! [`Program`]. No other file of the simulation knows its interface.

use std::collections::{BTreeMap, BTreeSet};
use std::mem;
use std::time::Duration;

use bytes::Bytes;
use mpictl_common::ids::{AttemptId, ProcessId};
use mpictl_common::signal::Signal;
use mpictl_common::states::State;
use mpictl_common::units::millis;
use mpictl_common::{plan, verdict};
use mpictl_proto::v1::{self as pb, answer, news, order};
use mpictl_shepherd::rank_set::{Effect, Ending, Event, Exit, RankEvent, RankSet};

use crate::checker::{Cores, Situation};
use crate::environment::{Environment, Ms, earliest, node_name};
use crate::network::Pipe;
use crate::program::{Act, Flaw, Program};
use crate::stager::Stager;

#[derive(Debug)]
pub enum FromAgent {
    Order(Box<order::Kind>),
    Beat(pb::Beat),
    /// A new control connection, or a new link to the coordinator.
    Repeat,
    Closed,
    /// All output has reached the coordinator.
    Delivered,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Doing {
    NotStarted,
    Working { until: Ms },
    InBarrier,
    Asking(u64),
    Hanging,
    Dying { at: Ms, signal: Signal },
    Gone,
}

struct Rank {
    process: ProcessId,
    doing: Doing,
    answers: u32,
    barriers: u32,
}

pub struct Shepherd {
    pub inbox: Pipe<FromAgent>,
    /// What it has said to its agent. `None` comes last, when it has exited.
    pub outbox: Pipe<Option<news::Kind>>,
    pub exited: bool,
    share: RankSet,
    effects: Vec<Effect>,
    id: AttemptId,
    number: u32,
    /// Absent once its agent has forgotten it.
    cores: Option<Cores>,
    program: Program,
    /// The ranks, by slot. A rank's pid is its slot.
    ranks: Vec<Rank>,
    stager: Option<Stager>,
    /// The share that commits what all shares write to.
    committer: u32,
    /// It has been released, or has given up on its lease.
    is_leaving: bool,
    plans: BTreeMap<u32, pb::WorldPlan>,
    /// The last barrier of each world that this share has contributed to.
    contributed: BTreeMap<u32, u32>,
    /// The ranks of all shares that it has been told are dead.
    dead: BTreeSet<ProcessId>,
    /// It is getting ready, or is between two ranks' starts.
    busy_until: Option<Ms>,
    due: Option<Ms>,
    /// It does nothing until then, and its ranks stay alive.
    frozen_until: Ms,
}

impl Shepherd {
    pub fn start(
        (node, cores): (usize, Cores),
        id: AttemptId,
        assign: &pb::Assign,
        beat: pb::Beat,
        env: &mut Environment,
    ) -> Self {
        let ready_at = Some(env.soon());
        let mut shepherd = Self {
            inbox: Pipe::new(),
            outbox: Pipe::new(),
            exited: false,
            share: RankSet::new(node_name(node), assign, beat, clock(env)),
            effects: Vec::new(),
            id,
            number: assign.share,
            cores: Some(cores),
            program: env.programs[&id.job],
            ranks: Vec::new(),
            stager: None,
            committer: 0,
            is_leaving: false,
            plans: BTreeMap::new(),
            contributed: BTreeMap::new(),
            dead: BTreeSet::new(),
            busy_until: ready_at,
            due: ready_at,
            frozen_until: 0,
        };
        shepherd.add_world(assign.plan.as_ref().unwrap());
        shepherd.handle(Event::Prepared, env);
        shepherd
    }

    pub fn due(&self) -> Option<Ms> {
        let due = earliest([self.due, self.inbox.due()]).filter(|_| !self.exited);
        due.map(|due| due.max(self.frozen_until))
    }

    pub fn freeze(&mut self, until: Ms) {
        self.frozen_until = until.max(self.frozen_until);
    }

    pub fn is_frozen_at(&self, time: Ms) -> bool {
        !self.exited && time < self.frozen_until
    }

    pub fn thaw(&mut self) {
        self.frozen_until = 0;
    }

    /// Notes that its agent has forgotten it, and so may give its cores to others.
    pub fn give_up_cores(&mut self, env: &mut Environment) {
        self.cores = None;
        self.ranks.iter().for_each(|rank| env.checker.rank_forgotten(self.id, rank.process));
    }

    pub fn has_ranks(&self) -> bool {
        self.ranks.iter().any(Rank::is_alive)
    }

    pub fn step(&mut self, env: &mut Environment) {
        while let Some(heard) = self.inbox.receive(env.now) {
            self.hear(heard, env);
        }
        self.busy_until.take_if(|until| *until <= env.now);
        self.start_one(env);
        (0..self.ranks.len()).for_each(|slot| self.run(slot, env));
        if let Some(news) = self.stager.as_mut().and_then(|stager| stager.step(env)) {
            self.stager.take_if(|stager| !stager.is_watching());
            self.handle(Event::Files(news), env);
        }
        loop {
            self.share.tick(clock(env), &mut self.effects);
            if self.effects.is_empty() {
                break;
            }
            mem::take(&mut self.effects).into_iter().for_each(|it| self.carry_out(it, env));
        }
        let ranks = self.ranks.iter().filter_map(|rank| match rank.doing {
            Doing::Working { until: at } | Doing::Dying { at, .. } => Some(at),
            _ => None,
        });
        let stager = self.stager.as_ref().map(|stager| stager.due);
        let deadline = self.share.deadline().map(millis);
        self.due = earliest([deadline, self.busy_until, ranks.min(), stager]);
    }

    /// Ends the shepherd. Its ranks die with it.
    pub fn exit(&mut self, env: &mut Environment) {
        if !mem::replace(&mut self.exited, true) {
            for rank in self.ranks.iter_mut().filter(|rank| rank.is_alive()) {
                rank.doing = Doing::Gone;
                env.checker.rank_ended(self.id, rank.process, false);
            }
            self.outbox.send(env.soon(), None);
        }
    }

    fn handle(&mut self, event: Event, env: &Environment) {
        self.share.handle(event, clock(env), &mut self.effects);
    }

    fn hear(&mut self, heard: FromAgent, env: &mut Environment) {
        let event = match heard {
            FromAgent::Order(order) => {
                if let order::Kind::World(world) = &*order {
                    if self.share.is_new_world(world) {
                        self.add_world(world.plan.as_ref().unwrap());
                    }
                    env.checker.seen.extend(world.cancelled.then_some(Situation::WorldCancelled));
                }
                self.is_leaving |= matches!(*order, order::Kind::Release(_));
                Event::Order(*order)
            }
            FromAgent::Beat(beat) => Event::Beat(beat),
            FromAgent::Repeat => Event::Repeat,
            FromAgent::Closed => Event::AgentGone,
            FromAgent::Delivered => Event::Drained,
        };
        self.handle(event, env);
    }

    fn add_world(&mut self, plan: &pb::WorldPlan) {
        self.plans.insert(plan.world, plan.clone());
        self.ranks.extend(plan::ranks_of(plan, self.number).map(|rank| Rank {
            process: ProcessId { world: plan.world, rank },
            doing: Doing::NotStarted,
            answers: 0,
            barriers: 0,
        }));
    }

    fn start_one(&mut self, env: &mut Environment) {
        let next = self.share.next_to_start(clock(env)).filter(|_| self.busy_until.is_none());
        let Some(slot) = next else { return };
        let is_watched = self.stager.as_ref().is_some_and(Stager::is_watching);
        assert_eq!(
            is_watched, env.programs[&self.id.job].has_checkpoints,
            "{} starts a rank",
            self.id
        );
        self.busy_until = Some(env.soon());
        let process = self.ranks[slot].process;
        if !self.program.can_start(process) {
            return self.handle(Event::Unstartable(slot, verdict::internal("no program")), env);
        }
        env.trace(format_args!("rank {process} of {} starts", self.id));
        env.checker.rank_started(self.id, process, self.cores.as_ref());
        self.handle(Event::Rank(slot, RankEvent::Started { pid: slot as u32 }), env);
        self.handle(Event::Rank(slot, RankEvent::Initialized), env);
        self.work(slot, env);
    }

    fn work(&mut self, slot: usize, env: &mut Environment) {
        let until = env.now + env.rng.u64(..=self.program.work);
        self.ranks[slot].doing = Doing::Working { until };
    }

    fn run(&mut self, slot: usize, env: &mut Environment) {
        let Rank { process, doing, answers, barriers } = self.ranks[slot];
        match doing {
            Doing::Dying { at, signal } if at <= env.now => {
                return self.reap(slot, Ending::Signal(signal), env);
            }
            Doing::Working { until } if until <= env.now => {}
            _ => return,
        }
        match self.program.next(self.id, process, answers, barriers) {
            Act::Ask(request) => {
                self.ranks[slot].doing = Doing::Asking(self.share.ask(request, &mut self.effects));
            }
            Act::Barrier => self.enter_barrier(slot, env),
            Act::Hang => self.ranks[slot].doing = Doing::Hanging,
            Act::Fail(Flaw::Exits) => self.reap(slot, Ending::Code(3), env),
            Act::Fail(Flaw::Aborts) => {
                self.ranks[slot].doing = Doing::Hanging;
                self.handle(Event::Rank(slot, RankEvent::Aborted { code: 4 }), env);
            }
            Act::Fail(Flaw::Leaves) | Act::Finish => {
                self.handle(Event::Rank(slot, RankEvent::Finalized), env);
                self.reap(slot, Ending::Code(0), env);
            }
        }
    }

    fn enter_barrier(&mut self, slot: usize, env: &mut Environment) {
        let rank = &mut self.ranks[slot];
        (rank.doing, rank.barriers) = (Doing::InBarrier, rank.barriers + 1);
        let world = rank.process.world;
        self.handle(Event::Rank(slot, RankEvent::EnteredBarrier), env);
        self.contribute_if_all_wait(world, env);
    }

    fn contribute_if_all_wait(&mut self, world: u32, env: &Environment) {
        let is_living =
            |rank: &&Rank| rank.process.world == world && !self.dead.contains(&rank.process);
        let barrier =
            self.ranks.iter().filter(is_living).map(|rank| rank.barriers).min().unwrap_or(0);
        if barrier > self.contributed.insert(world, barrier).unwrap_or(0) {
            let data = self.program.contribution(self.id, world, barrier, self.number);
            self.handle(Event::Contributed { world, data }, env);
        }
    }

    fn leave_barrier(&mut self, world: u32, data: &Bytes, env: &mut Environment) {
        let slots = self.slots_of(world);
        let barrier = slots.iter().map(|slot| self.ranks[*slot].barriers).max().unwrap();
        let (plan, mut rest, mut lacks_part) = (&self.plans[&world], &data[..], false);
        for share in plan::shares(plan).into_iter().collect::<BTreeSet<_>>() {
            let is_dead = |rank| self.dead.contains(&ProcessId { world, rank });
            match rest.strip_prefix(&self.program.contribution(self.id, world, barrier, share)[..])
            {
                Some(later) => rest = later,
                None if plan::ranks_of(plan, share).all(is_dead) => {
                    env.checker.note(Situation::ShareExcused)
                }
                None => lacks_part = true,
            }
        }
        assert!(
            rest.is_empty() && !lacks_part,
            "barrier {barrier} of {} ended with the wrong data",
            self.id
        );
        env.checker.share_left_barrier(self.id, world, barrier);
        env.eventful = true;
        for slot in slots {
            if self.ranks[slot].doing == Doing::InBarrier {
                self.work(slot, env);
            }
        }
    }

    fn slots_of(&self, world: u32) -> Vec<usize> {
        (0..self.ranks.len()).filter(|slot| self.ranks[*slot].process.world == world).collect()
    }

    fn reap(&mut self, slot: usize, ending: Ending, env: &mut Environment) {
        self.ranks[slot].doing = Doing::Gone;
        env.checker.rank_ended(self.id, self.ranks[slot].process, ending == Ending::Code(0));
        let exit = Exit { ending, cpu: Duration::ZERO, peak_memory_bytes: 0 };
        self.handle(Event::Rank(slot, RankEvent::Exited(exit)), env);
    }

    fn signal(&mut self, slot: usize, signal: Signal, env: &mut Environment) {
        let fatal =
            signal == Signal::KILL || (signal == Signal::TERM && !self.program.ignores_sigterm);
        let rank = &mut self.ranks[slot];
        if fatal && rank.is_alive() && !matches!(rank.doing, Doing::Dying { .. }) {
            rank.doing = Doing::Dying { at: env.soon(), signal };
        } else if signal == Signal::TERM && rank.doing == Doing::Hanging {
            env.checker.note(Situation::SigtermIgnored);
        }
    }

    fn answered(&mut self, answer: &pb::Answer, env: &mut Environment) {
        let asked = |rank: &Rank| rank.doing == Doing::Asking(answer.number);
        let Some(slot) = self.ranks.iter().position(asked) else { return };
        // A spawn may find no room, but a name that is published once is never taken.
        let refused = matches!(answer.result, Some(answer::Result::Error(_)));
        assert!(self.ranks[slot].answers > 0 || !refused, "{} was told {answer:?}", self.id);
        self.ranks[slot].answers += 1;
        self.work(slot, env);
    }

    fn note_report(&mut self, report: &pb::Report, env: &mut Environment) {
        let verdicts = || report.failures.iter().filter_map(|failure| failure.verdict.as_ref());
        self.is_leaving |= verdicts().any(|verdict| verdict.reason() == pb::Reason::NodeLost);
        // A share that was stopped before it had its inputs is gone before a salvage writes anything.
        let has_results = report.milestone() != pb::Milestone::None;
        if report.state().is_final() && has_results && !self.is_leaving {
            env.storage.share_ended_in_order(self.id);
        }
    }

    fn carry_out(&mut self, effect: Effect, env: &mut Environment) {
        match effect {
            Effect::Send(news) => {
                if let news::Kind::Report(report) = &news {
                    self.note_report(report, env);
                }
                self.outbox.send(env.soon(), Some(news));
            }
            Effect::Stage(step) => {
                let own = self.slots_of(0).into_iter().map(|slot| self.ranks[slot].process.rank);
                let ranks: Vec<_> = own.collect();
                self.stager = step.map(|step| {
                    Stager::start(step, self.id, self.number == self.committer, &ranks, env)
                });
            }
            Effect::SaveLast => self.stager.as_mut().unwrap().save_last(env),
            Effect::Salvage(salvage) => self.committer = salvage.committer,
            Effect::Committer(share) => self.committer = share,
            Effect::Deaths(deaths) => {
                for process in deaths.iter().map(|death| ProcessId::from(death.process)) {
                    env.checker.declared_dead(self.id, process);
                    self.dead.insert(process);
                    self.contribute_if_all_wait(process.world, env);
                }
            }
            Effect::Signal(signal) => {
                (0..self.ranks.len()).for_each(|slot| self.signal(slot, signal, env));
            }
            Effect::SignalRank(pid, signal) => self.signal(pid as usize, signal, env),
            Effect::Answered(answer) => self.answered(&answer, env),
            Effect::ReleaseBarrier { world, data } => self.leave_barrier(world, &data, env),
            Effect::Sweep => self.handle(Event::Swept, env),
            Effect::Exit { abandoned } => {
                assert!(!self.has_ranks(), "a shepherd of {} left before its ranks", self.id);
                env.checker.seen.extend(abandoned.then_some(Situation::LeaseRanOut));
                self.exit(env);
            }
            _ => {}
        }
    }
}

impl Rank {
    fn is_alive(&self) -> bool {
        !matches!(self.doing, Doing::NotStarted | Doing::Gone)
    }
}

fn clock(env: &Environment) -> Duration {
    Duration::from_millis(env.now)
}
