//! A framework's life: subscribe, serve the job, subscribe again whenever the stream breaks, kill
//! the tasks, and tear down. A running job needs no master, so one that is away is waited for.

use std::time::Duration;

use mpictl_common::backoff::{Backoff, LONGEST_PAUSE};
use mpictl_common::demand::Wanted;
use mpictl_common::verdict;
use mpictl_proto::v1::{Reason, Verdict};
use tokio::time::{Instant, sleep, sleep_until, timeout, timeout_at};

use super::binary::Binary;
use super::calls;
use super::config::Config;
use super::event::Event;
use super::master::{MasterError, Subscription};
use super::plan::Plan;
use super::scheduler::{Call, Scheduler};
use crate::link::{ProviderLink, ProviderMessage};
use crate::{DryRun, PlannedContainer};

/// A token must last through the task's launch and the binary's download, and no longer.
const MAX_TOKEN_LIFE: Duration = Duration::from_secs(600);
/// An agent outlasts its lease by this much, in case Mesos has lost track of its task.
const AGENT_MARGIN: Duration = Duration::from_secs(10);
/// How long killed tasks have to end. Mesos itself sends SIGKILL after three seconds.
const KILL_TIMEOUT: Duration = Duration::from_secs(5);
/// How long the master has to close the stream, which shows that it has acted on TEARDOWN.
const TEARDOWN_TIMEOUT: Duration = Duration::from_secs(2);
/// How long all the cleaning up after the job's end may take. The failover timeout clears up what
/// is left.
const SHUTDOWN_TIMEOUT: Duration = Duration::from_secs(10);
/// A dry run looks at this many seconds of offers; a master makes them once a second.
const PREVIEW: Duration = Duration::from_secs(4);

/// One job's framework. It does the I/O for a [`Scheduler`].
pub struct Framework {
    config: Config,
    plan: Plan,
    scheduler: Scheduler,
    /// The framework's id, which is known from the first SUBSCRIBED on.
    id: Option<String>,
    /// The progress that was last reported.
    told: String,
}

/// Why a subscription is over.
enum Interruption {
    Stream(MasterError),
    Fatal(Verdict),
}

impl From<MasterError> for Interruption {
    fn from(error: MasterError) -> Self {
        Self::Stream(error)
    }
}

impl From<Interruption> for Verdict {
    fn from(cause: Interruption) -> Self {
        match cause {
            Interruption::Stream(MasterError::Unreachable(cause)) => {
                verdict::internal(format!("{cause}; check mesos.master"))
            }
            Interruption::Stream(error) => verdict::internal(error.to_string()),
            Interruption::Fatal(verdict) => verdict,
        }
    }
}

/// What is needed to launch a task.
struct LaunchContext<'a> {
    link: &'a ProviderLink,
    binary: &'a Binary,
    node_timeout: Duration,
}

impl Framework {
    pub fn new(config: Config, plan: Plan) -> Self {
        let scheduler = Scheduler::new(plan.clone());
        Self { config, plan, scheduler, id: None, told: String::new() }
    }

    /// Keeps the job supplied with tasks until it is over. A failure is sent over the link.
    pub async fn provide(mut self, link: ProviderLink, binary: Binary, node_timeout: Duration) {
        let context = LaunchContext { link: &link, binary: &binary, node_timeout };
        let deadline = async {
            link.closing().await;
            sleep(SHUTDOWN_TIMEOUT).await;
        };
        tokio::select! {
            () = self.stay_subscribed(&context) => {}
            () = deadline => {}
        }
    }

    /// Works out the tasks that the present offers would give the job, and launches none. The
    /// offers that it would use are held until it returns.
    pub async fn preview(mut self) -> Result<DryRun, Verdict> {
        let mut stream = self.subscribe().await?;
        let whole = Wanted { unplaced: Some(String::new()), ..Wanted::default() };
        self.scheduler.want(whole);
        let (id, until) = (self.id.clone().unwrap_or_default(), Instant::now() + PREVIEW);
        let mut tasks = Vec::new();
        while !self.scheduler.is_satisfied()
            && let Ok(event) = timeout_at(until, stream.next()).await
        {
            self.hear(event.map_err(Interruption::from)?)?;
            let effects = self.scheduler.effects();
            for call in effects.calls {
                match call {
                    Call::Launch { tasks: more, .. } => tasks.extend(more),
                    Call::Decline { .. } => {
                        let call = calls::encode(&id, &call, Vec::new());
                        stream.call(&call).await.map_err(Interruption::from)?;
                    }
                    _ => {}
                }
            }
            tasks.retain(|task| effects.lost.iter().all(|(node, _)| *node != task.node));
        }
        tasks.sort_by(|a, b| a.node.cmp(&b.node));
        let containers = tasks.into_iter().map(|task| PlannedContainer {
            host: task.machine.host.clone(),
            ranks: task.ranks,
            cpus: task.amounts.cpus(),
            memory: task.amounts.memory(),
        });
        let containers = containers.collect();
        let wait = (!self.scheduler.is_satisfied())
            .then(|| format!("more offers: {}", self.scheduler.shortfall(&self.config.roles)));
        tear_down(&id, &mut stream).await.map_err(Interruption::from)?;
        Ok(DryRun::Containers { containers, wait })
    }

