//! Keeps a job supplied with worker pods, in the coordinator's pod.

use std::collections::{BTreeSet, VecDeque};
use std::time::{Duration, Instant};

use bytes::Bytes;
use futures_util::future::{BoxFuture, join_all};
use futures_util::stream::FuturesUnordered;
use futures_util::{FutureExt, StreamExt};
use mpictl_common::demand::Wanted;
use mpictl_common::ids::NodeName;
use mpictl_common::verdict;
use mpictl_proto::v1::Verdict;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use tokio::time::{MissedTickBehavior, interval, sleep, timeout};

use super::api::{Api, ApiError, Cause, Kind};
use super::handover::{self, HANDOVER_TIMEOUT};
use super::manifests::{JobName, Owner, Role};
use super::pod_state::Pod;
use super::size::PodSize;
use super::watch::{PodNews, PodWatch};
use super::worker_pod::Instructions;
use super::workers::{Action, Workers};
use crate::link::{ProviderLink, ProviderMessage};

/// The time between tries at a call that has failed, and between looks at a slow pod's events.
const RETRY_INTERVAL: Duration = Duration::from_secs(2);
/// How many pods are created at once, and how many are handed over to. The others wait their turn.
const MAX_CALLS: usize = 16;

/// The pods that a job may have, as `run` describes them.
#[derive(Serialize, Deserialize)]
pub struct Order {
    pub name: JobName,
    /// The manifest of a worker, which lacks only its own name and its owner.
    pub worker: Value,
    pub size: PodSize,
    /// The job waits for room in the quota.
    pub may_queue: bool,
}

pub struct Supply {
    pub api: Api,
    pub order: Order,
    /// The coordinator's pod.
    pub owner: Owner,
    /// What workers are sent, unless their image has mpictl.
    pub binary: Option<Bytes>,
    pub node_timeout: Duration,
}

/// A call that has gone on beside the others, and what came of it.
enum Done {
    HandOver(NodeName, Result<(), ApiError>),
    Delete(NodeName, Result<(), ApiError>),
    Warning(Option<String>),
}

/// Makes the calls that a set of [`Workers`] needs.
struct Supplier<'a> {
    supply: &'a Supply,
    link: &'a ProviderLink,
    workers: Workers,
    created: u32,
    /// No pod is created before this time, since the last one was refused.
    retry_at: Instant,
    to_hand_over: VecDeque<NodeName>,
    handovers: FuturesUnordered<BoxFuture<'a, Done>>,
    calls: FuturesUnordered<BoxFuture<'a, Done>>,
    /// The latest that is known to hold pods up, besides what their own states say.
    obstacle: Option<String>,
}

impl Supply {
    /// Keeps the job supplied until it is over. The caller deletes the pods that are left.
    pub async fn provide(&self, link: ProviderLink) -> Result<(), Verdict> {
        let mut supplier = Supplier {
            supply: self,
            link: &link,
            workers: Workers::new(self.order.size.ranks),
            created: 0,
            retry_at: Instant::now(),
            to_hand_over: VecDeque::new(),
            handovers: FuturesUnordered::new(),
            calls: FuturesUnordered::new(),
            obstacle: None,
        };
        let mut pods = PodWatch::new(&self.api, self.order.name.pod_selector(Role::Worker));
        let (mut wanted, mut ticks, mut told) =
            (link.wanted.clone(), interval(RETRY_INTERVAL), String::new());
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        loop {
            let now = wanted.borrow_and_update().clone();
            let actions = supplier.workers.review(&now, Instant::now())?;
            supplier.act(actions).await;
            let may_create = supplier.create_pods(&now).await?;
            supplier.start_handovers().await?;
            let progress = supplier.workers.progress(&now, supplier.obstacle.as_deref());
            if now.ranks > 0 && told != progress {
                told.clone_from(&progress);
                link.tell(ProviderMessage::Progress(progress)).await;
            }
            tokio::select! {
                biased;
                () = link.closing() => return Ok(()),
                Ok(()) = wanted.changed() => {}
                Some(done) = supplier.handovers.next() => supplier.finish(done)?,
                Some(done) = supplier.calls.next() => supplier.finish(done)?,
                news = pods.next() => supplier.hear(news).await?,
                _ = ticks.tick() => supplier.look_at_events(),
                () = std::future::ready(()), if may_create => {}
            }
        }
    }
}

impl<'a> Supplier<'a> {
    /// Creates some of the pods that are lacking. Returns whether more could be created at once.
    async fn create_pods(&mut self, wanted: &Wanted) -> Result<bool, Verdict> {
        let lacking = self.workers.lacking(wanted) as usize;
        if lacking == 0 || Instant::now() < self.retry_at {
            return Ok(false);
        }
        let Supply { api, order, owner, .. } = self.supply;
        let numbers = (self.created + 1..).take(lacking.min(MAX_CALLS));
        let create = async |number| {
            let (mut pod, name) =
                (owner.adopt(order.worker.clone()), format!("{}-{number}", order.name));
            pod["metadata"]["name"] = name.as_str().into();
            (number, name, api.create(Kind::Pod, &pod).await)
        };
        let is_first_set = wanted.unplaced.is_some() && !self.workers.has_lost_one;
        let mut answers = join_all(numbers.map(create)).await;
        // Whether a refusal matters depends on how many pods were granted.
        answers.sort_by_key(|(_, _, answer)| answer.is_err());
        // Why a pod did not start still matters while the next one tries.
        self.obstacle.take_if(|_| !self.workers.has_lost_one);
        for (number, name, answer) in answers {
            match answer {
                Ok(_) => {
                    let name = name
                        .parse()
                        .map_err(|_| verdict::internal(format!("{name} names no node")))?;
                    self.workers.created(name, Instant::now());
                    self.created = self.created.max(number);
                }
                Err(error)
                    if error.cause == Cause::Quota
                        && (order.may_queue
                            || !is_first_set
                            || self.workers.has_enough(wanted)) =>
                {
                    self.pause(&error)
                }
                // The pod may exist, so its name is not used again.
                Err(error) if matches!(error.cause, Cause::Passing | Cause::Exists) => {
                    self.created = self.created.max(number);
                    self.pause(&error);
                }
                Err(error) if wanted.are_all_optional() => self.pause(&error),
                Err(error) => return Err(error.into()),
            }
        }
        Ok(lacking > MAX_CALLS)
    }

