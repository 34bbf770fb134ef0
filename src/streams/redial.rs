//! The way to the `Streams` service, across broken connections.

use std::error::Error;
use std::time::Duration;

use mpictl_common::transport::{DialError, MAX_MESSAGE_BYTES, Route, Transport};
use mpictl_proto::v1::streams_client::StreamsClient;
use tonic::{Code, Status};

const SHORTEST_PAUSE: Duration = Duration::from_millis(20);
const LONGEST_PAUSE: Duration = Duration::from_secs(2);

/// Whether the coordinator said no, so that asking again cannot help. Only a status that was made
/// at this end has a source.
pub fn is_refusal(status: &Status) -> bool {
    status.source().is_none()
        && !matches!(
            status.code(),
            Code::Unavailable | Code::Unknown | Code::Cancelled | Code::Aborted
        )
}

pub struct Redial {
    pub route: Route,
    transport: Transport,
    pause: Duration,
}

impl Redial {
    pub fn new(route: Route, transport: Transport) -> Self {
        Self { route, transport, pause: SHORTEST_PAUSE }
    }

    pub fn client(&self) -> StreamsClient<Transport> {
        StreamsClient::new(self.transport.clone()).max_decoding_message_size(MAX_MESSAGE_BYTES)
    }

    /// A call has got through, so the next break is a new one.
    pub fn worked(&mut self) {
        self.pause = SHORTEST_PAUSE;
    }

    /// Tries once for a new connection, after a jittered pause that doubles with each try.
    pub async fn again(&mut self) -> Result<(), DialError> {
        tokio::time::sleep(self.pause.mul_f64(0.5 + fastrand::f64() / 2.0)).await;
        self.pause = LONGEST_PAUSE.min(self.pause * 2);
        self.transport = self.route.connect().await?.transport;
        Ok(())
    }
}
