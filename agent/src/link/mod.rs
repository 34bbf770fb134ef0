//! The agent's end of the control link, which `node.proto` specifies.
//!
//! [`ControlLink`] dials the coordinator, says Hello, sends pings, and hands orders to the shares.
//! When anything goes wrong it dials again, and both ends repeat what still holds. The shares see
//! the link only through [`LinkWatch`].

pub mod enrolment;
mod presence;
mod redial;
#[cfg(test)]
mod tests;
mod urgent;
mod watch;

use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use futures_util::StreamExt;
use mpictl_common::backoff::LONGEST_PAUSE;
use mpictl_common::ids::{AttemptId, NodeName};
use mpictl_common::lanes::{Arrivals, Lane, Outbox};
use mpictl_common::transport::{DialError, MAX_MESSAGE_BYTES, Route};
use mpictl_common::units::{MAX_DURATION, show_duration};
use mpictl_proto::v1::control_client::ControlClient;
use mpictl_proto::v1::{self as pb, from_node, news, order, to_node};
use mpictl_shepherd::frame::boot_clock_ms;
use tokio::time::{Instant, MissedTickBehavior, interval_at, timeout};
use tonic::{Code, Status, Streaming};

pub use self::presence::Presence;
use self::redial::Redial;
use self::urgent::{EarlyOrders, UrgentInbound};
use self::watch::{FASTEST_HEARTBEAT, share_news};
pub use self::watch::{LinkWatch, OpenLink, on_each_link};
use crate::shares::ShareSet;
use crate::{AgentError, ports};

/// The link counts as broken after this many heartbeats with no message from the coordinator.
const SILENT_HEARTBEATS: u32 = 3;
/// The least time that a dial is given. Otherwise it gets one heartbeat, so that a lost SYN does
/// not cost the node its jobs.
const MIN_DIAL_TIMEOUT: Duration = Duration::from_secs(1);
/// The time that a dial is given while the heartbeat's interval is not known yet.
const FIRST_DIAL_TIMEOUT: Duration = Duration::from_secs(5);
/// How long a stopping agent waits for the coordinator to close the link.
const GOODBYE_TIMEOUT: Duration = Duration::from_secs(1);
/// The link counts as broken when its main lane brings nothing for this long, though the urgent lane
/// works. One message of the largest size must fit in this time.
const MAIN_LANE_TIMEOUT: Duration = Duration::from_secs(120);

/// Keeps an agent connected to its coordinator, with one gRPC call after another.
pub struct ControlLink {
    name: NodeName,
    route: Route,
    hello: pb::Hello,
    link_watch: LinkWatch,
    call: Option<LinkCall>,
}

/// One open link, with its two lanes.
struct LinkCall {
    outbox: Outbox<pb::FromNode>,
    inbound: Streaming<pb::ToNode>,
    urgent: UrgentInbound,
    arrivals: Arrivals,
    early: EarlyOrders,
    /// The node's fault, marked as seen once this link has told of it.
    faults: tokio::sync::watch::Receiver<String>,
}

/// Why a link must be made again.
struct LinkBroken(String);

impl ControlLink {
    pub fn new(name: NodeName, route: Route, hello: pb::Hello, link_watch: LinkWatch) -> Self {
        Self { name, route, hello, link_watch, call: None }
    }

    pub fn name(&self) -> &NodeName {
        &self.name
    }

    pub fn route(&self) -> Route {
        self.route.clone()
    }

