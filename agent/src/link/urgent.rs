//! Opens the urgent lane of a control link, and holds the orders that come by it too early.

use std::collections::BTreeMap;
use std::time::Duration;

use futures_util::future::{BoxFuture, FutureExt};
use futures_util::stream::{self, BoxStream, Stream, StreamExt};
use mpictl_common::backoff::{Backoff, LONGEST_PAUSE};
use mpictl_common::lanes::Outbound;
use mpictl_common::transport::{Route, Transport};
use mpictl_proto::v1::control_client::ControlClient;
use mpictl_proto::v1::{self as pb, from_node};
use tokio::time::{sleep, timeout};
use tonic::{Code, Status};

/// How long after the Welcome the lane is dialled. The handshake then takes no time from a small
/// job whose agents were started for it.
const DIAL_DELAY: Duration = Duration::from_millis(100);

/// The coordinator's messages on the urgent lane. An error or the end means that the link is broken.
pub type UrgentInbound = BoxStream<'static, Result<pb::ToNode, Status>>;

/// Dials the urgent lane of the link `link` when the result is polled, and sends `outbound` on it.
/// Until a dial succeeds, the link works with its main lane alone.
pub fn open(
    route: Route,
    link: u64,
    outbound: Outbound<pb::FromNode>,
    dial_timeout: Duration,
) -> UrgentInbound {
    // Direct calls have no socket to wait in.
    if matches!(route, Route::InProcess(_)) {
        return stream::pending().boxed();
    }
    let opening = super::from_node(from_node::Message::UrgentLaneOf(link));
    let outbound = stream::iter([opening]).chain(outbound);
    dial(route, dial_timeout).then(|transport| call(transport, outbound)).flatten_stream().boxed()
}

async fn dial(route: Route, dial_timeout: Duration) -> Transport {
    sleep(DIAL_DELAY).await;
    let mut backoff = Backoff::default();
    loop {
        match timeout(dial_timeout, route.connect()).await {
            Ok(Ok(connection)) => return connection.transport,
            Ok(Err(error)) => tracing::debug!(%error, "cannot open the urgent lane"),
            Err(_) => tracing::debug!("cannot open the urgent lane in time"),
        }
        backoff.pause(LONGEST_PAUSE).await;
    }
}

/// Makes the lane's call. With a coordinator that knows no such call, the lane stays silent.
fn call(
    transport: Transport,
    outbound: impl Stream<Item = pb::FromNode> + Send + 'static,
) -> BoxFuture<'static, UrgentInbound> {
    Box::pin(async move {
        match ControlClient::new(transport).urgent(outbound).await {
            Ok(inbound) => inbound.into_inner().boxed(),
            Err(status) if status.code() == Code::Unimplemented => stream::pending().boxed(),
            Err(status) => stream::iter([Err(status)]).boxed(),
        }
    })
}

/// Orders that came by the urgent lane for a share that the agent does not hold. Its Assign may
/// still be on the main lane, so each waits for that, or for its own original.
#[derive(Default)]
pub struct EarlyOrders(BTreeMap<u64, pb::ShareOrder>);

impl EarlyOrders {
    pub fn hold(&mut self, number: u64, order: pb::ShareOrder) {
        self.0.insert(number, order);
    }

    /// Takes the order whose original has now come.
    pub fn take_numbered(&mut self, number: u64) -> Option<pb::ShareOrder> {
        self.0.remove(&number)
    }

    /// Takes the orders for a share whose Assign has now come, oldest first.
    pub fn take_for(&mut self, id: &pb::ShareId) -> Vec<pb::ShareOrder> {
        let taken = self.0.extract_if(.., |_, order| order.id.as_ref() == Some(id));
        taken.map(|(_, order)| order).collect()
    }
}
