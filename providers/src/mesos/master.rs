//! HTTP to the masters: finding the leader, reading its stream of events, and making calls.

use std::error::Error;
use std::time::Duration;

use bytes::Bytes;
use http::header::{ACCEPT, AUTHORIZATION, CONTENT_TYPE, HOST, LOCATION};
use http::{HeaderValue, Request, Response, StatusCode};
use http_body_util::{BodyExt, Full, Limited};
use hyper::body::Incoming;
use hyper::client::conn::http1::{self, SendRequest};
use hyper_util::rt::TokioIo;
use mpictl_common::task;
use mpictl_common::trust::Address;
use mpictl_common::units::show_duration;
use serde_json::Value;
use tokio::net::TcpStream;
use tokio::task::JoinSet;
use tokio::time::{Instant, timeout, timeout_at};

use super::config::{Config, MASTER_PORT};
use super::event::Event;
use super::excerpt;
use super::records::Records;

const PATH: &str = "/api/v1/scheduler";
const STREAM_ID: &str = "Mesos-Stream-Id";
const DIAL_TIMEOUT: Duration = Duration::from_secs(5);
const ANSWER_TIMEOUT: Duration = Duration::from_secs(15);
/// After this many redirects, the masters are taken to be in the middle of an election.
const MAX_REDIRECTS: usize = 4;
const MISSED_HEARTBEATS: u32 = 5;
const MAX_ERROR_BYTES: usize = 64 << 10;

/// Why a call to the masters failed. Each text names the master.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum MasterError {
    #[error("{0}")]
    Unreachable(String),
    /// A master is there, and none leads yet.
    #[error("{0}")]
    Leaderless(String),
    /// Asking again would not help.
    #[error("{0}")]
    Refused(String),
}

type Cause = Box<dyn Error + Send + Sync>;

/// One connection to one master.
struct MasterConnection {
    sender: SendRequest<Full<Bytes>>,
    _connection: JoinSet<hyper::Result<()>>,
}

/// A master, and the headers that every request to it carries.
struct Peer {
    address: Address,
    authorization: Option<HeaderValue>,
    stream: Option<HeaderValue>,
}

/// An open stream of events from the leading master.
pub struct Subscription {
    peer: Peer,
    _stream_connection: MasterConnection,
    body: Incoming,
    records: Records,
    silence_limit: Duration,
    heard: Instant,
    /// The connection for calls. It is closed between steps, so it is never found to have gone
    /// stale.
    call_connection: Option<MasterConnection>,
}

impl Subscription {
    /// Subscribes, trying each master in turn. If all fail, it returns the error that says the
    /// most.
    pub async fn open(config: &Config, subscribe: &Value) -> Result<Self, MasterError> {
        let (mut causes, mut leaderless) = (Vec::new(), None);
        for master in config.masters.each() {
            match Self::follow(master, config, subscribe).await {
                Err(MasterError::Unreachable(cause)) => causes.push(cause),
                Err(error @ MasterError::Leaderless(_)) => leaderless = Some(error),
                done => return done,
            }
        }
        Err(leaderless.unwrap_or(MasterError::Unreachable(causes.join("; "))))
    }

    async fn follow(
        address: Address,
        config: &Config,
        subscribe: &Value,
    ) -> Result<Self, MasterError> {
        let first = address.to_string();
        let mut peer = Peer { address, authorization: config.authorization.clone(), stream: None };
        for redirects in 0..=MAX_REDIRECTS {
            let (connection, response) = match peer.post(None, subscribe).await {
                Ok(answered) => answered,
                Err(error) if redirects == 0 => return Err(error),
                Err(dead) => {
                    return Err(MasterError::Leaderless(format!("{dead} ({first} named it)")));
                }
            };
            let header = |name: &str| response.headers().get(name).cloned();
            match (response.status(), header(STREAM_ID), header(LOCATION.as_str())) {
                (StatusCode::OK, stream @ Some(_), _) => {
                    return Ok(Self {
                        peer: Peer { stream, ..peer },
                        _stream_connection: connection,
                        body: response.into_body(),
                        records: Records::default(),
                        silence_limit: ANSWER_TIMEOUT,
                        heard: Instant::now(),
                        call_connection: None,
                    });
                }
                (StatusCode::TEMPORARY_REDIRECT, _, Some(to)) if let Some(to) = leader(&to) => {
                    peer.address = to;
                }
                _ => return Err(peer.refusal("SUBSCRIBE", response).await),
            }
        }
        Err(MasterError::Leaderless(format!(
            "the Mesos masters behind {first} redirect in a circle"
        )))
    }

    /// Waits for the next event. An error ends the subscription. It is safe to cancel.
    pub async fn next(&mut self) -> Result<Event, MasterError> {
        let event = self.read().await.map_err(|cause| self.peer.unreachable(&*cause))?;
        if let Event::Subscribed { heartbeat, .. } = event {
            self.silence_limit = heartbeat * MISSED_HEARTBEATS;
        }
        Ok(event)
    }

    async fn read(&mut self) -> Result<Event, Cause> {
        loop {
            if let Some(record) = self.records.pop()? {
                return Ok(Event::parse(&record).ok_or("it sent an event that makes no sense")?);
            }
            let frame = timeout_at(self.heard + self.silence_limit, self.body.frame()).await;
            let frame =
                frame.map_err(|_| silent(self.silence_limit))?.ok_or("it closed the stream")??;
            self.heard = Instant::now();
            if let Some(data) = frame.data_ref() {
                self.records.push(data);
            }
        }
    }

