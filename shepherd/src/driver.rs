//! The shepherd's loop: wait, turn what happened into events, and carry out the share's effects.

mod pmix;

use std::collections::{BTreeMap, VecDeque};
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::time::Duration;
use std::{fs, io, mem};

use mpictl_common::ids::{AttemptId, NodeName};
use mpictl_common::{output, plan};
use mpictl_pmi::Ticket;
use mpictl_proto::v1::{self as pb, from_ranks, news, order, to_ranks, to_shepherd, to_sidecar};

use crate::environment::path;
use crate::input::Input;
use crate::launch::Launcher;
use crate::link::{Heard, Link};
use crate::output::Output;
use crate::pmi_host::PmiHost;
use crate::pmix::PmixHost;
use crate::poller::{Poller, Token};
use crate::process::{Process, now};
use crate::rank_set::{Effect, Event, RankEvent, RankSet};
use crate::requests;
use crate::shared_memory::{self, SharedMemory};
use crate::stager_process::Stager;
use crate::tracer_process::Tracer;
use crate::{process_tree, spawn};

/// An agent that has not sent `Setup` by now has died.
const SETUP_PATIENCE: Duration = Duration::from_secs(60);
/// How many ranks are started between two looks at orders and failures.
const START_BATCH: usize = 8;

pub fn run() -> io::Result<()> {
    Link::check_stdin()?;
    let mut limit = spawn::prepare()?;
    let poller = Rc::new(Poller::new()?);
    if !Link::await_bell()? {
        return Ok(());
    }
    let mut process = Process::new(&poller)?;
    let mut link = Link::on_stdin(&poller)?;
    let mut heard = VecDeque::new();
    let Some(mut setup) = await_setup(&poller, &mut process, &mut link, &mut heard)? else {
        return Ok(());
    };
    limit.soft = setup.open_files.unwrap_or(limit.soft);
    let id = AttemptId::try_from(&setup.id.take().unwrap_or_default()).map_err(io::Error::other)?;
    let node: NodeName = setup.node.parse().map_err(io::Error::other)?;
    let assign = setup.assign.take().unwrap_or_default();
    let in_company = assign.plan.as_ref().is_some_and(|plan| plan::size(plan) > 1);
    let job_dir = path(&setup.job_dir).unwrap_or(Path::new("/"));
    let mut driver = Driver {
        share: RankSet::new(node.clone(), &assign, setup.beat.unwrap_or_default(), now()),
        effects: Vec::new(),
        launcher: Launcher::new(id, node.clone(), limit)?,
        output: Output::new(assign.output_window_bytes as usize, in_company, &poller)?,
        is_remote: !setup.address.is_empty(),
        input: None,
        stager: Stager::new(id, &setup, &assign, &poller),
        pmi: PmiHost::new(&poller),
        pmix: PmixHost::new(&poller, id, &setup, &assign, job_dir),
        tracer: Tracer::default(),
        aborts: Vec::new(),
        asked: BTreeMap::new(),
        shared_memory: SharedMemory::watch(
            Path::new(shared_memory::DIRECTORY),
            path(&setup.job_dir),
        ),
        job_dir: path(&setup.job_dir).map(PathBuf::from),
        id,
        node,
        poller,
        process,
        link,
        heard,
    };
    driver.launcher.pmix = driver.pmix.contact(id);
    match driver.launcher.prepare(&setup, assign, &mut driver.output, &mut driver.pmi) {
        Ok(()) => driver.handle(Event::Prepared),
        Err(verdict) => driver.handle(Event::Failed(verdict)),
    }
    driver.run()
}

/// Leaves in `heard` whatever came after it.
fn await_setup(
    poller: &Poller,
    process: &mut Process,
    link: &mut Link,
    heard: &mut VecDeque<Heard>,
) -> io::Result<Option<pb::Setup>> {
    let deadline = now() + SETUP_PATIENCE;
    process.set_alarm(Some(deadline))?;
    while now() < deadline {
        for token in poller.ready(true)? {
            if token == Token::Signals {
                process.reap()?;
            }
            link.hear(token, heard)?;
        }
        while let Some(next) = heard.pop_front() {
            match next {
                Heard::Control(to_shepherd::Message::Setup(setup)) => return Ok(Some(setup)),
                Heard::ControlClosed => return Ok(None),
                _ => {}
            }
        }
        if process.terminated {
            return Ok(None);
        }
    }
    Err(io::Error::other("the agent sent no job"))
}

