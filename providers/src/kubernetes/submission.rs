//! One run's Job, from its creation until all of its objects are gone.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::{Duration, Instant};

use async_trait::async_trait;
use futures_util::future::try_join_all;
use mpictl_common::ids::JobId;
use mpictl_common::spec::Spec;
use mpictl_common::transport::Route;
use mpictl_common::trust::{Address, DEFAULT_PORT, JoinToken, Key, enrol_through};
use mpictl_common::units::show_duration;
use mpictl_common::verdict;
use mpictl_proto::v1::{Application, JobStatus, Remains, Verdict};
use serde_json::{Value, json};
use tokio::time::{sleep, timeout};

use super::api::{Api, ApiError, Cause, Kind, persist};
use super::cluster::Cluster;
use super::coordinator_pod::Instructions;
use super::manifests::{JobName, Manifests, Owner, Role};
use super::pod_state::{Pod, PodState, PullFailures};
use super::provider::{PodDeployer, Prepared};
use super::record::JobRecord;
use super::supply::Order;
use super::watch::{PodNews, PodWatch};
use super::{handover, result};
use crate::cluster_coordinator::{CoordinatorSecret, describe, wait_limit};
use crate::{Deployment, ProviderError, RemoteCoordinator, Runtime};

/// The key of the owner's token in the Secret that has the Job's name.
pub const TOKEN_KEY: &str = "token";

/// The time between tries at a call, and between looks at a pod's events while nothing changes.
const RETRY_INTERVAL: Duration = Duration::from_secs(2);
/// How long `run` tries to reach a coordinator whose pod runs. If that pod ends, its end tells the user more.
const ENROLMENT_TIMEOUT: Duration = Duration::from_secs(30);
/// How long `run` waits for its pods to be gone. They go by themselves after that.
const REMOVAL_TIMEOUT: Duration = Duration::from_secs(30);

/// Creates the job's objects, starts its coordinator, and returns the route to it.
pub(super) async fn submit(
    deployer: &PodDeployer,
    mut prepared: Prepared,
    spec: &Spec,
    runtime: &dyn Runtime,
    deployment: &mut Deployment,
) -> Result<Route, ProviderError> {
    let (api, cluster) = deployer.cluster.open().await?;
    let secret = CoordinatorSecret::generate(runtime)?;
    let description = describe(prepared.name.0, &secret.user, spec);
    let submission = Submission { api, cluster, name: prepared.name, description, record: None };
    let (mut show, mut phase) = (runtime.progress_line(), "creating its objects".to_owned());
    let mut report = |now: String| {
        show(&now);
        phase = now;
    };
    let start = async {
        let starter =
            Starter { submission: &submission, may_queue: spec.queue_timeout().is_some() };
        // This finds most mistakes before there is anything to remove.
        let worker = starter.await_admission(&prepared.manifests.worker, &mut report).await?;
        prepared.manifests.share_pull_secrets(&worker);
        deployment.set_remote(submission.clone());
        starter.start(prepared, secret, deployer.node_timeout, spec, &mut report).await
    };
    let (option, limit) = wait_limit(spec);
    let started = timeout(limit, start).await;
    let late = |_| format!("the job passed its {option} of {} while {phase}", show_duration(limit));
    started.map_err(late).map_err(verdict::unschedulable)?
}

/// A job whose objects may exist.
#[derive(Clone)]
struct Submission {
    api: Api,
    cluster: Cluster,
    name: JobName,
    /// What the job is, for when its coordinator can no longer say.
    description: JobStatus,
    /// It is written once the job has been submitted.
    record: Option<JobRecord>,
}

/// The steps that lead to a running coordinator.
struct Starter<'a> {
    submission: &'a Submission,
    /// The job waits for room in the quota.
    may_queue: bool,
}

/// Shows what `run` is waiting for.
type Report<'a> = &'a mut dyn FnMut(String);

