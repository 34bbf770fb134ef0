//! Finds a job on Kubernetes by its own id or its Job's name. The job's coordinator answers for it while
//! that lives. Afterwards, answers come from the result that it left.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};
use std::time::Duration;

use async_trait::async_trait;
use k8s_openapi::api::batch::v1::JobStatus as KubeJobStatus;
use mpictl_common::ids::JobId;
use mpictl_common::signal::Signal;
use mpictl_common::transport::Route;
use mpictl_common::verdict;
use mpictl_proto::v1::{Application, JobState, JobStatus, Remains, Verdict};
use tokio::sync::OnceCell;
use tokio::time::{Instant, sleep};

use super::api::{Api, Kind, Object, persist};
use super::cluster::Cluster;
use super::manifests::{JobName, KEEP_NOTE, NAME_NOTE, RANKS_NOTE, Role, USER_NOTE};
use super::pod_state::{Pod, PodState};
use super::record::JobRecord;
use super::result;
use super::submission::{TOKEN_KEY, enrol, remove};
use crate::cluster_coordinator::ended_with;
use crate::{ProviderError, RemoteJob, Runtime};

const POLL: Duration = Duration::from_millis(250);
/// How long the cluster is given to show that a coordinator has ended.
const END_REPORT_TIMEOUT: Duration = Duration::from_secs(10);

pub type Job = Object<KubeJobStatus>;

/// What the cluster shows of a job.
enum Sighting {
    Ended(Box<Remains>),
    /// The coordinator's pod runs under this name.
    Running(String),
    Starting,
}

/// A job that an earlier command submitted.
pub struct KubernetesJob {
    name: JobName,
    /// There is none if the job was submitted under another home directory.
    record: Option<JobRecord>,
    connection: OnceCell<(Api, Cluster)>,
    /// The route to the coordinator, or why the last try gave none.
    route: Mutex<Result<Route, String>>,
    /// The latest that is known of the job, other than from its coordinator.
    known: Mutex<JobStatus>,
    /// Whether the ended job has left output, once that is known.
    has_logs: OnceLock<bool>,
    /// A command waits for the job's end, so it bears with a server that is away.
    is_awaited: AtomicBool,
    runtime: Arc<dyn Runtime>,
}

impl KubernetesJob {
    /// Looks `text` up in the user's records. A Job's name needs no record.
    pub fn find(text: &str, runtime: &Arc<dyn Runtime>) -> Option<Self> {
        let recorded = || Some(JobRecord::find(JobName(text.parse().ok()?), &**runtime)?.name);
        Some(Self::new(JobName::parse(text).or_else(recorded)?, runtime))
    }

    pub fn new(name: JobName, runtime: &Arc<dyn Runtime>) -> Self {
        let record = JobRecord::find(name, &**runtime);
        let described = record.as_ref().and_then(JobRecord::description).unwrap_or_default();
        Self {
            name,
            record,
            connection: OnceCell::new(),
            route: Err("it has ended".to_owned()).into(),
            known: JobStatus { id: name.0.to_string(), ..described }.into(),
            has_logs: OnceLock::new(),
            is_awaited: false.into(),
            runtime: runtime.clone(),
        }
    }

    /// Has the job use a connection that is open already, unless it is recorded in another cluster.
    pub fn connect_by(&self, connection: &(Api, Cluster)) {
        if self.record.as_ref().is_none_or(|it| it.cluster().as_ref() == Some(&connection.1)) {
            let _ = self.connection.set(connection.clone());
        }
    }

    /// Brings the job's summary up to date, unless it is known to have ended.
    pub async fn refresh(&self) -> Result<(), ProviderError> {
        if self.has_ended() { Ok(()) } else { self.look().await.map(drop) }
    }

    pub fn has_ended(&self) -> bool {
        self.known().verdict.is_some()
    }

    /// Asks the cluster about the job, and records its end if it has come.
    async fn look(&self) -> Result<Sighting, ProviderError> {
        let recorded = || self.record.as_ref()?.remains().map(|it| Sighting::Ended(Box::new(it)));
        let sighting = match recorded() {
            Some(ended) => ended,
            None => {
                let seen = self.ask_cluster().await?;
                // An attached `run` records the end, and then deletes the Job.
                recorded().unwrap_or_else(|| self.note(seen))
            }
        };
        if let Sighting::Ended(remains) = &sighting {
            let _ = self.has_logs.set(!remains.logs.is_empty());
            *self.known() =
                JobStatus { shares: Vec::new(), ..remains.status.clone().unwrap_or_default() };
        }
        Ok(sighting)
    }

