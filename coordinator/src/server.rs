//! Builds a coordinator from its parts and connects them. This file also has the ways to reach a
//! coordinator that need no certificate: direct calls, a Unix socket, and methods for a provider.

use std::path::Path;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use mpictl_common::demand::{Roster, Wanted};
use mpictl_common::identity::Identity;
use mpictl_common::ids::JobId;
use mpictl_common::ids::NodeName;
use mpictl_common::task;
use mpictl_common::transport::{self, CONNECTION_WINDOW, STREAM_WINDOW, Transport};
use mpictl_common::units::Size;
use tokio::net::{UnixListener, UnixStream};
use tokio::sync::watch;
use tokio_stream::StreamExt;
use tokio_stream::wrappers::UnixListenerStream;
use tonic::body::Body;
use tonic::transport::Server;
use tower::ServiceExt;

use crate::clock::{Clock, ClockHistory};
use crate::cluster::{
    Caps, Cluster, Event, Policy, ProviderNews, RestoreError, Rules, Settings, Time, Timeouts,
};
use crate::database::{Database, DatabaseError};
use crate::engine::{self, Engine, EngineHandle, LifecycleEvent};
use crate::expiry;
use crate::files::{InputCopies, InputStore, ResultRelay, Suppliers};
use crate::log_history::LogHistory;
use crate::services::{AwaitedNodes, UnopenedLanes};
use crate::store::{Store, StoreError};
use crate::streams::{LogCaps, LogStore, LogStoreError, Streams};
use crate::trust::Trust;

/// How long clients of the Unix socket may delay the end of a `run` while they read their last
/// answers.
const SHUTDOWN_TIMEOUT: Duration = Duration::from_secs(2);

/// How long the client of a job that may outlive its coordinator waits for a successor. YARN takes ten minutes to
/// give up a silent ApplicationMaster.
const SUCCESSOR_TIMEOUT: Duration = Duration::from_secs(15 * 60);

/// The settings of a coordinator with a state directory.
#[derive(Debug, Clone, Copy)]
pub struct StandingSettings {
    pub node_timeout: Duration,
    pub orphan_timeout: Duration,
    /// How long an ended job and its logs are kept.
    pub keep_jobs: Duration,
    pub log_caps: LogCaps,
    pub caps: Caps,
    /// How much uploaded content is kept for each user.
    pub cache_size: Size,
}