    /// Subscribes again after each break, until the framework is torn down or cannot go on.
    async fn stay_subscribed(&mut self, context: &LaunchContext<'_>) {
        let (link, mut backoff, mut answered) = (context.link, Backoff::default(), false);
        loop {
            let (began, last_try) = (Instant::now(), link.is_closing());
            let cause = match self.subscribe().await {
                Ok(stream) => match self.serve(stream, context).await {
                    Ok(()) => return,
                    Err(Interruption::Stream(MasterError::Refused(why))) => {
                        link.tell(ProviderMessage::Notice(why.clone())).await;
                        Interruption::Stream(MasterError::Unreachable(why))
                    }
                    Err(cause) => cause,
                },
                Err(cause) => cause,
            };
            answered |= self.id.is_some()
                || matches!(cause, Interruption::Stream(MasterError::Leaderless(_)));
            let error = match cause {
                Interruption::Stream(
                    MasterError::Leaderless(why) | MasterError::Unreachable(why),
                ) if answered => why,
                // Ranks that are running are not given up for a master's refusal to talk.
                Interruption::Stream(MasterError::Refused(why)) if self.scheduler.has_tasks() => {
                    why
                }
                cause => {
                    // No word will come of the tasks, and the job's end must not wait for them.
                    self.scheduler.close();
                    link.tell(ProviderMessage::Failed(cause.into())).await;
                    for (node, cause) in self.scheduler.effects().lost {
                        link.tell(ProviderMessage::Lost(node, cause)).await;
                    }
                    return link.closing().await;
                }
            };
            if last_try || (link.is_closing() && self.id.is_none()) {
                return;
            }
            self.report(link, error).await;
            if began.elapsed() > LONGEST_PAUSE {
                backoff = Backoff::default();
            }
            tokio::select! { () = backoff.pause(LONGEST_PAUSE) => {}, () = link.closing() => {} }
        }
    }

    async fn subscribe(&mut self) -> Result<Subscription, Interruption> {
        let call = calls::subscribe(&self.config, &self.plan, self.id.as_deref());
        let mut stream = Subscription::open(&self.config, &call).await?;
        loop {
            let event = stream.next().await?;
            if let Event::Subscribed { framework, .. } = &event {
                self.id = Some(framework.clone());
                return self.hear(event).map(|()| stream);
            }
            self.hear(event)?;
        }
    }

    fn hear(&mut self, event: Event) -> Result<(), Interruption> {
        match event {
            Event::Error(message) if self.scheduler.has_tasks() => {
                let lost = verdict::internal(format!("Mesos took the job's nodes away: {message}"));
                Err(Interruption::Fatal(Verdict { reason: Reason::NodeLost.into(), ..lost }))
            }
            Event::Error(message) => Err(Interruption::Fatal(verdict::internal(format!(
                "Mesos refused the job: {message}"
            )))),
            event => {
                self.scheduler.hear(event);
                Ok(())
            }
        }
    }

    /// Serves the job on one subscription. When the job is over, it kills the tasks and tears the
    /// framework down.
    async fn serve(
        &mut self,
        mut stream: Subscription,
        context: &LaunchContext<'_>,
    ) -> Result<(), Interruption> {
        let (link, id) = (context.link, self.id.clone().unwrap_or_default());
        let mut wanted = link.wanted.clone();
        self.scheduler.want(wanted.borrow_and_update().clone());
        while !link.is_closing() {
            self.act(&id, &mut stream, context).await?;
            if let Some(progress) = self.scheduler.progress(&self.config.roles) {
                self.report(link, progress).await;
            }
            tokio::select! {
                biased;
                () = link.closing() => {}
                Ok(()) = wanted.changed() => self.scheduler.want(wanted.borrow_and_update().clone()),
                event = stream.next() => self.hear(event?)?,
            }
        }

        self.scheduler.close();
        let until = Instant::now() + KILL_TIMEOUT;
        loop {
            self.act(&id, &mut stream, context).await?;
            if !self.scheduler.has_tasks() {
                break;
            }
            tokio::select! {
                () = sleep_until(until) => break,
                event = stream.next() => self.hear(event?)?,
            }
        }
        Ok(tear_down(&id, &mut stream).await?)
    }

    /// Carries out the scheduler's effects.
    async fn act(
        &mut self,
        id: &str,
        stream: &mut Subscription,
        LaunchContext { link, binary, node_timeout }: &LaunchContext<'_>,
    ) -> Result<(), MasterError> {
        let effects = self.scheduler.effects();
        if let Some(verdict) = effects.failure {
            link.tell(ProviderMessage::Failed(verdict)).await;
        }
        for (node, cause) in effects.lost {
            link.tell(ProviderMessage::Lost(node, cause)).await;
        }
        for (node, cause) in effects.abandoned {
            link.tell(ProviderMessage::Abandoned(node, cause)).await;
        }
        let token_life = self.plan.spec.start_timeout().min(MAX_TOKEN_LIFE);
        for call in effects.calls {
            let mut infos = Vec::new();
            let launches = if let Call::Launch { tasks, .. } = &call { &tasks[..] } else { &[] };
            for launch in launches {
                match link.token(1, token_life).await {
                    Ok(token) => infos.push(calls::task(
                        launch,
                        binary,
                        &token,
                        *node_timeout + AGENT_MARGIN,
                    )),
                    Err(verdict) => link.tell(ProviderMessage::Failed(verdict)).await,
                }
            }
            stream.call(&calls::encode(id, &call, infos)).await?;
        }
        stream.close_call_connection();
        Ok(())
    }

    async fn report(&mut self, link: &ProviderLink, progress: String) {
        if self.told != progress {
            self.told.clone_from(&progress);
            link.tell(ProviderMessage::Progress(progress)).await;
        }
    }
}

async fn tear_down(id: &str, stream: &mut Subscription) -> Result<(), MasterError> {
    stream.call(&calls::teardown(id)).await?;
    let _ = timeout(TEARDOWN_TIMEOUT, async { while stream.next().await.is_ok() {} }).await;
    Ok(())
}