    fn note(&self, sighting: Sighting) -> Sighting {
        match (&sighting, &self.record) {
            (Sighting::Ended(remains), Some(record)) => record.save_remains(remains),
            (Sighting::Ended(_), None) => {}
            (Sighting::Running(_), _) => self.known().set_state(JobState::Running),
            (Sighting::Starting, _) => self.known().set_state(JobState::Pending),
        }
        sighting
    }

    async fn ask_cluster(&self) -> Result<Sighting, ProviderError> {
        let (api, name) = (&self.connected().await?.0, self.name.to_string());
        let selector = self.name.pod_selector(Role::Coordinator);
        let ask = || async {
            let (job, pods) = tokio::try_join!(
                api.get::<Job>(Kind::Job, &name),
                api.list::<Pod>(Kind::Pod, &selector)
            )?;
            // The result is read last, since a coordinator saves it before its pod ends.
            Ok((job, pods, result::read(api, self.name).await?))
        };
        let is_awaited = self.is_awaited.load(Ordering::Relaxed);
        let (job, mut pods, saved) = if is_awaited { persist(ask).await } else { ask().await }?;
        let Some(job) = job else {
            if self.known().user.is_empty() {
                return Err(ProviderError::Refused(format!(
                    "namespace {} has no Job {name}",
                    api.namespace
                )));
            }
            return Ok(self.ended_by(verdict::internal(format!(
                "Job {name} is gone, and its result with it: it was deleted, or kubernetes.keep has passed"
            ))));
        };
        self.describe_by(&job);
        if let Some(saved) = saved {
            // A coordinator that never got its job knows only the verdict.
            let only_verdict = saved
                .status
                .as_ref()
                .filter(|it| it.id.is_empty())
                .and_then(|it| it.verdict.clone());
            return Ok(
                only_verdict.map_or(Sighting::Ended(Box::new(saved)), |it| self.ended_by(it))
            );
        }
        let pod = pods.items.pop();
        Ok(match pod.as_ref().map(|pod| (pod.state(Role::Coordinator), pod.name())) {
            Some((PodState::Running | PodState::Leaving(_), name)) => {
                Sighting::Running(name.to_owned())
            }
            Some((PodState::Ended(_), _)) => self.ended_by(result::coordinator_lost(pod.as_ref())),
            None if has_finished(&job) => self.ended_by(result::coordinator_lost(None)),
            _ => Sighting::Starting,
        })
    }

    /// Takes from the Job's annotations what the job is.
    fn describe_by(&self, job: &Job) {
        let mut known = self.known();
        known.user = note(job, USER_NOTE).to_owned();
        known.name = note(job, NAME_NOTE).to_owned();
        known.size = note(job, RANKS_NOTE).parse().unwrap_or_default();
        let created_at = job.metadata.creation_timestamp.as_ref();
        known.submitted_at_ms = created_at.map_or(0, |time| time.0.as_millisecond() as u64);
    }

    fn ended_by(&self, verdict: Verdict) -> Sighting {
        let JobStatus { state, verdict, .. } = ended_with(verdict);
        let status = JobStatus { state, verdict, ..self.known().clone() };
        Sighting::Ended(Box::new(Remains { status: Some(status), logs: Vec::new() }))
    }

    /// Enrols with the coordinator by the token in the job's Secret.
    async fn reach(&self) -> Result<Route, ProviderError> {
        let pod = match self.look().await? {
            Sighting::Running(pod) => pod,
            Sighting::Starting => {
                return Err(ProviderError::internal("its coordinator has not started"));
            }
            Sighting::Ended(_) => return Err(ProviderError::internal("it has ended")),
        };
        let api = &self.connected().await?.0;
        let token = result::read_secret(api, &self.name.to_string(), TOKEN_KEY).await?;
        let token = token.and_then(|bytes| String::from_utf8(bytes).ok()?.parse().ok());
        enrol(api, pod, &token.ok_or_else(|| ProviderError::internal("its Secret has no token"))?)
            .await
    }