enum Asker {
    /// By slot.
    Rank(usize, Ticket),
    /// With its own number for the request.
    Sidecar(u64),
}

struct Driver {
    share: RankSet,
    effects: Vec<Effect>,
    launcher: Launcher,
    output: Output,
    /// Whether output crosses a network.
    is_remote: bool,
    /// With the slot of the rank that reads it.
    input: Option<(usize, Input)>,
    stager: Option<Stager>,
    pmi: PmiHost,
    pmix: PmixHost,
    tracer: Tracer,
    /// Slots and codes, held back until earlier deaths have been judged.
    aborts: Vec<(usize, i32)>,
    /// Who made each request that is with the coordinator, by its number.
    asked: BTreeMap<u64, Asker>,
    shared_memory: SharedMemory,
    job_dir: Option<PathBuf>,
    id: AttemptId,
    node: NodeName,
    poller: Rc<Poller>,
    process: Process,
    link: Link,
    heard: VecDeque<Heard>,
}

impl Driver {
    fn run(&mut self) -> io::Result<()> {
        loop {
            while let Some(heard) = self.heard.pop_front() {
                self.act_on(heard)?;
            }
            self.start_some()?;
            self.watch_limits();
            if let Some((_, input)) = &mut self.input {
                input.pump()?;
            }
            self.pump_output()?;
            let exited = self.decide()?;
            self.flush()?;
            if exited {
                return Ok(());
            }
            self.wait()?;
        }
    }

    fn wait(&mut self) -> io::Result<()> {
        let deadlines = [
            self.share.deadline(),
            self.output.deadline(),
            self.launcher.limits.deadline(),
            self.pmix.deadline(),
        ];
        self.process.set_alarm(deadlines.into_iter().flatten().min())?;
        let idle = self.share.next_to_start(now()).is_none();
        let mut signalled = false;
        for token in self.poller.ready(idle)? {
            match token {
                Token::Signals => signalled = true,
                Token::Pmi(slot) => self.pmi.serve(slot)?,
                Token::PmixPort | Token::Sidecar | Token::Relay(_) => self.pmix.notice(token),
                other => self.link.hear(other, &mut self.heard)?,
            }
        }
        self.take_pmi_events();
        self.serve_pmix();
        if signalled || !self.aborts.is_empty() { self.judge_deaths() } else { Ok(()) }
    }

    fn handle(&mut self, event: Event) {
        self.share.handle(event, now(), &mut self.effects);
    }

    fn act_on(&mut self, heard: Heard) -> io::Result<()> {
        use to_shepherd::Message::{Beat, Order, Repeat, Setup};
        match heard {
            Heard::ControlOpened | Heard::Control(Repeat(_)) => self.handle(Event::Repeat),
            Heard::ControlClosed => self.handle(Event::AgentGone),
            Heard::Control(Beat(beat)) => {
                self.shared_memory.look(descendants);
                self.handle(Event::Beat(beat));
            }
            Heard::Control(Order(pb::Order { kind: Some(order::Kind::Trace(_)) })) => {
                let rank = |pid| Some((self.launcher.process(self.share.slot_of(pid)?)?, pid));
                let answer = self.tracer.start(self.share.live_pids().filter_map(rank).collect());
                self.effects.extend(answer.map(news::Kind::Traced).map(Effect::Send));
            }
            Heard::Control(Order(pb::Order { kind: Some(order) })) => {
                // A rank that is already dead was not stopped by us.
                if matches!(order, order::Kind::Stop(_)) {
                    self.judge_deaths()?;
                }
                if let order::Kind::World(world) = &order
                    && self.share.is_new_world(world)
                {
                    self.launcher.add_world(world, &mut self.pmi);
                    self.pmix.add_world(world);
                }
                self.handle(Event::Order(order));
            }
            Heard::Control(Setup(_) | Order(_)) => {}
            Heard::StreamsOpened => {
                self.output.window.rewind();
                self.input.iter_mut().for_each(|(_, input)| input.rewind());
            }
            Heard::Streams(to_ranks::Message::Delivered(last)) => {
                self.output.window.delivered(last)
            }
            Heard::Streams(to_ranks::Message::Input(data)) => {
                if let Some((_, input)) = &mut self.input {
                    input.receive(data);
                }
            }
        }
        Ok(())
    }

