//! A cluster for one job: a throw-away CA and coordinator in this process, joined to a provider.

use std::io;
use std::net::SocketAddr;
use std::time::Duration;

use mpictl_common::demand::Wanted;
use mpictl_common::descriptors;
use mpictl_common::trust::{Address, Key};
use mpictl_coordinator::Coordinator;
use mpictl_coordinator::cluster::ProviderNews;
use mpictl_coordinator::trust::{Trust, own_address};
use mpictl_proto::v1::Verdict;
use mpictl_providers::hosting::Hosting;
use mpictl_providers::link::{Link, Message};
use tokio::net::TcpListener;
use tokio::sync::watch;

use crate::failure::Failure;

/// How long a provider has to give back what it holds.
const RELEASE_PATIENCE: Duration = Duration::from_secs(30);

#[derive(Clone)]
pub struct Hosted {
    pub coordinator: Coordinator,
    pub trust: Trust,
    pub port: u16,
    /// Never marked as seen, so that each clone learns of the submission.
    wanted: watch::Receiver<Wanted>,
}

impl Hosted {
    /// The port is served for as long as the runtime lasts.
    pub async fn open(hosting: &Hosting, ca: Key) -> Result<Self, Failure> {
        let (listener, port, address) = open_port(hosting)?;
        descriptors::raise_limit();
        let trust = Trust::ephemeral_with(ca, address).map_err(Failure::launcher)?;
        let coordinator = Coordinator::provided(hosting.node_timeout);
        let wanted = coordinator.wanted().await.map_err(Failure::launcher)?;
        let (server, routes) = (trust.clone(), trust.add_services(coordinator.routes()));
        tokio::spawn(async move { server.serve(listener, routes).await });
        Ok(Self { coordinator, trust, port, wanted })
    }

    pub async fn submitted(&self) {
        let _ = self.wanted.clone().changed().await;
    }

    /// Runs a provider from the job's submission until `closing`, and then lets it release its agents.
    pub async fn provide<F>(
        &self,
        closing: impl Future<Output = ()>,
        provider: impl FnOnce(Link) -> F,
    ) where
        F: Future<Output = Result<(), Verdict>>,
    {
        let mut closing = std::pin::pin!(closing);
        tokio::select! { () = self.submitted() => {}, () = &mut closing => return }
        let (link, mut messages) = Link::new(self.wanted.clone());
        let mut provider = std::pin::pin!(provider(link));
        let relay = async move {
            loop {
                tokio::select! {
                    () = &mut closing => break,
                    Some(message) = messages.recv() => self.pass_on(message).await,
                }
            }
            drop(messages);
            self.coordinator.dismiss().await;
            tokio::time::sleep(RELEASE_PATIENCE).await;
        };
        tokio::select! {
            () = relay => {}
            ended = &mut provider => if let Err(verdict) = ended {
                self.coordinator.hear_provider(ProviderNews::Failed(verdict)).await;
            },
        }
    }

    async fn pass_on(&self, message: Message) {
        let news = match message {
            Message::Token(uses, ttl, reply) => {
                let token = self.trust.create_token(None, uses, ttl).await;
                return drop(reply.send(token.map_err(|error| error.to_string())));
            }
            Message::Lost(node, cause) => return self.coordinator.node_gone(node, cause),
            Message::Progress(text) => ProviderNews::Progress(text),
            Message::Failed(verdict) => ProviderNews::Failed(verdict),
            Message::Notice(text) => ProviderNews::Notice(text),
            Message::Preempting(node, cause) => ProviderNews::Preempting(node, cause),
        };
        self.coordinator.hear_provider(news).await;
    }
}

/// A listener within the settings, its port, and the address by which agents reach it.
pub fn open_port(hosting: &Hosting) -> Result<(TcpListener, u16, Address), Failure> {
    let (listener, bound) = listen(hosting).map_err(|error| {
        Failure::launcher(format!(
            "cannot listen on {}: {error}; check coordinator.listen and coordinator.ports",
            hosting.listen
        ))
    })?;
    let address = match &hosting.advertise {
        Some(hosts) => Address::with_default_port(hosts, bound.port()).map_err(Failure::usage)?,
        None => own_address(bound).map_err(|cause| {
            Failure::launcher(format!(
                "cannot work out this host's address ({cause}); set coordinator.advertise"
            ))
        })?,
    };
    Ok((listener, bound.port(), address))
}

fn listen(hosting: &Hosting) -> io::Result<(TcpListener, SocketAddr)> {
    let mut tries =
        hosting.ports.clone().map(|port| Trust::listen(SocketAddr::new(hosting.listen, port)));
    let in_use = |tried: &io::Result<_>| {
        tried.as_ref().is_err_and(|error| error.kind() == io::ErrorKind::AddrInUse)
    };
    let listener = tries
        .find(|tried| !in_use(tried))
        .unwrap_or_else(|| Err(io::ErrorKind::AddrInUse.into()))?;
    let bound = listener.local_addr()?;
    Ok((listener, bound))
}
