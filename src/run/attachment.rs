//! Keeps a job attached: sends heartbeats on its `Attach` stream, opens the stream again when it
//! breaks or falls silent, and carries requests over whichever connection is current.
//!
//! The stream starts on the connection that also carries the job's output, input and results. It
//! soon moves to one of its own, so that no heartbeat and no kill waits behind those.

use std::time::Duration;

use mpictl_common::backoff::{Backoff, LONGEST_PAUSE};
use mpictl_common::ids::JobId;
use mpictl_common::signal::Signal;
use mpictl_common::transport::{Route, Transport};
use mpictl_common::wording::has_ended;
use mpictl_proto::v1::{AttachRequest, AttachResponse, DetachRequest, KillRequest, SignalRequest};
use tokio::sync::{mpsc, oneshot, watch};
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep, sleep_until};
use tokio_stream::StreamExt;
use tokio_stream::wrappers::WatchStream;
use tonic::Status;

use crate::client::{Client, answer, explain, is_broken};
use crate::failure::Failure;

/// The stream counts as broken after this many heartbeats with no answer. Silence is not measured
/// in time, since this process may have been stopped.
const UNANSWERED_HEARTBEATS: u32 = 3;
/// These two values are used until the coordinator has given its own.
const FIRST_HEARTBEAT: Duration = Duration::from_secs(5);
const FIRST_RECONNECT_TIMEOUT: Duration = Duration::from_secs(30);
/// How long the stream shares its connection. A small job has ended by then, and pays for no second one.
const MOVE_DELAY: Duration = Duration::from_millis(100);

/// What happens on an attached job's stream.
pub enum AttachEvent {
    Heard(Box<AttachResponse>),
    /// The connection is broken, and a new one is being dialled.
    Cut,
    /// The job has ended and its output is delivered, or else the coordinator is given up.
    Over(Result<(), Failure>),
}

/// A `run`'s hold on its job. The coordinator ends the job if this is gone for the node timeout.
pub struct Attachment {
    job: JobId,
    /// Our number as the job's client.
    pub number: u32,
    events: mpsc::Receiver<AttachEvent>,
    /// The connection of the stream and of requests.
    client: watch::Receiver<Client>,
    /// The connection for bulk data. It changes only when the coordinator had to be dialled again.
    bulk_client: watch::Receiver<Client>,
    suspended: watch::Sender<bool>,
    _task: JoinSet<()>,
}

impl Attachment {
    pub fn open(client: Client, job: JobId, number: u32) -> Self {
        // When this is full the task waits; its reader never blocks.
        let (event_sender, events) = mpsc::channel(16);
        let (current_bulk, bulk_client) = watch::channel(client.clone());
        let (current, client) = watch::channel(client);
        let suspended = watch::Sender::new(false);
        let task = AttachTask {
            job,
            number,
            events: event_sender,
            current,
            current_bulk,
            suspended: suspended.clone(),
            heartbeat: FIRST_HEARTBEAT,
            reconnect_timeout: FIRST_RECONNECT_TIMEOUT,
        };
        Self {
            job,
            number,
            events,
            client,
            bulk_client,
            suspended,
            _task: JoinSet::from_iter([task.run()]),
        }
    }

    /// Waits for the next event. It is safe to cancel.
    pub async fn next(&mut self) -> AttachEvent {
        let lost =
            || AttachEvent::Over(Err(Failure::launcher("the link to the coordinator failed")));
        self.events.recv().await.unwrap_or_else(lost)
    }

    pub fn client(&self) -> Client {
        self.client.borrow().clone()
    }

    /// Returns a receiver of the connection for bulk data, and of each that replaces it.
    pub fn clients(&self) -> watch::Receiver<Client> {
        self.bulk_client.clone()
    }

    /// Asks for the ranks to be stopped or continued.
    pub fn set_suspended(&self, suspended: bool) {
        self.suspended.send_replace(suspended);
    }

    /// Asks for the job's end. The request is repeated on each new connection until the coordinator
    /// has answered.
    pub fn kill(
        &self,
        signal: Signal,
        now: bool,
    ) -> impl Future<Output = Result<(), Failure>> + use<> {
        let (job, client) = (self.job.to_string(), Some(self.number));
        let (mut clients, mut redials) = (self.client.clone(), self.bulk_client.clone());
        async move {
            let request_id = super::new_request_id()?;
            let request = KillRequest { job, signal: signal.number(), now, request_id, client };
            loop {
                // A move of the stream must not repeat the request, which a coordinator of protocol 1
                // would take for a second one.
                redials.mark_unchanged();
                let client = clients.borrow_and_update().clone();
                let mut jobs = client.jobs();
                let changed = tokio::select! {
                    answered = jobs.kill(request.clone()) => match answered {
                        Ok(_) => return Ok(()),
                        Err(status) if is_broken(&status) => clients.changed().await,
                        Err(status) => return Err(explain(&client.route, &status)),
                    },
                    changed = redials.changed() => changed,
                };
                // With the task gone, the job is over one way or another.
                if changed.is_err() {
                    return Ok(());
                }
            }
        }
    }

