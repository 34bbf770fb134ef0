//! A way to reach a coordinator that has no address on our network, such as one in a pod.

use std::io;
use std::pin::Pin;
use std::sync::Arc;

use tokio::io::{AsyncRead, AsyncWrite};

/// Bytes to and from a coordinator's port.
pub trait ByteStream: AsyncRead + AsyncWrite + Send + Unpin {}

impl<T: AsyncRead + AsyncWrite + Send + Unpin> ByteStream for T {}

type Opening = Pin<Box<dyn Future<Output = io::Result<Box<dyn ByteStream>>> + Send>>;

/// Opens streams in place of TCP connections. TLS runs inside each, so a tunnel is not trusted.
#[derive(Clone)]
pub struct Tunnel(Arc<dyn Fn() -> Opening + Send + Sync>);

impl Tunnel {
    /// Makes a tunnel that calls `open` for each connection. An error of the kind
    /// [`io::ErrorKind::PermissionDenied`] says that trying again will not help.
    pub fn new<F>(open: impl Fn() -> F + Send + Sync + 'static) -> Self
    where
        F: Future<Output = io::Result<Box<dyn ByteStream>>> + Send + 'static,
    {
        Self(Arc::new(move || Box::pin(open())))
    }

    pub(super) async fn open(&self) -> io::Result<Box<dyn ByteStream>> {
        self.0().await
    }
}