    /// Serves the coordinator, and dials again whenever the link breaks. Returns `Ok` when the
    /// coordinator dismisses this agent. Fails if it refuses the agent, or cannot be reached for
    /// `give_up_after` while no job is suspended.
    pub async fn keep_connected(
        &mut self,
        shares: &mut ShareSet,
        give_up_after: Option<Duration>,
    ) -> Result<(), AgentError> {
        let mut redial = Redial::new(give_up_after);
        loop {
            let error = match self.open(shares).await {
                Ok((call, heartbeat)) => {
                    let opened = Instant::now();
                    let call = self.call.insert(call);
                    let Err(LinkBroken(cause)) =
                        call.serve(&self.name, heartbeat, shares, &self.link_watch).await
                    else {
                        return Ok(());
                    };
                    // A link that breaks as soon as it is made must not become a busy loop.
                    if opened.elapsed() >= heartbeat {
                        redial = Redial::new(give_up_after);
                    }
                    self.unreachable(cause)
                }
                Err(error) => error,
            };
            self.call = None;
            self.link_watch.current.send_replace(None);
            let cap = self.link_watch.heartbeat.borrow().map_or(LONGEST_PAUSE, |beat| beat / 2);
            if shares.any_suspended() || *self.link_watch.coordinator_is_there.borrow() {
                redial.restart_clock();
            }
            redial.wait_after(error, cap).await?;
        }
    }

    /// Tells the coordinator that this agent stops for good, and waits briefly for it to close the
    /// link. A coordinator in our own process is stopping too, and is not waited for.
    pub async fn say_goodbye(self) {
        let Some(LinkCall { outbox, mut inbound, urgent: _kept_open, .. }) = self.call else {
            return;
        };
        let _ = outbox.send(from_node(from_node::Message::Goodbye(pb::Goodbye {})));
        drop(outbox);
        if !matches!(self.route, Route::InProcess(_)) {
            let heard = async { while let Ok(Some(_)) = inbound.message().await {} };
            let _ = timeout(GOODBYE_TIMEOUT, heard).await;
        }
    }

    /// Dials, exchanges Hello and Welcome, and offers the new link to the shares. Returns the call
    /// and the heartbeat's interval.
    async fn open(&mut self, shares: &mut ShareSet) -> Result<(LinkCall, Duration), DialError> {
        let limit = self
            .link_watch
            .heartbeat
            .borrow()
            .map_or(FIRST_DIAL_TIMEOUT, |it| it.max(MIN_DIAL_TIMEOUT));
        let silent = |limit| DialError::Unreachable {
            address: self.route.to_string(),
            cause: format!("no answer within {}", show_duration(limit)),
        };
        let connection =
            timeout(limit, self.route.connect()).await.map_err(|_| silent(limit))??;

        let sent_at_ms = boot_clock_ms();
        let (held, last_epoch) = (shares.held(), shares.last_epoch());
        let mut hello = pb::Hello { shares: held, last_epoch, sent_at_ms, ..self.hello.clone() };
        let mut faults = shares.faults();
        hello.fault.clone_from(&faults.borrow_and_update());
        self.link_watch.address.send_replace(connection.local_address);
        let facts = hello.facts.get_or_insert_default();
        let shown = |address: Option<IpAddr>| address.map(|it| it.to_string()).unwrap_or_default();
        facts.address = shown(connection.local_address);
        facts.coordinator_address = shown(connection.remote_address);
        facts.interfaces =
            connection.local_address.map(crate::facts::interfaces).unwrap_or_default();
        // A coordinator in our own process has no other node to tell of a port.
        if !matches!(self.route, Route::InProcess(_)) {
            hello.free_ports = (0..ports::OFFERED).map(|_| shares.ports.offer()).collect();
        }
        let link_name = fastrand::u64(..);
        hello.link = Some(link_name);
        let (outbox, lanes) = Outbox::open();
        let _ = outbox.send(from_node(from_node::Message::Hello(hello)));

        let mut client =
            ControlClient::new(connection.transport).max_decoding_message_size(MAX_MESSAGE_BYTES);
        let greeting = async {
            let mut inbound = client.link(lanes.main).await?.into_inner();
            match inbound.message().await?.and_then(|first| first.message) {
                Some(to_node::Message::Welcome(welcome)) => Ok((inbound, welcome)),
                _ => {
                    // A coordinator that turns us away is not suspended, and will renew no lease.
                    self.link_watch.set_coordinator_is_there(false);
                    Err(Status::unavailable("it sent no welcome"))
                }
            }
        };
        let welcome_timeout = limit * SILENT_HEARTBEATS;
        let greeted =
            timeout(welcome_timeout, greeting).await.map_err(|_| silent(welcome_timeout))?;
        let (inbound, welcome) = greeted.map_err(|status| self.classify_status(&status))?;

        if welcome.epoch.zip(last_epoch).is_some_and(|(new, last)| new.term < last.term) {
            return Err(self.unreachable("another coordinator has taken over from it".into()));
        }

        let heartbeat =
            Duration::from_millis(welcome.heartbeat_ms).clamp(FASTEST_HEARTBEAT, MAX_DURATION);
        shares.note_epoch(welcome.epoch);
        let dial_timeout = heartbeat.max(FIRST_DIAL_TIMEOUT);
        let mut call = LinkCall {
            outbox,
            inbound,
            urgent: urgent::open(self.route.clone(), link_name, lanes.urgent, dial_timeout),
            arrivals: Arrivals::default(),
            early: EarlyOrders::default(),
            faults,
        };
        for id in welcome.stale.iter().filter_map(|id| id.try_into().ok()) {
            call.release(id, shares).map_err(|LinkBroken(cause)| self.unreachable(cause))?;
        }
        let link = OpenLink::new(call.outbox.clone(), self.route.clone(), dial_timeout);
        self.link_watch.heartbeat.send_replace(Some(heartbeat));
        self.link_watch.renewed_at_ms.send_replace(sent_at_ms);
        self.link_watch.current.send_replace(Some(Arc::new(link)));
        if !matches!(self.route, Route::InProcess(_)) {
            tracing::info!(node = %self.name, coordinator = %self.route, "connected");
        }
        Ok((call, heartbeat))
    }