/// Why a coordinator could not carry on from its state directory.
#[derive(Debug, thiserror::Error)]
pub enum OpenError {
    #[error(transparent)]
    Store(#[from] StoreError),
    #[error("the database holds a damaged record: {0}")]
    Restore(#[from] RestoreError),
    #[error(transparent)]
    Logs(#[from] LogStoreError),
    #[error("cannot get a random number: {0}")]
    Random(getrandom::Error),
    #[error(transparent)]
    Database(#[from] DatabaseError),
    #[error("cannot name the store of logs: {0}")]
    LogId(std::io::Error),
    #[error("{}", .0.message())]
    Output(#[from] tonic::Status),
}

/// A handle to a running coordinator, which implements the gRPC services. Clones share the
/// coordinator, and it runs for as long as the tokio runtime that it was made in.
#[derive(Clone)]
pub struct Coordinator {
    pub(crate) engine: EngineHandle,
    pub(crate) settings: Settings,
    pub(crate) store: Store,
    pub(crate) streams: Streams,
    pub(crate) log_history: LogHistory,
    pub(crate) inputs: InputStore,
    /// Only a coordinator of one job that may have a successor has them.
    pub(crate) input_copies: Option<Arc<InputCopies>>,
    pub(crate) suppliers: Suppliers,
    pub(crate) results: ResultRelay,
    pub(crate) unopened_lanes: UnopenedLanes,
    pub(crate) awaited_nodes: AwaitedNodes,
    /// The CA and the audit log. Only a standing coordinator has them here.
    pub(crate) trust: Option<Trust>,
    /// The id for the next job, if a provider has chosen it.
    pub(crate) next_job: Arc<Mutex<Option<JobId>>>,
}

impl Coordinator {
    /// Starts a coordinator for one `run` on one machine. Nothing is stored, there are no leases,
    /// and ranks run as their agent's user. A job that no registered node can hold is refused, so
    /// wait for [`Self::nodes_registered`] before submitting.
    pub fn in_memory() -> Self {
        Self::unstored(Settings { timeouts: Timeouts::default(), policy: Policy::ONE_MACHINE })
    }

    /// Starts a coordinator for one job whose agents a provider brings. Submit the job at once. It
    /// waits for agents for its queue timeout, or else its start timeout, and says through
    /// [`Self::wanted`] what it lacks.
    pub fn for_one_job(node_timeout: Duration) -> Self {
        let timeouts = Timeouts { node: node_timeout, orphan: node_timeout };
        Self::unstored(Settings { timeouts, policy: Policy::ONE_JOB })
    }

    /// Does what [`Self::for_one_job`] does, for a job whose state is in a database that a successor can take over.
    /// It carries on from what the database holds.
    pub async fn for_lasting_job(
        job: JobId,
        node_timeout: Duration,
        database: Database,
        input_copies: InputCopies,
    ) -> Result<Self, OpenError> {
        let timeouts = Timeouts { node: node_timeout, orphan: SUCCESSOR_TIMEOUT };
        let settings = Settings { timeouts, policy: Policy::ONE_JOB };
        let streams = Streams::with_archive(job, database.clone()).await?;
        let coordinator = Self::restore(
            settings,
            database,
            streams,
            Clock::start(),
            |time| time,
            Rules::default(),
            None,
        )?;
        if coordinator.engine.job_summary(job).await.map_err(tonic::Status::from)?.is_none() {
            coordinator.streams.job_over(job);
        }
        Ok(Self { input_copies: Some(Arc::new(input_copies)), ..coordinator })
    }

    /// Gives the next job this id in place of a random one.
    pub fn name_next_job(&self, job: JobId) {
        *self.next_job.lock().unwrap_or_else(PoisonError::into_inner) = Some(job);
    }

    /// Returns the id for a job that is being submitted.
    pub(crate) fn new_job_id(&self) -> Result<JobId, getrandom::Error> {
        let chosen = self.next_job.lock().unwrap_or_else(PoisonError::into_inner).take();
        chosen.map_or_else(JobId::random, Ok)
    }

    fn unstored(settings: Settings) -> Self {
        let (store, streams, clock) =
            (Store::in_memory(), Streams::new(LogStore::in_memory()), Clock::start());
        let (handle, inbox) = engine::channel();
        let cluster = Cluster::new(settings, clock.now());
        Engine::new(cluster, settings, clock, store.clone(), None, notify_streams(streams.clone()))
            .start(inbox, Vec::new());
        Self::new(handle, settings, store, streams, None)
    }

    /// Starts a standing coordinator that carries on from the state in the database. `state_dir` is its own
    /// directory, and `data_dir` holds the logs and the uploaded files.
    pub async fn open(
        database: Database,
        [state_dir, data_dir]: [&Path; 2],
        standing: StandingSettings,
        rules: Rules,
        trust: Trust,
    ) -> Result<Self, OpenError> {
        let timeouts = Timeouts { node: standing.node_timeout, orphan: standing.orphan_timeout };
        let settings =
            Settings { timeouts, policy: Policy { caps: standing.caps, ..Policy::STANDING } };
        let logs = LogStore::open(&data_dir.join("logs"), standing.log_caps)?;
        let clock = Clock::start();
        let log_history =
            LogHistory::open(&database, &data_dir.join("logs"), &trust.address(), clock.now())
                .await;
        let log_history = log_history
            .inspect_err(|error| tracing::warn!(%error, "`logs` may not report every gap"));
        let history =
            ClockHistory::open(database.clone(), state_dir, clock, timeouts.orphaned_after()).await;
        let (streams, correct) = (Streams::new(logs.clone()), |stored| history.correct(stored));
        let coordinator = Self::restore(
            settings,
            database,
            streams.clone(),
            clock,
            correct,
            rules,
            Some(trust.clone()),
        )?;
        task::spawn(finish_expiry(coordinator.store.clone(), logs, streams));
        task::spawn(expiry::run(history, coordinator.store.clone(), trust, standing.keep_jobs));
        let files = data_dir.join("files");
        let inputs = task::blocking_or_inline(move || InputStore::open(files, standing.cache_size));
        let inputs = inputs.await.map_err(DatabaseError::from)?;
        Ok(Self { inputs, log_history: log_history.unwrap_or_default(), ..coordinator })
    }

    /// Starts the engine on what the database holds. `correct` converts a stored time to this clock.
    fn restore(
        settings: Settings,
        database: Database,
        streams: Streams,
        clock: Clock,
        correct: impl Fn(Time) -> Time,
        rules: Rules,
        trust: Option<Trust>,
    ) -> Result<Self, OpenError> {
        let (handle, inbox) = engine::channel();
        let reporter = handle.clone();
        let (store, mut saved) =
            Store::open(database, move |outcomes| reporter.report_writes(outcomes))?;
        // A member has no specification, and the cluster announces it.
        let attached = |job: &mpictl_proto::v1::StoredJob| {
            Some((job.id.parse().ok()?, !job.spec.as_ref()?.detached))
        };
        let live: Vec<_> = saved.jobs.iter().filter_map(attached).collect();
        saved.jobs.sort_by_key(|job| correct(Time(job.submitted_at_ms)));
        let epoch_id = getrandom::u64().map_err(OpenError::Random)?;
        let mut cluster = Cluster::restore(settings, saved, epoch_id, clock.now())?;
        cluster.correct_times(correct);
        cluster.handle(Event::Rules(Box::new(rules)), clock.now());
        let listener = notify_streams(streams.clone());
        Engine::new(cluster, settings, clock, store.clone(), trust.clone(), listener)
            .start(inbox, live);
        Ok(Self::new(handle, settings, store, streams, trust))
    }

    fn new(
        engine: EngineHandle,
        settings: Settings,
        store: Store,
        streams: Streams,
        trust: Option<Trust>,
    ) -> Self {
        let (log_history, inputs, suppliers, results, unopened_lanes, awaited_nodes, next_job) =
            Default::default();
        Self {
            engine,
            settings,
            store,
            streams,
            log_history,
            inputs,
            input_copies: None,
            suppliers,
            results,
            unopened_lanes,
            awaited_nodes,
            trust,
            next_job,
        }
    }

    /// Returns a transport that calls this coordinator directly, as `identity`, with no socket or
    /// TLS.
    pub fn transport(&self, identity: Identity) -> Transport {
        transport::boxed(self.routes().map_request(move |mut request: http::Request<Body>| {
            request.extensions_mut().insert(identity.clone());
            request
        }))
    }

    /// Serves processes of our own user, as `identity`, until `stop`. Those that are connected by
    /// then get a little longer to read their last answers.
    pub async fn serve_unix(
        &self,
        listener: UnixListener,
        identity: Identity,
        stop: impl Future<Output = ()>,
    ) {
        let ours = |socket: &UnixStream| {
            socket.peer_cred().is_ok_and(|peer| peer.uid() == nix::unistd::geteuid().as_raw())
        };
        let incoming = UnixListenerStream::new(listener)
            .filter(move |socket| socket.as_ref().map_or(true, ours));
        // Each connection holds a clone of the service, and so of the receiver.
        let (connections, held) = tokio::sync::watch::channel(());
        let service = self.transport(identity).map_request(move |request: http::Request<Body>| {
            let _held = &held;
            request
        });
        let serve = Server::builder()
            .initial_stream_window_size(STREAM_WINDOW)
            .initial_connection_window_size(CONNECTION_WINDOW)
            .serve_with_incoming(service, incoming);
        tokio::select! { _ = serve => {}, () = stop => {} }
        let _ = tokio::time::timeout(SHUTDOWN_TIMEOUT, connections.closed()).await;
    }

    /// Serves the web page, with states only, for as long as the runtime lasts.
    pub fn serve_page(&self, listener: tokio::net::TcpListener) {
        task::spawn(crate::plain_http::serve(
            listener,
            crate::web::router(self.clone(), None, false),
        ));
    }

    /// Reports that a provider saw this node end, and its ranks with it.
    pub fn node_gone(&self, node: NodeName, cause: String) {
        let engine = self.engine.clone();
        task::spawn(async move { engine.node_gone(node, cause).await });
    }

    /// Follows the agents that the job wants from its provider.
    pub async fn wanted(&self) -> Result<watch::Receiver<Wanted>, tonic::Status> {
        Ok(self.engine.watch_wanted().await?)
    }

    /// Passes on news from the provider. News that comes before the job is submitted is dropped.
    pub async fn hear_provider(&self, news: ProviderNews) {
        self.engine.provider_spoke(news).await;
    }

    /// Checks that the engine is running, by waiting for it to answer. Returns false if it has
    /// died.
    pub async fn is_healthy(&self) -> bool {
        self.engine.health_check().await.is_ok()
    }

    /// Says that the job's agents are a fixed set. Call it before the job is submitted.
    pub async fn expect_roster(&self, roster: Roster) {
        self.engine.expect_roster(roster).await;
    }

    /// Tells the agents of a fixed set to stop. Other agents are stopped by their provider.
    pub async fn dismiss(&self) {
        self.engine.dismiss_roster().await;
    }

    /// Waits until this many agents are linked.
    pub async fn nodes_registered(&self, count: usize) {
        if let Ok(mut linked) = self.engine.watch_link_count().await {
            let _ = linked.wait_for(|linked| *linked >= count).await;
        }
    }
}

/// Makes the engine's listener, which tells the streams what jobs and attempts exist.
///
/// These are direct calls that never block. A queue in between would be wrong: a node could start
/// an attempt and send its output before the streams knew of that attempt.
fn notify_streams(streams: Streams) -> impl Fn(LifecycleEvent) + Send {
    move |event| match event {
        LifecycleEvent::JobLive { job, attached } => streams.job_live(job, attached),
        LifecycleEvent::AttemptPlaced(id, nodes) => streams.attempt_placed(id, nodes),
        LifecycleEvent::AttemptOver(id) => streams.attempt_over(id),
        LifecycleEvent::ClientDetached(job) => streams.detach(job),
        LifecycleEvent::ClientChanged(job, client) => streams.change_client(job, client),
        LifecycleEvent::JobOver(job) => streams.job_over(job),
        LifecycleEvent::JobExpired(job) => streams.expire(job),
    }
}

/// Deletes the output of jobs that have no record. A job's record is deleted before its output, and
/// the last coordinator may have died in between.
async fn finish_expiry(store: Store, logs: LogStore, streams: Streams) {
    let jobs = match logs.jobs().await {
        Ok(jobs) => jobs,
        Err(status) => return tracing::warn!("{}", status.message()),
    };
    for job in jobs {
        if store.is_known_absent(job).await {
            streams.expire(job);
        }
    }
}
