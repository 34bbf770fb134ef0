//! The real [`RankSet`], driven as `agent/src/shepherd/driver.rs` drives it, with ranks that follow a
//! [`Program`]. No other file of the simulation knows its interface.

use std::collections::{BTreeMap, BTreeSet};
use std::mem;
use std::time::Duration;

use bytes::Bytes;
use mpictl_common::ids::{AttemptId, ProcessId};
use mpictl_common::signal::Signal;
use mpictl_common::units::millis;
use mpictl_common::{plan, verdict};
use mpictl_proto::v1::{self as pb, answer, news, order};
use mpictl_shepherd::rank_set::{Effect, Ending, Event, Exit, RankEvent, RankSet};

use crate::network::Pipe;
use crate::program::{Act, Flaw, Program};
use crate::stage::{Ms, Stage, earliest, node_name};
use crate::witness::{Cores, Situation};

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
    /// `None` comes last, when it has exited.
    pub outbox: Pipe<Option<news::Kind>>,
    pub exited: bool,
    share: RankSet,
    effects: Vec<Effect>,
    id: AttemptId,
    number: u32,
    cores: Cores,
    program: Program,
    /// By slot. A rank's pid is its slot.
    ranks: Vec<Rank>,
    /// The shares of each world.
    members: BTreeMap<u32, BTreeSet<u32>>,
    /// It is getting ready, or is between two ranks' starts.
    busy_until: Option<Ms>,
    due: Option<Ms>,
}

impl Shepherd {
    pub fn start(
        (node, cores): (usize, Cores),
        id: AttemptId,
        assign: &pb::Assign,
        beat: pb::Beat,
        stage: &mut Stage,
    ) -> Self {
        let ready_at = Some(stage.soon());
        let mut shepherd = Self {
            inbox: Pipe::new(),
            outbox: Pipe::new(),
            exited: false,
            share: RankSet::new(node_name(node), assign, beat, clock(stage)),
            effects: Vec::new(),
            id,
            number: assign.share,
            cores,
            program: stage.programs[&id.job],
            ranks: Vec::new(),
            members: BTreeMap::new(),
            busy_until: ready_at,
            due: ready_at,
        };
        shepherd.add_world(assign.plan.as_ref().unwrap());
        shepherd.handle(Event::Prepared, stage);
        shepherd
    }

    pub fn due(&self) -> Option<Ms> {
        earliest([self.due, self.inbox.due()]).filter(|_| !self.exited)
    }

    pub fn has_ranks(&self) -> bool {
        self.ranks.iter().any(Rank::is_alive)
    }

    pub fn step(&mut self, stage: &mut Stage) {
        while let Some(heard) = self.inbox.receive(stage.now) {
            self.hear(heard, stage);
        }
        self.busy_until.take_if(|until| *until <= stage.now);
        self.start_one(stage);
        (0..self.ranks.len()).for_each(|slot| self.run(slot, stage));
        loop {
            self.share.tick(clock(stage), &mut self.effects);
            if self.effects.is_empty() {
                break;
            }
            mem::take(&mut self.effects).into_iter().for_each(|it| self.carry_out(it, stage));
        }
        let ranks = self.ranks.iter().filter_map(|rank| match rank.doing {
            Doing::Working { until: at } | Doing::Dying { at, .. } => Some(at),
            _ => None,
        });
        self.due = earliest([self.share.deadline().map(millis), self.busy_until, ranks.min()]);
    }

    /// Its ranks die with it.
    pub fn exit(&mut self, stage: &mut Stage) {
        if !mem::replace(&mut self.exited, true) {
            for rank in self.ranks.iter_mut().filter(|rank| rank.is_alive()) {
                rank.doing = Doing::Gone;
                stage.witness.rank_ended(self.id, rank.process, false);
            }
            self.outbox.send(stage.soon(), None);
        }
    }

    fn handle(&mut self, event: Event, stage: &Stage) {
        self.share.handle(event, clock(stage), &mut self.effects);
    }

    fn hear(&mut self, heard: FromAgent, stage: &mut Stage) {
        let event = match heard {
            FromAgent::Order(order) => {
                if let order::Kind::World(world) = &*order {
                    if self.share.is_new_world(world) {
                        self.add_world(world.plan.as_ref().unwrap());
                    }
                    stage.witness.seen.extend(world.cancelled.then_some(Situation::WorldCancelled));
                }
                Event::Order(*order)
            }
            FromAgent::Beat(beat) => Event::Beat(beat),
            FromAgent::Repeat => Event::Repeat,
            FromAgent::Closed => Event::AgentGone,
            FromAgent::Delivered => Event::Drained,
        };
        self.handle(event, stage);
    }

    fn add_world(&mut self, plan: &pb::WorldPlan) {
        self.members.insert(plan.world, plan::runs(plan).map(|(share, _)| share).collect());
        self.ranks.extend(plan::ranks_of(plan, self.number).map(|rank| Rank {
            process: ProcessId { world: plan.world, rank },
            doing: Doing::NotStarted,
            answers: 0,
            barriers: 0,
        }));
    }

    fn start_one(&mut self, stage: &mut Stage) {
        let next = self.share.next_to_start(clock(stage)).filter(|_| self.busy_until.is_none());
        let Some(slot) = next else { return };
        self.busy_until = Some(stage.soon());
        let process = self.ranks[slot].process;
        if !self.program.can_start(process) {
            return self.handle(Event::Unstartable(slot, verdict::internal("no program")), stage);
        }
        stage.trace(format_args!("rank {process} of {} starts", self.id));
        stage.witness.rank_started(self.id, process, &self.cores);
        self.handle(Event::Rank(slot, RankEvent::Started { pid: slot as u32 }), stage);
        self.handle(Event::Rank(slot, RankEvent::Initialized), stage);
        self.work(slot, stage);
    }

