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
const DIAL_PATIENCE: Duration = Duration::from_secs(5);
const ANSWER_PATIENCE: Duration = Duration::from_secs(15);
/// Masters that point at each other are in the middle of an election.
const MAX_REDIRECTS: usize = 4;
const MISSED_HEARTBEATS: u32 = 5;
const MAX_ERROR_BYTES: usize = 64 << 10;

/// Each text names the master.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum Trouble {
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
struct Line {
    sender: SendRequest<Full<Bytes>>,
    _connection: JoinSet<hyper::Result<()>>,
}

/// A master, and the headers that every request to it carries.
struct Peer {
    address: Address,
    authorization: Option<HeaderValue>,
    stream: Option<HeaderValue>,
}

pub struct Subscription {
    peer: Peer,
    _line: Line,
    body: Incoming,
    records: Records,
    patience: Duration,
    heard: Instant,
    /// For calls. It is closed between steps, so it is never found to have gone stale.
    second_line: Option<Line>,
}

impl Subscription {
    /// Tries each master in turn. If all fail, gives the trouble that says the most.
    pub async fn open(config: &Config, subscribe: &Value) -> Result<Self, Trouble> {
        let (mut causes, mut leaderless) = (Vec::new(), None);
        for master in config.masters.each() {
            match Self::follow(master, config, subscribe).await {
                Err(Trouble::Unreachable(cause)) => causes.push(cause),
                Err(trouble @ Trouble::Leaderless(_)) => leaderless = Some(trouble),
                done => return done,
            }
        }
        Err(leaderless.unwrap_or(Trouble::Unreachable(causes.join("; "))))
    }

    async fn follow(address: Address, config: &Config, subscribe: &Value) -> Result<Self, Trouble> {
        let first = address.to_string();
        let mut peer = Peer { address, authorization: config.authorization.clone(), stream: None };
        for redirects in 0..=MAX_REDIRECTS {
            let (line, response) = match peer.post(None, subscribe).await {
                Ok(answered) => answered,
                Err(trouble) if redirects == 0 => return Err(trouble),
                Err(dead) => return Err(Trouble::Leaderless(format!("{dead} ({first} named it)"))),
            };
            let header = |name: &str| response.headers().get(name).cloned();
            match (response.status(), header(STREAM_ID), header(LOCATION.as_str())) {
                (StatusCode::OK, stream @ Some(_), _) => {
                    return Ok(Self {
                        peer: Peer { stream, ..peer },
                        _line: line,
                        body: response.into_body(),
                        records: Records::default(),
                        patience: ANSWER_PATIENCE,
                        heard: Instant::now(),
                        second_line: None,
                    });
                }
                (StatusCode::TEMPORARY_REDIRECT, _, Some(to)) if let Some(to) = leader(&to) => {
                    peer.address = to;
                }
                _ => return Err(peer.refusal("SUBSCRIBE", response).await),
            }
        }
        Err(Trouble::Leaderless(format!("the Mesos masters behind {first} redirect in a circle")))
    }

    /// An error ends the subscription. Cancelling this loses nothing.
    pub async fn next(&mut self) -> Result<Event, Trouble> {
        let event = self.read().await.map_err(|cause| self.peer.unreachable(&*cause))?;
        if let Event::Subscribed { heartbeat, .. } = event {
            self.patience = heartbeat * MISSED_HEARTBEATS;
        }
        Ok(event)
    }

    async fn read(&mut self) -> Result<Event, Cause> {
        loop {
            if let Some(record) = self.records.pop()? {
                return Ok(Event::parse(&record).ok_or("it sent an event that makes no sense")?);
            }
            let frame = timeout_at(self.heard + self.patience, self.body.frame()).await;
            let frame =
                frame.map_err(|_| silent(self.patience))?.ok_or("it closed the stream")??;
            self.heard = Instant::now();
            frame.data_ref().into_iter().for_each(|data| self.records.push(data));
        }
    }

    /// Success means only that the master has queued the call.
    pub async fn call(&mut self, call: &Value) -> Result<(), Trouble> {
        let (line, response) = self.peer.post(self.second_line.take(), call).await?;
        if response.status() != StatusCode::ACCEPTED {
            return Err(self
                .peer
                .refusal(call["type"].as_str().unwrap_or_default(), response)
                .await);
        }
        self.second_line = Some(line);
        Ok(())
    }

    pub fn rest(&mut self) {
        self.second_line = None;
    }
}

impl Peer {
    async fn post(
        &self,
        line: Option<Line>,
        call: &Value,
    ) -> Result<(Line, Response<Incoming>), Trouble> {
        let exchange = async {
            let mut line = line;
            if let Some(open) = &mut line
                && open.sender.ready().await.is_err()
            {
                line = None;
            }
            let mut line = match line {
                Some(line) => line,
                None => timeout(DIAL_PATIENCE, self.dial())
                    .await
                    .map_err(|_| silent(DIAL_PATIENCE))??,
            };
            let response = line.sender.send_request(self.request(call)?).await?;
            Ok::<_, Cause>((line, response))
        };
        let answered = timeout(ANSWER_PATIENCE, exchange).await;
        let answered = answered.unwrap_or_else(|_| Err(silent(ANSWER_PATIENCE).into()));
        answered.map_err(|cause| self.unreachable(&*cause))
    }

    async fn dial(&self) -> Result<Line, Cause> {
        let socket = TcpStream::connect(self.address.to_string()).await?;
        socket.set_nodelay(true)?;
        let (sender, connection) = http1::handshake(TokioIo::new(socket)).await?;
        Ok(Line { sender, _connection: JoinSet::from_iter([connection]) })
    }

    /// The master takes no parameter after a media type, not even a charset.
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

    fn unreachable(&self, cause: &(dyn Error + Send + Sync)) -> Trouble {
        Trouble::Unreachable(format!("cannot reach the Mesos master at {}: {cause}", self.address))
    }

    async fn refusal(&self, call: &str, response: Response<Incoming>) -> Trouble {
        let (status, master) = (response.status(), format!("the Mesos master at {}", self.address));
        let body = Limited::new(response.into_body(), MAX_ERROR_BYTES).collect();
        let body = timeout(ANSWER_PATIENCE, body).await.ok().and_then(Result::ok);
        let said =
            excerpt(&String::from_utf8_lossy(&body.map(|it| it.to_bytes()).unwrap_or_default()));
        let said = if said.is_empty() { status.to_string() } else { format!("{status}: {said}") };
        match status {
            StatusCode::UNAUTHORIZED => Trouble::Refused(format!(
                "{master} {} mesos.principal and mesos.secret-file",
                match self.authorization {
                    Some(_) => "refused the credentials: check",
                    None => "wants credentials: set",
                }
            )),
            StatusCode::BAD_REQUEST => {
                Trouble::Refused(format!("{master} refused {call} ({said})"))
            }
            StatusCode::TEMPORARY_REDIRECT | StatusCode::SERVICE_UNAVAILABLE => {
                Trouble::Leaderless(format!("{master} is not leading ({said})"))
            }
            _ => Trouble::Unreachable(format!("{master} answered {call} with {said}")),
        }
    }
}

fn silent(patience: Duration) -> String {
    format!("it was silent for {}", show_duration(patience))
}

/// Masters write `//HOST:PORT/PATH`, and their manual shows a bare `HOST:PORT`.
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
