//! Runs the shepherd's loop. It waits, turns what happened into events for the rank set, and
//! carries out the effects that the rank set returns.

mod agent_events;
mod commands;
mod deaths;
mod effects;
mod exits;
mod sidecar_messages;
mod startup;

use std::collections::{BTreeMap, VecDeque};
use std::path::PathBuf;
use std::rc::Rc;
use std::{io, mem};

use mpictl_common::ids::{AttemptId, NodeName};
use mpictl_common::output;
use mpictl_pmi::Ticket;
use mpictl_proto::v1::from_ranks;

use self::effects::Exit;
pub use self::startup::run;
use crate::finalize_hang::FinalizeWatch;
use crate::process_tree;
use crate::rank_set::{Effect, Event, RankEvent, RankSet};
use crate::shared_memory::SharedMemory;
use crate::shepherd::agent_link::{AgentEvent, AgentLink};
use crate::shepherd::exec::Commands;
use crate::shepherd::half_written::HalfWritten;
use crate::shepherd::input::RankInput;
use crate::shepherd::launch::{PendingDirectories, RankLauncher};
use crate::shepherd::lease_guard::LeaseGuard;
use crate::shepherd::new_files::Listing;
use crate::shepherd::output::RankOutput;
use crate::shepherd::own_process::{OwnProcess, now};
use crate::shepherd::pmi_host::PmiHost;
use crate::shepherd::pmi_requests;
use crate::shepherd::pmix_proxy::PmixProxy;
use crate::shepherd::poller::{PollToken, Poller};
use crate::shepherd::stager_process::StagerProcess;
use crate::shepherd::tracer_process::TracerProcess;

/// How many ranks are started before the loop checks again for orders and failures.
const START_BATCH: usize = 8;

/// Who is waiting for the coordinator's answer to a request.
enum Requester {
    /// A rank that asked through PMI, by its slot.
    Rank(usize, Ticket),
    /// The sidecar, with its own number for the request.
    Sidecar(u64),
}

/// Owns the rank set and everything that does I/O for it.
struct Driver {
    rank_set: RankSet,
    /// What the rank set has decided and the loop has not yet carried out.
    effects: Vec<Effect>,
    launcher: RankLauncher,
    /// The job's directories, while they are being made.
    directories: Option<PendingDirectories>,
    lease_guard: LeaseGuard,
    output: RankOutput,
    /// Whether output crosses a network, and so is worth compressing.
    is_remote: bool,
    /// The client's input, with the slot of the rank that reads it.
    input: Option<(usize, RankInput)>,
    stager: Option<StagerProcess>,
    /// There is none unless the job saves checkpoints to a storage.
    half_written: Option<HalfWritten>,
    pmi: PmiHost,
    pmix: PmixProxy,
    tracer: TracerProcess,
    commands: Commands,
    finalize_watch: FinalizeWatch,
    /// The slot and code of each abort. They are held back until earlier exits are reported.
    aborts: Vec<(usize, i32)>,
    /// Who made each request that is with the coordinator, by its number.
    requesters: BTreeMap<u64, Requester>,
    shared_memory: SharedMemory,
    job_dir: Option<PathBuf>,
    /// What the job directory held when the first rank started.
    first_files: Option<Listing>,
    id: AttemptId,
    node: NodeName,
    poller: Rc<Poller>,
    own_process: OwnProcess,
    /// The processes whose signals to the shepherd also go to the ranks.
    batch_pids: Vec<u32>,
    agent: AgentLink,
    agent_events: VecDeque<AgentEvent>,
}

impl Driver {
    /// Loops until the rank set decides to exit.
    fn run(&mut self) -> io::Result<()> {
        loop {
            self.abandon_if_overdue()?;
            self.note_user_signals();
            while let Some(event) = self.agent_events.pop_front() {
                self.handle_agent_event(event)?;
            }
            self.finish_preparing();
            self.start_next_ranks()?;
            self.start_commands()?;
            self.sample_limits();
            if let Some(notice) = self.finalize_watch.inspect(now()) {
                self.handle(Event::Notice(notice));
            }
            if let Some((_, input)) = &mut self.input {
                input.pump()?;
            }
            self.pump_output()?;
            let exit = self.drain_effects()?;
            self.flush()?;
            if let Some(Exit { abandoned }) = exit {
                self.clean_up(abandoned);
                return Ok(());
            }
            self.wait()?;
        }
    }