    /// Makes a call. Success means only that the master has queued it.
    pub async fn call(&mut self, call: &Value) -> Result<(), MasterError> {
        let (connection, response) = self.peer.post(self.call_connection.take(), call).await?;
        if response.status() != StatusCode::ACCEPTED {
            return Err(self
                .peer
                .refusal(call["type"].as_str().unwrap_or_default(), response)
                .await);
        }
        self.call_connection = Some(connection);
        Ok(())
    }

    pub fn close_call_connection(&mut self) {
        self.call_connection = None;
    }
}

impl Peer {
    async fn post(
        &self,
        connection: Option<MasterConnection>,
        call: &Value,
    ) -> Result<(MasterConnection, Response<Incoming>), MasterError> {
        let exchange = async {
            let mut connection = connection;
            if let Some(open) = &mut connection
                && open.sender.ready().await.is_err()
            {
                connection = None;
            }
            let mut connection = match connection {
                Some(connection) => connection,
                None => {
                    timeout(DIAL_TIMEOUT, self.dial()).await.map_err(|_| silent(DIAL_TIMEOUT))??
                }
            };
            let response = connection.sender.send_request(self.request(call)?).await?;
            Ok::<_, Cause>((connection, response))
        };
        let answered = timeout(ANSWER_TIMEOUT, exchange).await;
        let answered = answered.unwrap_or_else(|_| Err(silent(ANSWER_TIMEOUT).into()));
        answered.map_err(|cause| self.unreachable(&*cause))
    }

    async fn dial(&self) -> Result<MasterConnection, Cause> {
        let host = self.address.names().next().unwrap_or_default();
        let found = task::lookup_host(host, self.address.port()).await?;
        let socket = TcpStream::connect(&found[..]).await?;
        socket.set_nodelay(true)?;
        let (sender, connection) = http1::handshake(TokioIo::new(socket)).await?;
        Ok(MasterConnection { sender, _connection: JoinSet::from_iter([connection]) })
    }

    /// Builds the HTTP request. The master takes no parameter after a media type, not even a
    /// charset.
    fn request(&self, call: &Value) -> http::Result<Request<Full<Bytes>>> {
        let mut request = Request::post(PATH)
            .header(HOST, self.address.to_string())
            .header(CONTENT_TYPE, "application/json")
            .header(ACCEPT, "application/json");
        for (name, value) in
            [(AUTHORIZATION.as_str(), &self.authorization), (STREAM_ID, &self.stream)]
        {
            if let Some(value) = value {
                request = request.header(name, value);
            }
        }
        request.body(Full::new(call.to_string().into()))
    }

    fn unreachable(&self, cause: &(dyn Error + Send + Sync)) -> MasterError {
        MasterError::Unreachable(format!(
            "cannot reach the Mesos master at {}: {cause}",
            self.address
        ))
    }

    async fn refusal(&self, call: &str, response: Response<Incoming>) -> MasterError {
        let (status, master) = (response.status(), format!("the Mesos master at {}", self.address));
        let body = Limited::new(response.into_body(), MAX_ERROR_BYTES).collect();
        let body = timeout(ANSWER_TIMEOUT, body).await.ok().and_then(Result::ok);
        let said =
            excerpt(&String::from_utf8_lossy(&body.map(|it| it.to_bytes()).unwrap_or_default()));
        let said = if said.is_empty() { status.to_string() } else { format!("{status}: {said}") };
        match status {
            StatusCode::UNAUTHORIZED => MasterError::Refused(format!(
                "{master} {} mesos.principal and mesos.secret-file",
                match self.authorization {
                    Some(_) => "refused the credentials: check",
                    None => "wants credentials: set",
                }
            )),
            StatusCode::BAD_REQUEST => {
                MasterError::Refused(format!("{master} refused {call} ({said})"))
            }
            StatusCode::TEMPORARY_REDIRECT | StatusCode::SERVICE_UNAVAILABLE => {
                MasterError::Leaderless(format!("{master} is not leading ({said})"))
            }
            _ => MasterError::Unreachable(format!("{master} answered {call} with {said}")),
        }
    }
}

fn silent(silence_limit: Duration) -> String {
    format!("it was silent for {}", show_duration(silence_limit))
}

/// Reads the leader's address from a redirect. Masters write `//HOST:PORT/PATH`, and their manual
/// shows a bare `HOST:PORT`.
fn leader(location: &HeaderValue) -> Option<Address> {
    let location = location.to_str().ok()?.trim_start_matches("http://").trim_start_matches("//");
    Address::with_default_port(location.split('/').next()?, MASTER_PORT).ok()?.each().next()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_redirect_may_lack_its_scheme_or_its_path() {
        let leader = |text| leader(&HeaderValue::from_static(text)).map(|it| it.to_string());
        for location in ["//m:1/api/v1/scheduler", "m:1", "http://m:1/api/v1/scheduler"] {
            assert_eq!(leader(location).as_deref(), Some("m:1"));
        }
        assert_eq!([leader("https://m:1/"), leader("/path")], [None, None]);
    }
}
