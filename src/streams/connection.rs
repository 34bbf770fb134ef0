//! The client's connection to the `Streams` service, which is replaced when it breaks.

use mpictl_common::backoff::{Backoff, LONGEST_PAUSE};
use mpictl_common::transport::{DialError, MAX_MESSAGE_BYTES, Route, Transport};
use mpictl_proto::v1::streams_client::StreamsClient;

/// The current transport, and the route by which to make another.
pub struct StreamsConnection {
    pub route: Route,
    transport: Transport,
    backoff: Backoff,
}

impl StreamsConnection {
    pub fn new(route: Route, transport: Transport) -> Self {
        Self { route, transport, backoff: Backoff::default() }
    }

    /// Makes a connection by the same route, on another transport or else on this one's.
    pub fn with_transport(&self, transport: Option<Transport>) -> Self {
        Self::new(self.route.clone(), transport.unwrap_or_else(|| self.transport.clone()))
    }

    pub fn client(&self) -> StreamsClient<Transport> {
        StreamsClient::new(self.transport.clone()).max_decoding_message_size(MAX_MESSAGE_BYTES)
    }

    /// Makes the next pause the shortest again. Call it when a call has got through.
    pub fn reset_backoff(&mut self) {
        self.backoff = Backoff::default();
    }

    /// Tries once to make a new connection, after a pause that grows with each try.
    pub async fn reconnect(&mut self) -> Result<(), DialError> {
        self.backoff.pause(LONGEST_PAUSE).await;
        self.transport = self.route.connect().await?.transport;
        Ok(())
    }
}