    /// Waits for a descriptor or the next deadline. It only polls while ranks remain to be started.
    fn wait(&mut self) -> io::Result<()> {
        let deadlines = [
            self.rank_set.deadline(),
            self.output.deadline(),
            self.launcher.limits.deadline(),
            self.pmix.deadline(),
            self.finalize_watch.deadline(),
        ];
        self.own_process.set_alarm(deadlines.into_iter().flatten().min())?;
        let idle = self.rank_set.next_to_start(now()).is_none();
        let (mut signalled, mut has_news) = (false, false);
        // Most PMI requests are answered with no effect on the job, so they need no turn of the loop.
        while !has_news {
            let tokens = self.poller.ready(idle)?;
            let is_all_pmi = tokens.iter().all(|token| matches!(token, PollToken::Pmi(_)));
            for &token in &tokens {
                match token {
                    PollToken::Signals => signalled = true,
                    PollToken::Output => self.output.mark_ready(),
                    PollToken::Pmi(slot) => self.pmi.serve(slot)?,
                    PollToken::PmixPort | PollToken::Sidecar | PollToken::Relay(_) => {
                        self.pmix.mark_ready(token)
                    }
                    other => self.agent.receive(other, &mut self.agent_events)?,
                }
            }
            has_news = !idle || tokens.is_empty() || !is_all_pmi || self.pmi.has_news();
        }
        self.take_pmi_events();
        self.serve_pmix();
        if signalled || !self.aborts.is_empty() { self.collect_exits() } else { Ok(()) }
    }

    /// Gives the rank set an event, and queues its effects.
    fn handle(&mut self, event: Event) {
        self.finalize_watch.observe(&event, now());
        if let Some(half_written) = &mut self.half_written {
            half_written.observe(&event);
        }
        self.rank_set.handle(event, now(), &mut self.effects);
    }

    fn start_next_ranks(&mut self) -> io::Result<()> {
        for _ in 0..START_BATCH {
            let Some(slot) = self.rank_set.next_to_start(now()) else { break };
            self.lease_guard.set_end(self.rank_set.lease_end())?;
            if let (None, Some(dir)) = (&self.first_files, &self.job_dir) {
                let list = if self.stager.is_some() { Listing::read } else { Listing::empty };
                self.first_files = Some(list(dir));
            }
            let mut stdin = None;
            if self.launcher.reads_input(slot) {
                let (reader, writer) = match self.launcher.open_input() {
                    Ok(ends) => ends,
                    Err(verdict) => {
                        self.handle(Event::Unstartable(slot, verdict));
                        continue;
                    }
                };
                self.input = Some((slot, RankInput::new(self.id.attempt, writer, &self.poller)?));
                stdin = Some(reader);
            }
            match self.launcher.start(slot, stdin, &mut self.output, &mut self.pmi) {
                Ok(pid) => {
                    self.lease_guard.rank_started(pid);
                    self.handle(Event::Rank(slot, RankEvent::Started { pid }));
                }
                Err(verdict) => self.handle(Event::Unstartable(slot, verdict)),
            }
        }
        Ok(())
    }

    /// Tells the rank set of the signals that came from the batch system. Others are ignored.
    fn note_user_signals(&mut self) {
        for (signal, sender) in mem::take(&mut self.own_process.user_signals) {
            if self.batch_pids.contains(&sender) {
                self.handle(Event::SignalledBySystem(signal.into()));
            }
        }
    }

    fn sample_limits(&mut self) {
        let notices = mem::take(&mut self.launcher.limits.notices).into_iter().map(Event::Notice);
        notices.chain(self.launcher.limits.sample(now())).for_each(|event| self.handle(event));
    }

    /// Passes on the events and requests that the PMI servers have collected.
    fn take_pmi_events(&mut self) {
        for event in mem::take(&mut self.pmi.events) {
            match event {
                Event::Rank(slot, RankEvent::Aborted { code }) => self.aborts.push((slot, code)),
                event => self.handle(event),
            }
        }
        for (slot, ticket, request) in mem::take(&mut self.pmi.requests) {
            let request = pmi_requests::from_pmi(request, self.launcher.requesting_rank(slot));
            self.requesters.insert(
                self.rank_set.ask(request, &mut self.effects),
                Requester::Rank(slot, ticket),
            );
        }
    }

    fn pump_output(&mut self) -> io::Result<()> {
        for error in self.output.take_log_errors(now()) {
            self.handle(Event::Notice(format!("node {}: {error}", self.node)));
        }
        self.output.pump(now())?;
        if self.output.take_activity() {
            self.handle(Event::Wrote);
        }
        Ok(())
    }

    /// Sends the agent what is queued: news, requests for input, and output.
    fn flush(&mut self) -> io::Result<()> {
        self.agent.flush(|| {
            let wanted = self.input.as_mut().and_then(|(_, input)| input.next_to_send());
            let wanted = wanted.map(from_ranks::Message::InputWanted);
            wanted.or_else(|| {
                let mut batch = self.output.window.next_to_send()?;
                if self.is_remote {
                    batch.pieces.iter_mut().for_each(output::pack);
                }
                Some(from_ranks::Message::Batch(batch))
            })
        })
    }
}

/// Lists the pids of all live processes below the shepherd.
fn descendants() -> Vec<u32> {
    process_tree::descendants(std::process::id()).iter().map(|process| process.pid).collect()
}
