//! Keeps a job attached: sends heartbeats on its `Attach` stream, opens the stream again when it
//! breaks or falls silent, and carries requests over whichever connection is current.

use std::time::Duration;

use mpictl_common::ids::JobId;
use mpictl_common::signal::Signal;
use mpictl_proto::v1::{AttachRequest, AttachResponse, KillRequest, SignalRequest};
use tokio::sync::{mpsc, watch};
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep_until};
use tokio_stream::StreamExt;
use tokio_stream::wrappers::WatchStream;
use tonic::Status;

use crate::client::{Client, answer, explain, is_broken};
use crate::failure::Failure;
use crate::report::states::has_ended;

/// The stream counts as broken after this many heartbeats with no answer. Silence is not measured
/// in time, since this process may have been stopped.
const UNANSWERED_HEARTBEATS: u32 = 3;
/// These two values are used until the coordinator has given its own.
const FIRST_HEARTBEAT: Duration = Duration::from_secs(5);
const FIRST_RECONNECT_TIMEOUT: Duration = Duration::from_secs(30);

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
    events: mpsc::Receiver<AttachEvent>,
    client: watch::Receiver<Client>,
    suspended: watch::Sender<bool>,
    _task: JoinSet<()>,
}

impl Attachment {
    pub fn open(client: Client, job: JobId) -> Self {
        // When this is full the task waits; its reader never blocks.
        let (event_sender, events) = mpsc::channel(16);
        let (current, client) = watch::channel(client);
        let suspended = watch::Sender::new(false);
        let task = AttachTask {
            job,
            events: event_sender,
            current,
            suspended: suspended.clone(),
            heartbeat: FIRST_HEARTBEAT,
            reconnect_timeout: FIRST_RECONNECT_TIMEOUT,
        };
        Self { job, events, client, suspended, _task: JoinSet::from_iter([task.run()]) }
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

    /// Returns a receiver of the present connection, and of each that replaces it.
    pub fn clients(&self) -> watch::Receiver<Client> {
        self.client.clone()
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
        let request = KillRequest { job: self.job.to_string(), signal: signal.number(), now };
        let mut clients = self.client.clone();
        async move {
            loop {
                let client = clients.borrow_and_update().clone();
                let mut jobs = client.jobs();
                let changed = tokio::select! {
                    answered = jobs.kill(request.clone()) => match answered {
                        Ok(_) => return Ok(()),
                        Err(status) if is_broken(&status) => clients.changed().await,
                        Err(status) => return Err(explain(&client.route, &status)),
                    },
                    changed = clients.changed() => changed,
                };
                // With the task gone, the job is over one way or another.
                if changed.is_err() {
                    return Ok(());
                }
            }
        }
    }

    /// Asks for a signal to be delivered. It asks only once, since a repeat could deliver the
    /// signal twice.
    pub fn signal(&self, signal: Signal) -> impl Future<Output = Result<(), Failure>> + use<> {
        let request = SignalRequest { job: self.job.to_string(), signal: signal.number() };
        let client = self.client();
        async move { client.ask(client.jobs().signal(request)).await.map(drop) }
    }
}

/// The background task that keeps the stream open.
struct AttachTask {
    job: JobId,
    events: mpsc::Sender<AttachEvent>,
    current: watch::Sender<Client>,
    /// Each send, changed or not, puts a request on the stream.
    suspended: watch::Sender<bool>,
    heartbeat: Duration,
    reconnect_timeout: Duration,
}

impl AttachTask {
    async fn run(mut self) {
        let mut client = self.current.borrow().clone();
        let end = loop {
            let Err(status) = self.attach(&client).await else { break Ok(()) };
            if is_broken(&status) {
                let _ = self.events.send(AttachEvent::Cut).await;
            }
            if let Err(failure) = client.recover(&status, self.reconnect_timeout).await {
                break Err(failure);
            }
            self.current.send_replace(client.clone());
        };
        let _ = self.events.send(AttachEvent::Over(end)).await;
    }

    async fn attach(&mut self, client: &Client) -> Result<(), Status> {
        let job = self.job.to_string();
        let requests = WatchStream::new(self.suspended.subscribe())
            .map(move |suspended| AttachRequest { job: job.clone(), suspended });
        let mut responses = answer(client.jobs().attach(requests)).await?;
        let (mut sent_at, mut unanswered, mut ended) = (Instant::now(), 0, false);
        loop {
            tokio::select! {
                biased;
                response = responses.message() => match response? {
                    Some(response) => {
                        unanswered = 0;
                        ended = response.status.as_ref().is_some_and(has_ended);
                        self.hear(response).await;
                    }
                    None if ended => return Ok(()),
                    None => return Err(Status::unavailable("it closed the stream before the job ended")),
                },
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