    fn work(&mut self, slot: usize, stage: &mut Stage) {
        let until = stage.now + stage.rng.u64(..=self.program.work);
        self.ranks[slot].doing = Doing::Working { until };
    }

    fn run(&mut self, slot: usize, stage: &mut Stage) {
        let Rank { process, doing, answers, barriers } = self.ranks[slot];
        match doing {
            Doing::Dying { at, signal } if at <= stage.now => {
                return self.reap(slot, Ending::Signal(signal), stage);
            }
            Doing::Working { until } if until <= stage.now => {}
            _ => return,
        }
        match self.program.next(self.id, process, answers, barriers) {
            Act::Ask(request) => {
                self.ranks[slot].doing = Doing::Asking(self.share.ask(request, &mut self.effects));
            }
            Act::Barrier => self.enter_barrier(slot, stage),
            Act::Hang => self.ranks[slot].doing = Doing::Hanging,
            Act::Fail(Flaw::Exits) => self.reap(slot, Ending::Code(3), stage),
            Act::Fail(Flaw::Aborts) => {
                self.ranks[slot].doing = Doing::Hanging;
                self.handle(Event::Rank(slot, RankEvent::Aborted { code: 4 }), stage);
            }
            Act::Fail(Flaw::Leaves) | Act::Finish => {
                self.handle(Event::Rank(slot, RankEvent::Finalized), stage);
                self.reap(slot, Ending::Code(0), stage);
            }
        }
    }

    fn enter_barrier(&mut self, slot: usize, stage: &mut Stage) {
        let rank = &mut self.ranks[slot];
        (rank.doing, rank.barriers) = (Doing::InBarrier, rank.barriers + 1);
        let (world, barrier) = (rank.process.world, rank.barriers);
        self.handle(Event::Rank(slot, RankEvent::EnteredBarrier), stage);
        if self.slots_of(world).iter().all(|slot| self.ranks[*slot].barriers == barrier) {
            let data = self.program.contribution(self.id, world, barrier, self.number);
            self.handle(Event::Contributed { world, data }, stage);
        }
    }

    fn leave_barrier(&mut self, world: u32, data: &Bytes, stage: &mut Stage) {
        let slots = self.slots_of(world);
        let barrier = slots.iter().map(|slot| self.ranks[*slot].barriers).max().unwrap();
        let part = |share: &u32| self.program.contribution(self.id, world, barrier, *share);
        let whole = self.members[&world].iter().map(part).collect::<Vec<_>>().concat();
        assert!(*data == whole, "barrier {barrier} of {} ended with the wrong data", self.id);
        stage.witness.share_left_barrier(self.id, world, barrier);
        stage.eventful = true;
        for slot in slots {
            if self.ranks[slot].doing == Doing::InBarrier {
                self.work(slot, stage);
            }
        }
    }

    fn slots_of(&self, world: u32) -> Vec<usize> {
        (0..self.ranks.len()).filter(|slot| self.ranks[*slot].process.world == world).collect()
    }

    fn reap(&mut self, slot: usize, ending: Ending, stage: &mut Stage) {
        self.ranks[slot].doing = Doing::Gone;
        stage.witness.rank_ended(self.id, self.ranks[slot].process, ending == Ending::Code(0));
        let exit = Exit { ending, cpu: Duration::ZERO, peak_memory_bytes: 0 };
        self.handle(Event::Rank(slot, RankEvent::Exited(exit)), stage);
    }

    fn signal(&mut self, slot: usize, signal: Signal, stage: &mut Stage) {
        let fatal =
            signal == Signal::KILL || (signal == Signal::TERM && !self.program.ignores_sigterm);
        let rank = &mut self.ranks[slot];
        if fatal && rank.is_alive() && !matches!(rank.doing, Doing::Dying { .. }) {
            rank.doing = Doing::Dying { at: stage.soon(), signal };
        } else if signal == Signal::TERM && rank.doing == Doing::Hanging {
            stage.witness.note(Situation::SigtermIgnored);
        }
    }

    fn answered(&mut self, answer: &pb::Answer, stage: &mut Stage) {
        let asked = |rank: &Rank| rank.doing == Doing::Asking(answer.number);
        let Some(slot) = self.ranks.iter().position(asked) else { return };
        // A spawn may find no room, but a name that is published once is never taken.
        let refused = matches!(answer.result, Some(answer::Result::Error(_)));
        assert!(self.ranks[slot].answers > 0 || !refused, "{} was told {answer:?}", self.id);
        self.ranks[slot].answers += 1;
        self.work(slot, stage);
    }

    fn carry_out(&mut self, effect: Effect, stage: &mut Stage) {
        match effect {
            Effect::Send(news) => self.outbox.send(stage.soon(), Some(news)),
            Effect::Signal(signal) => {
                (0..self.ranks.len()).for_each(|slot| self.signal(slot, signal, stage));
            }
            Effect::SignalRank(pid, signal) => self.signal(pid as usize, signal, stage),
            Effect::Answered(answer) => self.answered(&answer, stage),
            Effect::ReleaseBarrier { world, data } => self.leave_barrier(world, &data, stage),
            Effect::Sweep => self.handle(Event::Swept, stage),
            Effect::Exit { abandoned } => {
                assert!(!self.has_ranks(), "a shepherd of {} left before its ranks", self.id);
                stage.witness.seen.extend(abandoned.then_some(Situation::LeaseRanOut));
                self.exit(stage);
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

fn clock(stage: &Stage) -> Duration {
    Duration::from_millis(stage.now)
}