    /// Asks once for the job to be detached, unless it has another client by now.
    pub fn detach(&self) -> impl Future<Output = Result<(), Failure>> + use<> {
        let request = DetachRequest { job: self.job.to_string(), client: Some(self.number) };
        let client = self.client();
        async move { client.ask(client.jobs().detach(request)).await.map(drop) }
    }

    /// Asks for a signal to be delivered. It asks only once, since a repeat could deliver the
    /// signal twice.
    pub fn signal(&self, signal: Signal) -> impl Future<Output = Result<(), Failure>> + use<> {
        let request = SignalRequest {
            job: self.job.to_string(),
            signal: signal.number(),
            client: Some(self.number),
        };
        let client = self.client();
        async move { client.ask(client.jobs().signal(request)).await.map(drop) }
    }
}

/// The background task that keeps the stream open.
struct AttachTask {
    job: JobId,
    number: u32,
    events: mpsc::Sender<AttachEvent>,
    current: watch::Sender<Client>,
    current_bulk: watch::Sender<Client>,
    /// Each send, changed or not, puts a request on the stream.
    suspended: watch::Sender<bool>,
    heartbeat: Duration,
    reconnect_timeout: Duration,
}

impl AttachTask {
    async fn run(mut self) {
        let mut client = self.current.borrow().clone();
        let mut shares_connection = true;
        let end = loop {
            let status = match self.attach(&client, shares_connection).await {
                Ok(None) => break Ok(()),
                Ok(Some(own)) => {
                    (client.transport, shares_connection) = (own, false);
                    self.current.send_replace(client.clone());
                    continue;
                }
                Err(status) => status,
            };
            if is_broken(&status) {
                let _ = self.events.send(AttachEvent::Cut).await;
            }
            if let Err(failure) = client.recover(&status, self.reconnect_timeout).await {
                break Err(failure);
            }
            shares_connection = true;
            self.current.send_replace(client.clone());
            self.current_bulk.send_replace(client.clone());
        };
        let _ = self.events.send(AttachEvent::Over(end)).await;
    }

    /// Keeps one stream open until the job is over. If it `shares_connection`, it returns sooner,
    /// with a new connection to move to.
    async fn attach(
        &mut self,
        client: &Client,
        shares_connection: bool,
    ) -> Result<Option<Transport>, Status> {
        let (job, number) = (self.job.to_string(), self.number);
        let requests = WatchStream::new(self.suspended.subscribe())
            .map(move |suspended| AttachRequest { job: job.clone(), suspended, client: number });
        // The requests end when this function returns, since the connection may live on.
        let (_open, closed) = oneshot::channel::<()>();
        let requests = futures_util::StreamExt::take_until(requests, closed);
        let mut responses = answer(client.jobs().attach(requests)).await?;
        let (mut sent_at, mut unanswered, mut ended) = (Instant::now(), 0, false);
        let may_move = shares_connection && matches!(client.route, Route::Tls(_));
        let mut own_connection = std::pin::pin!(dial_after_delay(&client.route));
        loop {
            tokio::select! {
                biased;
                response = responses.message() => match response? {
                    Some(response) => {
                        unanswered = 0;
                        ended = response.status.as_ref().is_some_and(has_ended);
                        self.hear(response).await;
                    }
                    None if ended => return Ok(None),
                    None => return Err(Status::unavailable("it closed the stream before the job ended")),
                },
                own = &mut own_connection, if may_move && !ended => return Ok(Some(own)),
                () = sleep_until(sent_at + self.heartbeat) => {
                    if unanswered == UNANSWERED_HEARTBEATS {
                        return Err(Status::unavailable("it does not answer heartbeats"));
                    }
                    (sent_at, unanswered) = (Instant::now(), unanswered + 1);
                    self.suspended.send_modify(|_| {});
                }
            }
        }
    }

    async fn hear(&mut self, response: AttachResponse) {
        let span = |ms| {
            (ms > 0).then(|| Duration::from_millis(ms).min(mpictl_common::units::MAX_DURATION))
        };
        self.heartbeat = span(response.heartbeat_ms).unwrap_or(self.heartbeat);
        self.reconnect_timeout = span(response.orphan_timeout_ms).unwrap_or(self.reconnect_timeout);
        let _ = self.events.send(AttachEvent::Heard(Box::new(response))).await;
    }
}

/// Makes another connection to the coordinator. It tries until it succeeds, since the shared
/// connection serves meanwhile.
async fn dial_after_delay(route: &Route) -> Transport {
    sleep(MOVE_DELAY).await;
    let mut backoff = Backoff::default();
    loop {
        if let Ok(connection) = route.connect().await {
            return connection.transport;
        }
        backoff.pause(LONGEST_PAUSE).await;
    }
}