    fn start_some(&mut self) -> io::Result<()> {
        for _ in 0..START_BATCH {
            let Some(slot) = self.share.next_to_start(now()) else { break };
            let mut stdin = None;
            if self.launcher.reads_input(slot) {
                let (reader, writer) = io::pipe()?;
                self.input = Some((slot, Input::new(self.id.attempt, writer, &self.poller)?));
                stdin = Some(reader);
            }
            match self.launcher.start(slot, stdin, &mut self.output, &mut self.pmi) {
                Ok(pid) => self.handle(Event::Rank(slot, RankEvent::Started { pid })),
                Err(verdict) => self.handle(Event::Unstartable(slot, verdict)),
            }
        }
        Ok(())
    }

    fn watch_limits(&mut self) {
        let notices = mem::take(&mut self.launcher.limits.notices).into_iter().map(Event::Notice);
        notices.chain(self.launcher.limits.sample(now())).for_each(|event| self.handle(event));
    }

    fn take_pmi_events(&mut self) {
        for event in mem::take(&mut self.pmi.events) {
            match event {
                Event::Rank(slot, RankEvent::Aborted { code }) => self.aborts.push((slot, code)),
                event => self.handle(event),
            }
        }
        for (slot, ticket, request) in mem::take(&mut self.pmi.requests) {
            let request = requests::from_pmi(request, self.launcher.parent(slot));
            self.asked
                .insert(self.share.ask(request, &mut self.effects), Asker::Rank(slot, ticket));
        }
    }

    /// A rank's abort comes before its own exit. It comes after the exits of others, because MPI
    /// libraries abort when they find a peer dead.
    fn judge_deaths(&mut self) -> io::Result<()> {
        let mut exits = Vec::new();
        for (pid, mut exit) in self.process.reap()? {
            self.pmi.topology.reaped(pid);
            let slot = self.share.slot_of(pid);
            let out_of_memory = self.launcher.limits.reaped(pid, slot, &mut exit);
            let Some(slot) = slot else {
                self.pmix.reaped(pid, exit.ending);
                self.effects
                    .extend(self.tracer.reaped(pid).map(news::Kind::Traced).map(Effect::Send));
                continue;
            };
            exits.extend(out_of_memory.map(|event| (slot, event)));
            if exit.ending != spawn::Ending::Code(0) {
                self.shared_memory.note_failure();
            }
            self.pmi.drain(slot)?;
            if let Some((_, input)) = self.input.as_mut().filter(|(reader, _)| *reader == slot) {
                input.close();
            }
            exits.push((slot, RankEvent::Exited(exit)));
        }
        if self.process.terminated {
            self.handle(Event::Abandon("its shepherd was sent SIGTERM".into()));
        }
        self.take_pmi_events();
        self.serve_pmix();
        let aborts = mem::take(&mut self.aborts);
        let (own, others): (Vec<_>, Vec<_>) =
            exits.into_iter().partition(|(slot, _)| aborts.iter().any(|abort| abort.0 == *slot));
        let aborts = aborts.into_iter().map(|(slot, code)| (slot, RankEvent::Aborted { code }));
        for (slot, event) in others.into_iter().chain(aborts).chain(own) {
            self.handle(Event::Rank(slot, event));
        }
        Ok(())
    }

    fn pump_output(&mut self) -> io::Result<()> {
        self.output.pump(now())?;
        for error in mem::take(&mut self.output.log_errors) {
            self.handle(Event::Notice(format!("node {}: {error}", self.node)));
        }
        Ok(())
    }

