//! Takes the shepherd from its start to its loop: it waits for a job, builds the [`Driver`] and
//! prepares the launch.

use std::collections::{BTreeMap, VecDeque};
use std::io;
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::time::Duration;

use mpictl_common::ids::{AttemptId, NodeName};
use mpictl_common::plan;
use mpictl_proto::v1::{self as pb, to_shepherd};

use super::Driver;
use crate::environment::path;
use crate::finalize_hang::FinalizeWatch;
use crate::rank_set::{Event, RankSet};
use crate::shared_memory::{self, SharedMemory};
use crate::shepherd::agent_link::{AgentEvent, AgentLink};
use crate::shepherd::exec::Commands;
use crate::shepherd::half_written::HalfWritten;
use crate::shepherd::launch::{RankLauncher, become_user};
use crate::shepherd::lease_guard::LeaseGuard;
use crate::shepherd::output::RankOutput;
use crate::shepherd::own_process::{OwnProcess, now};
use crate::shepherd::pmi_host::PmiHost;
use crate::shepherd::pmix_proxy::PmixProxy;
use crate::shepherd::poller::{PollToken, Poller};
use crate::shepherd::stager_process::StagerProcess;
use crate::shepherd::tracer_process::TracerProcess;
use crate::spawn;
use crate::stager::layout::Layout;

/// How long to wait for `Setup`. An agent that has not sent it by then has died.
const SETUP_TIMEOUT: Duration = Duration::from_secs(60);

/// Serves one share from start to end. Returns at once if the agent goes away before it sends a
/// job.
pub fn run() -> io::Result<()> {
    AgentLink::check_stdin()?;
    if spawn::template::is_template() {
        AgentLink::name_as_spare()?;
        if !spawn::template::serve()? {
            return Ok(());
        }
    }
    let mut limit = spawn::prepare()?;
    let poller = Rc::new(Poller::new()?);
    if !AgentLink::wait_on_wake_pipe()? {
        return Ok(());
    }
    let mut own_process = OwnProcess::new(&poller)?;
    let mut agent = AgentLink::on_stdin(&poller)?;
    let mut agent_events = VecDeque::new();
    let Some(mut setup) = await_setup(&poller, &mut own_process, &mut agent, &mut agent_events)?
    else {
        return Ok(());
    };
    limit.soft = setup.open_files.unwrap_or(limit.soft);
    let id = AttemptId::try_from(&setup.id.take().unwrap_or_default()).map_err(io::Error::other)?;
    let node: NodeName = setup.node.parse().map_err(io::Error::other)?;
    let assign = setup.assign.take().unwrap_or_default();
    let has_other_ranks = assign.plan.as_ref().is_some_and(|plan| plan::size(plan) > 1);
    let job_dir = path(&setup.job_dir).unwrap_or(Path::new("/"));
    let files = assign.spec.as_ref().and_then(|spec| spec.files.as_ref());
    let mut driver = Driver {
        rank_set: RankSet::new(node.clone(), &assign, setup.beat.unwrap_or_default(), now()),
        effects: Vec::new(),
        launcher: RankLauncher::new(id, node.clone(), limit)?,
        directories: None,
        lease_guard: LeaseGuard::default(),
        output: RankOutput::new(assign.output_window_bytes as usize, has_other_ranks, &poller)?,
        is_remote: !setup.address.is_empty(),
        input: None,
        stager: StagerProcess::new(id, &setup, &assign, &poller),
        half_written: files.and_then(|it| Layout(job_dir).checkpoints(it)).map(HalfWritten::new),
        pmi: PmiHost::new(&poller),
        pmix: PmixProxy::new(&poller, id, &setup, &assign),
        tracer: TracerProcess::default(),
        commands: Commands::default(),
        finalize_watch: FinalizeWatch::default(),
        aborts: Vec::new(),
        requesters: BTreeMap::new(),
        shared_memory: SharedMemory::watch(
            Path::new(shared_memory::DIRECTORY),
            path(&setup.job_dir),
        ),
        job_dir: path(&setup.job_dir).map(PathBuf::from),
        first_files: None,
        id,
        node,
        poller,
        own_process,
        batch_pids: setup.container.iter().flat_map(|it| &it.batch_pids).copied().collect(),
        agent,
        agent_events,
    };
    if !driver.batch_pids.is_empty() {
        driver.rank_set.expect_system_signals();
    }
    let limited = driver.launcher.limits.prepare(&driver.node, &setup, &assign);
    // This comes before any failure is handled, because the loop cleans up in the user's paths.
    if let Some(account) = &setup.account {
        become_user(account)?;
    }
    driver.launcher.pmix = driver.pmix.offer(id, job_dir);
    if let Err(verdict) = limited.and_then(|()| driver.prepare(&setup, assign)) {
        driver.handle(Event::Failed(verdict));
    }
    driver.run()
}

impl Driver {
    /// Prepares the launch as the job's user, and starts the threads that it needs.
    fn prepare(&mut self, setup: &pb::Setup, assign: pb::Assign) -> Result<(), pb::Verdict> {
        let lease = assign.lease;
        let directories = self.launcher.prepare(setup, assign, &mut self.pmi)?;
        let failed =
            |error| self.launcher.internal_error(format!("cannot prepare the job: {error}"));
        if let Some(lease) = lease {
            // The agents of a cluster for one job keep no state, and never come back.
            self.lease_guard.start(lease.coordinator_suspends).map_err(failed)?;
        }
        self.directories = directories.start(&self.poller).map_err(failed)?;
        if self.directories.is_none() {
            self.handle(Event::Prepared);
        }
        Ok(())
    }

    /// Starts the logs and lets the ranks start, if the job's directories have just been made.
    pub(super) fn finish_preparing(&mut self) {
        let Some(pending) = &self.directories else { return };
        let Some(outcome) = pending.outcome() else { return };
        let start_log = |dir| self.output.logs.add(dir, pending.waker.clone());
        let started = outcome.and_then(|dirs| {
            dirs.into_iter().try_for_each(start_log).map_err(|error| error.to_string())
        });
        self.directories = None;
        self.handle(match started {
            Ok(()) => Event::Prepared,
            Err(cause) => Event::Failed(self.launcher.internal_error(cause)),
        });
    }
}

/// Waits for the agent's `Setup`, and leaves whatever came after it in `agent_events`. Returns
/// `None` if the agent hangs up or the shepherd is sent SIGTERM.
fn await_setup(
    poller: &Poller,
    own_process: &mut OwnProcess,
    agent: &mut AgentLink,
    agent_events: &mut VecDeque<AgentEvent>,
) -> io::Result<Option<pb::Setup>> {
    let deadline = now() + SETUP_TIMEOUT;
    own_process.set_alarm(Some(deadline))?;
    while now() < deadline {
        for token in poller.ready(true)? {
            if token == PollToken::Signals {
                own_process.reap()?;
            }
            agent.receive(token, agent_events)?;
        }
        while let Some(next) = agent_events.pop_front() {
            match next {
                AgentEvent::Control(to_shepherd::Message::Setup(setup)) => return Ok(Some(setup)),
                AgentEvent::ControlClosed => return Ok(None),
                _ => {}
            }
        }
        if own_process.terminated {
            return Ok(None);
        }
    }
    Err(io::Error::other("the agent sent no job"))
}
