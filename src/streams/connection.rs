//! The way to the `Streams` service, across broken connections.

use mpictl_common::backoff::{Backoff, LONGEST_PAUSE};
use mpictl_common::transport::{DialError, MAX_MESSAGE_BYTES, Route, Transport};
use mpictl_proto::v1::streams_client::StreamsClient;

pub struct StreamsConnection {
    pub route: Route,
    transport: Transport,
    backoff: Backoff,
}

impl StreamsConnection {
    pub fn new(route: Route, transport: Transport) -> Self {
        Self { route, transport, backoff: Backoff::default() }
    }

    pub fn client(&self) -> StreamsClient<Transport> {
        StreamsClient::new(self.transport.clone()).max_decoding_message_size(MAX_MESSAGE_BYTES)
    }

    /// A call has got through, so the next break is a new one.
    pub fn reset_backoff(&mut self) {
        self.backoff = Backoff::default();
    }

    /// Tries once for a new connection, after a pause that grows with each try.
    pub async fn reconnect(&mut self) -> Result<(), DialError> {
        self.backoff.pause(LONGEST_PAUSE).await;
        self.transport = self.route.connect().await?.transport;
        Ok(())
    }
}