    /// Runs the share until it has nothing more to say. Returns whether it has exited.
    fn decide(&mut self) -> io::Result<bool> {
        loop {
            if self.output.is_drained() {
                self.handle(Event::Drained);
            }
            let moved = self.stager.as_mut().map(|stager| stager.pump(&mut self.link.files));
            moved.into_iter().flatten().for_each(|event| self.handle(Event::Files(event)));
            self.share.tick(now(), &mut self.effects);
            if self.effects.is_empty() {
                return Ok(false);
            }
            for effect in mem::take(&mut self.effects) {
                match effect {
                    Effect::Send(news) => self.link.tell(news)?,
                    Effect::Signal(signal) => {
                        self.share.live_pids().for_each(|pid| spawn::signal_group(pid, signal));
                    }
                    Effect::SignalRank(pid, signal) => spawn::signal_group(pid, signal),
                    Effect::Answered(answer) => self.answer(answer)?,
                    Effect::Fetch(process) => self.fetch(process),
                    Effect::ReleaseCollective(release) => {
                        self.tell_sidecar(to_sidecar::Message::Release(release))
                    }
                    Effect::Inspect => self.shared_memory.inspect(descendants),
                    Effect::ReleaseBarrier { world, data } => {
                        self.pmi.release(world, data)?;
                        self.take_pmi_events();
                    }
                    Effect::Stage(step) => self.stager.iter_mut().for_each(|it| it.begin(step)),
                    Effect::KeepResults => {
                        if let Some(Err(notice)) = self.stager.as_ref().map(Stager::keep_results) {
                            self.handle(Event::Notice(notice));
                        }
                    }
                    Effect::Sweep => self.sweep()?,
                    Effect::Exit { abandoned } => {
                        self.output.salvage();
                        if abandoned {
                            self.launcher.limits.abandon();
                        }
                        self.job_dir.iter().filter(|_| abandoned).for_each(|dir| remove(dir));
                        return Ok(true);
                    }
                }
            }
        }
    }

    fn answer(&mut self, answer: pb::Answer) -> io::Result<()> {
        match self.asked.remove(&answer.number) {
            Some(Asker::Rank(slot, ticket)) => {
                self.pmi.answer(slot, ticket, requests::to_pmi(answer, self.id))?;
                self.take_pmi_events();
            }
            Some(Asker::Sidecar(number)) => {
                self.tell_sidecar(to_sidecar::Message::Answer(pb::Answer { number, ..answer }))
            }
            None => {}
        }
        Ok(())
    }

    fn sweep(&mut self) -> io::Result<()> {
        self.stop_pmix();
        for pid in self.process.kill_descendants()? {
            let notice =
                format!("node {}: process {pid} of the job could not be killed", self.node);
            self.handle(Event::Notice(notice));
        }
        self.shared_memory.remove(shared_memory::every_process);
        if let Some(warning) =
            self.share.ended_unwired().then(|| self.launcher.unwired_warning()).flatten()
        {
            self.handle(Event::Unwired(warning));
        }
        self.output.finish();
        self.pump_output()?;
        self.handle(Event::Swept);
        Ok(())
    }

    fn flush(&mut self) -> io::Result<()> {
        self.link.flush(|| {
            let wanted = self.input.as_mut().and_then(|(_, input)| input.next_to_send());
            let wanted = wanted.map(from_ranks::Message::InputWanted);
            wanted.or_else(|| {
                let mut batch = self.output.window.next_to_send()?;
                batch.pieces.iter_mut().filter(|_| self.is_remote).for_each(output::pack);
                Some(from_ranks::Message::Batch(batch))
            })
        })
    }
}

fn descendants() -> Vec<u32> {
    process_tree::descendants(std::process::id()).iter().map(|process| process.pid).collect()
}

/// The agent's next start removes whatever this cannot.
fn remove(dir: &Path) {
    for entry in fs::read_dir(dir).into_iter().flatten().flatten() {
        let _ = fs::remove_file(entry.path()).or_else(|_| fs::remove_dir_all(entry.path()));
    }
    let _ = fs::remove_dir(dir);
}