    async fn connected(&self) -> Result<&(Api, Cluster), ProviderError> {
        let current = || Ok::<_, ProviderError>(Cluster::of_settings(&self.runtime.settings()?)?);
        let open = async || match self.record.as_ref().and_then(JobRecord::cluster) {
            Some(recorded) => match recorded.open().await {
                // The kubeconfig of that time may be gone, and today's may lead to the same server.
                Err(error) => recorded.reached_by(current()?).open().await.map_err(|_| error),
                opened => opened,
            },
            None => current()?.open().await,
        };
        self.connection.get_or_try_init(open).await
    }

    fn known(&self) -> MutexGuard<'_, JobStatus> {
        self.known.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn route(&self) -> MutexGuard<'_, Result<Route, String>> {
        self.route.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// Returns one of a Job's annotations, or nothing.
pub fn note<'a>(job: &'a Job, key: &str) -> &'a str {
    job.metadata.annotations.as_ref().and_then(|all| all.get(key)).map_or("", String::as_str)
}

/// Says whether the Job will run no more.
pub fn has_finished(job: &Job) -> bool {
    let mut conditions = job.status.conditions.iter().flatten();
    conditions.any(|it| it.status == "True" && ["Complete", "Failed"].contains(&it.type_.as_str()))
}

#[async_trait]
impl RemoteJob for KubernetesJob {
    fn application(&self) -> Application {
        Application { id: self.name.to_string(), ..Default::default() }
    }

    fn summary(&self) -> Option<JobStatus> {
        Some(self.known().clone()).filter(|known| known.state != 0)
    }

    async fn adopt(&self) {
        if self.route().is_err() && !self.has_ended() {
            let reached = self.reach().await;
            *self.route() = reached.map_err(|error| error.to_string());
        }
    }

    fn live_route(&self) -> Result<(Route, JobId), ProviderError> {
        let route =
            if self.has_ended() { Err("it has ended".to_owned()) } else { self.route().clone() };
        let unreached =
            |cause| ProviderError::internal(format!("cannot reach job {}: {cause}", self.name.0));
        route.map(|route| (route, self.name.0)).map_err(unreached)
    }

    async fn ended_route(&self) -> Result<Option<(Route, JobId)>, ProviderError> {
        let deadline = Instant::now() + END_REPORT_TIMEOUT;
        loop {
            match self.look().await? {
                Sighting::Ended(remains) => {
                    return Ok(Some((
                        self.runtime.recall_job(self.name.0, *remains).await?,
                        self.name.0,
                    )));
                }
                Sighting::Running(_) if Instant::now() < deadline => sleep(POLL).await,
                _ => return Ok(None),
            }
        }
    }

    fn is_foreign(&self) -> bool {
        self.route().is_err()
    }

    async fn wait_for_end(&self) -> Result<(), ProviderError> {
        while !matches!(self.look().await?, Sighting::Ended(_)) {
            self.is_awaited.store(true, Ordering::Relaxed);
            sleep(POLL * 4).await;
        }
        Ok(())
    }

    async fn kill(&self) -> Result<(), ProviderError> {
        if !matches!(self.look().await?, Sighting::Ended(_)) {
            remove(&self.connected().await?.0, self.name, false).await?;
            let by = "its user, who could not reach its coordinator";
            self.note(self.ended_by(verdict::killed(Signal::KILL, by)));
        }
        Ok(())
    }

    async fn keep_result(&self) -> Result<(), ProviderError> {
        let (api, name) = (&self.connected().await?.0, self.name.to_string());
        let job = api.get::<Job>(Kind::Job, &name).await?;
        if let Some(seconds) = job.and_then(|job| note(&job, KEEP_NOTE).parse::<u64>().ok()) {
            let change = serde_json::json!({ "spec": { "ttlSecondsAfterFinished": seconds } });
            api.patch(Kind::Job, &name, &change).await?;
        }
        Ok(())
    }

    fn lacks_logs(&self) -> bool {
        self.has_logs.get() == Some(&false)
    }

    fn log_hint(&self) -> String {
        "Kubernetes keeps none; --log-dir on a volume keeps all of a job's output".to_owned()
    }

    fn coordinator_title(&self) -> &'static str {
        "coordinator's pod"
    }
}
