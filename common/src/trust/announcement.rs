//! How a connected peer learns where its coordinator can be reached, and that another one has taken over.
//!
//! A coordinator may add an [`Announcement`] to each answer. If it has standbys, the peer also asks for one every few
//! seconds. Once any connection has heard of a later term, those to the former leader are cut. Nothing else would end
//! them while that leader is frozen.

use std::fmt;
use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;
use std::task::{Context, Poll};
use std::time::Duration;

use futures_util::future::BoxFuture;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::time::{sleep, timeout};
use tonic::body::Body;
use tower::ServiceExt;

use super::{Address, ByteStream, Credentials, connect};
use crate::transport::{Transport, boxed};

const PROBE_INTERVAL: Duration = Duration::from_secs(3);
const PROBE_TIMEOUT: Duration = Duration::from_secs(2);
const REDIAL_PAUSE: Duration = Duration::from_secs(1);

/// What a coordinator says of itself, written `TERM ADDRESS`.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Announcement {
    /// The term of its epoch if it may have standbys, and otherwise 0.
    pub term: u64,
    /// Its own hosts and those of its standbys, with its own first.
    pub address: Address,
}

impl Announcement {
    /// The name of the header that carries it.
    pub const HEADER: &str = "mpictl-coordinators";

    fn read(headers: &http::HeaderMap) -> Option<Self> {
        let (term, address) = headers.get(Self::HEADER)?.to_str().ok()?.split_once(' ')?;
        Some(Self { term: term.parse().ok()?, address: address.parse().ok()? })
    }
}

impl fmt::Display for Announcement {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{} {}", self.term, self.address)
    }
}

/// Takes in the announcements on one connection.
#[derive(Clone)]
pub(super) struct Listener {
    credentials: Credentials,
    /// The term of the coordinator at the other end, as far as it is known. It is 0 until some term is.
    term: Arc<AtomicU64>,
}

/// A stream whose reads fail once its coordinator has been replaced.
pub(super) struct UntilReplaced<S> {
    stream: S,
    /// `None` once that has happened.
    replaced: Option<BoxFuture<'static, ()>>,
}

impl Listener {
    pub fn new(credentials: &Credentials) -> Self {
        let term = *credentials.term.borrow();
        Self { credentials: credentials.clone(), term: Arc::new(term.into()) }
    }

    pub fn guard<S: ByteStream>(&self, stream: S) -> UntilReplaced<S> {
        let (own, terms) = (Arc::clone(&self.term), self.credentials.term.clone());
        let replaced = async move {
            let _ =
                terms.subscribe().wait_for(|latest| (1..*latest).contains(&own.load(SeqCst))).await;
        };
        UntilReplaced { stream, replaced: Some(Box::pin(replaced)) }
    }

    pub fn listen_on(self, transport: Transport) -> Transport {
        boxed(transport.map_response(move |response| {
            if let Some(announcement) = Announcement::read(response.headers()) {
                self.hear(announcement);
            }
            response
        }))
    }

    fn hear(&self, Announcement { term, address }: Announcement) {
        // A cluster that was restored from a backup may be back at an earlier term, so this is the last word.
        self.term.store(term, SeqCst);
        self.credentials.term.send_if_modified(|latest| std::mem::replace(latest, term) != term);
        // A leader is best dialled first. Otherwise the user's own order stands.
        let known = self.credentials.current_address();
        self.credentials.move_to(if term > 0 {
            address.followed_by(&known)
        } else {
            known.followed_by(&address)
        });
    }
}

impl Credentials {
    /// Keeps asking who leads, once the coordinator is known to have a term. It never returns.
    pub(super) async fn follow_leader(&self) {
        let mut transport = None;
        loop {
            let _ = self.term.subscribe().wait_for(|term| *term > 0).await;
            sleep(if transport.is_some() { PROBE_INTERVAL } else { REDIAL_PAUSE }).await;
            transport = timeout(PROBE_TIMEOUT, self.probe(transport)).await.ok().flatten();
        }
    }

    /// Makes a health check, on a new connection if there is none. Returns the connection if it has answered.
    async fn probe(&self, transport: Option<Transport>) -> Option<Transport> {
        let transport = match transport {
            Some(transport) => transport,
            None => connect(self).await.ok()?.transport,
        };
        let empty_message = Body::new("\0".repeat(5));
        let request = http::Request::post("/grpc.health.v1.Health/Check")
            .header("content-type", "application/grpc");
        transport.clone().oneshot(request.body(empty_message).ok()?).await.ok().and(Some(transport))
    }
}

impl<S: ByteStream> AsyncRead for UntilReplaced<S> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        self.replaced.take_if(|replaced| replaced.as_mut().poll(context).is_ready());
        match self.replaced {
            Some(_) => Pin::new(&mut self.stream).poll_read(context, buffer),
            None => Poll::Ready(Err(io::Error::other("another coordinator has taken over"))),
        }
    }
}

impl<S: ByteStream> AsyncWrite for UntilReplaced<S> {
    fn poll_write(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.stream).poll_write(context, bytes)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        slices: &[io::IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.stream).poll_write_vectored(context, slices)
    }

    fn is_write_vectored(&self) -> bool {
        self.stream.is_write_vectored()
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(context)
    }
}