impl Starter<'_> {
    async fn start(
        &self,
        Prepared { name, manifests, binary }: Prepared,
        secret: CoordinatorSecret,
        node_timeout: Duration,
        spec: &Spec,
        report: Report<'_>,
    ) -> Result<Route, ProviderError> {
        let api = &self.submission.api;
        let address = Address::with_default_port(&name.to_string(), DEFAULT_PORT);
        let token = secret.token(address.map_err(ProviderError::internal)?)?;
        let owner = self.create_objects(&manifests, &token, report).await?;
        let pod = self.await_pod(report).await?;

        let Manifests { worker, size, .. } = manifests;
        let order = Order { name, worker, size, may_queue: self.may_queue };
        let (sends_binary, is_detached) = (binary.is_some(), spec.message().detached);
        let instructions =
            Instructions { secret, order, owner, node_timeout, sends_binary, is_detached };
        let connect = async {
            let attached = loop {
                match api.attach(&pod, Role::Coordinator.name()).await {
                    Ok(attached) => break attached,
                    Err(error) if error.cause == Cause::Permission => return Err(error.into()),
                    Err(error) => report(format!("waiting for the coordinator's pod: {error}")),
                }
                sleep(RETRY_INTERVAL).await;
            };
            report("starting the coordinator".into());
            handover::send(attached, binary, &instructions).await;
            let deadline = Instant::now() + ENROLMENT_TIMEOUT;
            loop {
                match enrol(api, pod.clone(), &token).await {
                    Err(error)
                        if !matches!(error, ProviderError::Refused(_))
                            && Instant::now() < deadline =>
                    {
                        report(format!("starting the coordinator: {error}"));
                    }
                    answer => return answer,
                }
                sleep(RETRY_INTERVAL).await;
            }
        };
        let route = tokio::select! {
            route = connect => route?,
            verdict = self.submission.died() => return Err(verdict.into()),
        };
        self.change_job(json!({ "activeDeadlineSeconds": null })).await?;
        Ok(route)
    }

    /// Sets these fields of the Job's specification.
    async fn change_job(&self, fields: Value) -> Result<(), ApiError> {
        let (name, change) = (self.submission.name.to_string(), json!({ "spec": fields }));
        persist(|| self.submission.api.patch(Kind::Job, &name, &change)).await
    }

    /// Creates the Job and what it owns, and returns it as an owner. The Job may make its pod only once
    /// that pod's account exists, since a failure would make it wait for seconds.
    async fn create_objects(
        &self,
        manifests: &Manifests,
        token: &JoinToken,
        report: Report<'_>,
    ) -> Result<Owner, ApiError> {
        let Submission { api, name, .. } = self.submission;
        let mut job = manifests.job.clone();
        job["spec"]["parallelism"] = 0.into();
        let owner = Owner::new(Kind::Job, api.create(Kind::Job, &job).await?);
        let mut secret = name.object(Kind::Secret, "");
        secret["stringData"] = json!({ TOKEN_KEY: token.expose() });
        let create = async |(kind, object)| api.create(kind, &owner.adopt(object)).await;
        // A user may bind only a role that exists.
        let (bindings, others): (Vec<_>, Vec<_>) =
            manifests.account.iter().cloned().partition(|(kind, _)| *kind == Kind::RoleBinding);
        try_join_all(others.into_iter().chain([(Kind::Secret, secret)]).map(&create)).await?;
        try_join_all(bindings.into_iter().map(&create)).await?;
        self.await_admission(&manifests.coordinator, report).await?;
        self.change_job(json!({ "parallelism": 1 })).await?;
        Ok(owner)
    }

    /// Waits until the server would create this pod, and returns it as it would then be.
    async fn await_admission(&self, pod: &Value, report: Report<'_>) -> Result<Value, ApiError> {
        let try_create = || self.submission.api.try_create(Kind::Pod, pod);
        // A server that cannot be reached at all is named at once.
        let mut answer = try_create().await;
        loop {
            match answer {
                Err(error) if error.cause == Cause::Quota && self.may_queue => {
                    report(format!("waiting for the quota: {error}"));
                }
                other => return other,
            }
            sleep(RETRY_INTERVAL).await;
            answer = persist(try_create).await;
        }
    }

    /// Waits until the coordinator's pod runs, and returns its name.
    async fn await_pod(&self, report: Report<'_>) -> Result<String, Verdict> {
        let Submission { api, name, .. } = self.submission;
        let mut pods = PodWatch::new(api, name.pod_selector(Role::Coordinator));
        let (mut pod, mut pulls, mut warning) = (None::<Pod>, PullFailures::default(), None);
        loop {
            let state = pod.as_ref().map(|pod| pod.state(Role::Coordinator));
            let object = pod.as_ref().map_or(name.to_string(), |pod| pod.name().to_owned());
            if let Some(cause) = state.as_ref().and_then(|state| pulls.judge(state, Instant::now()))
            {
                return Err(unstarted(&cause));
            }
            let why = match state {
                Some(PodState::Running) => return Ok(object),
                Some(PodState::Broken(cause) | PodState::Leaving(cause)) => {
                    return Err(unstarted(&cause));
                }
                Some(PodState::Ended(end)) => return Err(unstarted(&end.cause)),
                Some(PodState::Unscheduled(why)) => why,
                Some(PodState::PullFailed(why)) => Some(why),
                Some(PodState::Preparing) | None => warning.take(),
            };
            report(
                why.into_iter().fold("waiting for the coordinator's pod".into(), |text, why| {
                    format!("{text}: {why}")
                }),
            );
            match timeout(RETRY_INTERVAL, pods.next()).await {
                Ok(PodNews::All(mut all, _)) if !all.is_empty() || pod.is_none() => pod = all.pop(),
                Ok(PodNews::Changed(changed)) => pod = Some(*changed),
                Ok(PodNews::All(..) | PodNews::Removed(_)) => {
                    return Err(unstarted("its pod was deleted"));
                }
                Ok(PodNews::Failed(error)) if error.cause == Cause::Passing => {
                    warning = Some(error.to_string())
                }
                Ok(PodNews::Failed(error)) => return Err(error.into()),
                Err(_) => warning = api.latest_warning(&object).await,
            }
        }
    }
}