    fn unreachable(&self, cause: String) -> DialError {
        DialError::Unreachable { address: self.route.to_string(), cause }
    }

    /// Decides whether a status from the coordinator is a refusal, or an error that is worth
    /// another try.
    fn classify_status(&self, status: &Status) -> DialError {
        let cause = status.message().to_owned();
        match status.code() {
            Code::Unauthenticated
            | Code::PermissionDenied
            | Code::InvalidArgument
            | Code::FailedPrecondition
            | Code::Unimplemented => DialError::Refused { address: self.route.to_string(), cause },
            _ => self.unreachable(cause),
        }
    }
}

impl LinkCall {
    /// Sends pings and handles the coordinator's messages until the link breaks. Returns `Ok` if
    /// the agent is dismissed.
    async fn serve(
        &mut self,
        node: &NodeName,
        heartbeat: Duration,
        shares: &mut ShareSet,
        link_watch: &LinkWatch,
    ) -> Result<(), LinkBroken> {
        // Silence is counted in pings, so time that we spent stopped is not held against the peer.
        let mut pings = interval_at(Instant::now() + heartbeat, heartbeat);
        pings.set_missed_tick_behavior(MissedTickBehavior::Delay);
        let (mut unanswered, mut main_silent_for) = (0, Duration::ZERO);
        loop {
            let (received, lane) = tokio::select! {
                biased;
                _ = pings.tick() => {
                    if unanswered == SILENT_HEARTBEATS || main_silent_for > MAIN_LANE_TIMEOUT {
                        let silence = show_duration(main_silent_for);
                        return Err(LinkBroken(format!("it was silent for {silence}")));
                    }
                    unanswered += 1;
                    main_silent_for += heartbeat;
                    let ping = pb::Heartbeat { sent_at_ms: boot_clock_ms(), epoch: None };
                    self.send(from_node(from_node::Message::Ping(ping)))?;
                    continue;
                }
                // A failed epilog must be heard of before its share's cores are free.
                Ok(()) = self.faults.changed() => {
                    let fault = self.faults.borrow_and_update().clone();
                    self.send(from_node(from_node::Message::Fault(fault)))?;
                    continue;
                }
                id = shares.next_released() => {
                    self.send(released(id))?;
                    continue;
                }
                received = self.urgent.next() => (received, Lane::Urgent),
                received = self.inbound.next() => (received, Lane::Main),
            };
            let pb::ToNode { message, number } = received
                .ok_or_else(|| LinkBroken("it closed the link".into()))?
                .map_err(|status| LinkBroken(status.message().to_owned()))?;
            unanswered = 0;
            if lane == Lane::Main {
                main_silent_for = Duration::ZERO;
            }
            if !self.arrivals.admit(number, lane) {
                if let Some(order) = self.early.take_numbered(number) {
                    self.handle_order(node, order, shares)?;
                }
                continue;
            }
            match message {
                Some(to_node::Message::Pong(pong)) => {
                    // Each pong comes by both lanes, and the main lane may be far behind.
                    if pong.sent_at_ms > *link_watch.renewed_at_ms.borrow() {
                        link_watch.renewed_at_ms.send_replace(pong.sent_at_ms.min(boot_clock_ms()));
                        shares.note_epoch(pong.epoch);
                    }
                }
                Some(to_node::Message::Order(order)) => {
                    let id = order.id.as_ref().and_then(|id| AttemptId::try_from(id).ok());
                    if lane == Lane::Urgent && id.is_some_and(|id| !shares.holds(id)) {
                        self.early.hold(number, order);
                    } else {
                        self.handle_order(node, order, shares)?;
                    }
                }
                Some(to_node::Message::PortWanted(_)) => {
                    self.send(from_node(from_node::Message::FreePort(shares.ports.offer())))?;
                }
                Some(to_node::Message::Dismissal(_)) => return Ok(()),
                Some(to_node::Message::Welcome(_)) => {}
                None => tracing::warn!(
                    "ignoring a message of an unknown kind from the coordinator; upgrade this agent"
                ),
            }
        }
    }