    fn pause(&mut self, cause: &impl ToString) {
        self.obstacle = Some(cause.to_string());
        self.retry_at = Instant::now() + RETRY_INTERVAL / 2;
    }

    async fn start_handovers(&mut self) -> Result<(), Verdict> {
        while self.handovers.len() < MAX_CALLS
            && let Some(name) = self.to_hand_over.pop_front()
        {
            if self.workers.awaits_handover(&name) {
                let token = self.link.token(1, HANDOVER_TIMEOUT * 2).await?.expose();
                self.handovers.push(hand_over(self.supply, name, token).boxed());
            }
        }
        Ok(())
    }

    async fn hear(&mut self, news: PodNews) -> Result<(), Verdict> {
        let node = |pod: &Pod| pod.name().parse::<NodeName>().ok();
        let (present, gone) = match news {
            PodNews::All(pods, asked_at) => {
                let listed: BTreeSet<_> = pods.iter().filter_map(node).collect();
                let gone = self.workers.missing_from(&listed, asked_at);
                (pods, gone)
            }
            PodNews::Changed(pod) => (vec![*pod], Vec::new()),
            PodNews::Removed(pod) => {
                let gone = node(&pod).into_iter().collect();
                (vec![*pod], gone)
            }
            // A running job does not need the API, so it carries on whatever has happened to that.
            PodNews::Failed(error)
                if error.cause == Cause::Passing
                    || self.link.wanted.borrow().required_ranks() == 0 =>
            {
                self.obstacle = Some(error.to_string());
                return Ok(());
            }
            PodNews::Failed(error) => return Err(error.into()),
        };
        for (name, pod) in present.iter().filter_map(|pod| Some((node(pod)?, pod))) {
            let actions = self.workers.changed(name, pod.state(Role::Worker))?;
            self.act(actions).await;
        }
        let actions = gone.into_iter().filter_map(|name| self.workers.removed(name)).collect();
        self.act(actions).await;
        Ok(())
    }

    async fn act(&mut self, actions: Vec<Action>) {
        for action in actions {
            match action {
                Action::HandOver(name) => self.to_hand_over.push_back(name),
                Action::Delete(name) => self.delete(name),
                Action::Pause(cause) => self.pause(&cause),
                Action::Tell(message) => self.link.tell(message).await,
            }
        }
    }

    fn delete(&mut self, name: NodeName) {
        let api = &self.supply.api;
        self.calls.push(Box::pin(async move {
            let deleted = paced(api.delete(Kind::Pod, name.as_str())).await;
            Done::Delete(name, deleted)
        }));
    }

    fn look_at_events(&mut self) {
        if let Some(name) = self.workers.one_preparing().filter(|_| self.calls.is_empty()).cloned()
        {
            let api = &self.supply.api;
            self.calls.push(Box::pin(async move {
                Done::Warning(api.latest_warning(name.as_str()).await)
            }));
        }
    }

    fn finish(&mut self, done: Done) -> Result<(), Verdict> {
        match done {
            Done::HandOver(_, Err(error)) if error.cause == Cause::Permission => {
                return Err(error.into());
            }
            Done::HandOver(name, Err(error)) => {
                self.obstacle = Some(error.to_string());
                self.to_hand_over.push_back(name);
            }
            Done::Delete(name, Err(error)) if error.cause == Cause::Passing => self.delete(name),
            Done::Delete(pod, Err(error)) => {
                tracing::warn!(%pod, %error, "a pod stays until the job's end")
            }
            Done::Warning(Some(warning)) => self.obstacle = Some(warning),
            Done::HandOver(_, Ok(())) | Done::Delete(_, Ok(())) | Done::Warning(None) => {}
        }
        Ok(())
    }
}

/// Starts the agent of a pod that runs. Fails only if the pod could not be attached to.
async fn hand_over(supply: &Supply, name: NodeName, token: String) -> Done {
    let attached = match paced(supply.api.attach(name.as_str(), Role::Worker.name())).await {
        Ok(attached) => attached,
        Err(error) => return Done::HandOver(name, Err(error)),
    };
    let instructions =
        Instructions { token, size: supply.order.size, node_timeout: supply.node_timeout };
    let _ =
        timeout(HANDOVER_TIMEOUT, handover::send(attached, supply.binary.clone(), &instructions))
            .await;
    Done::HandOver(name, Ok(()))
}

/// Makes a call, and holds back a failure until the call may be tried again.
async fn paced<T>(call: impl Future<Output = Result<T, ApiError>>) -> Result<T, ApiError> {
    let answer = call.await;
    if answer.is_err() {
        sleep(RETRY_INTERVAL).await;
    }
    answer
}