fn unstarted(cause: &str) -> Verdict {
    verdict::internal(format!("the job's coordinator did not start: {cause}"))
}

/// Gets a certificate from the coordinator in this pod, and returns the route to it.
pub async fn enrol(api: &Api, pod: String, token: &JoinToken) -> Result<Route, ProviderError> {
    let key = Key::generate().map_err(ProviderError::internal)?;
    match enrol_through(Some(api.tunnel(pod, DEFAULT_PORT)), token, &key, None).await {
        Ok(credentials) => Ok(Route::Tls(Arc::new(credentials))),
        Err(error) if error.may_pass() => Err(ProviderError::internal(error)),
        Err(error) => Err(ProviderError::Refused(error.to_string())),
    }
}

#[async_trait(?Send)]
impl RemoteCoordinator for Submission {
    fn application(&self) -> Application {
        Application { id: self.name.to_string(), ..Default::default() }
    }

    fn publish(
        &mut self,
        _job: JobId,
        _route: &Route,
        runtime: &dyn Runtime,
    ) -> Result<(), ProviderError> {
        self.record =
            Some(JobRecord::create(self.name, &self.cluster, &self.description, runtime)?);
        Ok(())
    }

    async fn died(&self) -> Verdict {
        let mut pods = PodWatch::new(&self.api, self.name.pod_selector(Role::Coordinator));
        let pod = loop {
            let pod = match pods.next().await {
                PodNews::All(mut all, _) => all.pop(),
                PodNews::Changed(pod) => Some(*pod),
                PodNews::Removed(pod) => break Some(*pod),
                PodNews::Failed(_) => continue,
            };
            if pod
                .as_ref()
                .is_none_or(|it| matches!(it.state(Role::Coordinator), PodState::Ended(_)))
            {
                break pod;
            }
        };
        let saved = result::read(&self.api, self.name).await.ok().flatten();
        let failure =
            saved.and_then(|it| it.status?.verdict).filter(|it| verdict::exit_code(it) != 0);
        failure.unwrap_or_else(|| result::coordinator_lost(pod.as_ref()))
    }

    async fn close(self: Box<Self>, status: JobStatus, runtime: &dyn Runtime) {
        // Another command that finds the Job gone looks here next.
        let has_ended = status.ended_at_ms.is_some();
        if let Some(record) = &self.record {
            record.save_remains(&Remains { status: Some(status), logs: Vec::new() });
        }
        match timeout(REMOVAL_TIMEOUT, remove(&self.api, self.name, has_ended)).await {
            Ok(Err(error)) if self.record.is_some() || error.cause != Cause::Permission => {
                runtime.say(&format!(
                    "{error}; what is left of {} will be removed by the cluster",
                    self.name
                ));
            }
            _ => {}
        }
    }
}

/// Deletes a job's objects, and waits until its pods are gone. Unless `has_ended`, they get no grace.
pub async fn remove(api: &Api, name: JobName, has_ended: bool) -> Result<(), ApiError> {
    api.delete(Kind::Job, &name.to_string()).await?;
    // The garbage collector would take them only one owner after another.
    api.delete_pods(&name.selector(), (!has_ended).then_some(1)).await?;
    let (mut pods, mut left) = (PodWatch::new(api, name.selector()), BTreeSet::new());
    loop {
        match pods.next().await {
            PodNews::All(all, _) => left = all.iter().map(|pod| pod.name().to_owned()).collect(),
            PodNews::Changed(pod) => drop(left.insert(pod.name().to_owned())),
            PodNews::Removed(pod) => drop(left.remove(pod.name())),
            PodNews::Failed(_) => return Ok(()),
        }
        if left.is_empty() {
            return Ok(());
        }
    }
}