    /// Acts on Assign and Release, and forwards any other known order to the share's shepherd.
    fn handle_order(
        &mut self,
        node: &NodeName,
        order: pb::ShareOrder,
        shares: &mut ShareSet,
    ) -> Result<(), LinkBroken> {
        let Some(id) = order.id.and_then(|id| AttemptId::try_from(&id).ok()) else {
            tracing::warn!("ignoring an order that names no valid share");
            return Ok(());
        };
        // Protobuf decodes a kind from a later release as no kind at all.
        let Some(kind) = order.order.and_then(|order| order.kind) else {
            tracing::warn!(share = %id, "ignoring an order of an unknown kind; upgrade this agent");
            return Ok(());
        };
        match kind {
            order::Kind::Assign(assign) => {
                shares.assign(id, node, assign);
                for early in self.early.take_for(&id.into()) {
                    self.handle_order(node, early, shares)?;
                }
            }
            order::Kind::Release(release) => {
                shares.note_epoch(release.epoch);
                self.release(id, shares)?;
            }
            kind => shares.forward(id, pb::Order { kind: Some(kind) }).map_err(|_| {
                LinkBroken(format!("the shepherd of {id} has fallen behind its orders"))
            })?,
        }
        Ok(())
    }

    /// Starts to release a share. If the agent does not hold the share, it answers Released at
    /// once, because an earlier link may have lost that answer.
    fn release(&mut self, id: AttemptId, shares: &ShareSet) -> Result<(), LinkBroken> {
        if shares.release(id) { Ok(()) } else { self.send(released(id)) }
    }

    fn send(&mut self, message: pb::FromNode) -> Result<(), LinkBroken> {
        self.outbox.send(message).map_err(|_| LinkBroken("it has stopped reading".into()))
    }
}

fn from_node(message: from_node::Message) -> pb::FromNode {
    pb::FromNode { message: Some(message), number: 0 }
}

fn released(id: AttemptId) -> pb::FromNode {
    share_news(id, news::Kind::Released(pb::Released {}))
}
