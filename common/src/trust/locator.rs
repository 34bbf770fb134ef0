//! A way to find a coordinator that has taken over at an address which nobody could announce beforehand.

use std::fmt;
use std::sync::Arc;

use futures_util::future::BoxFuture;

use super::Address;

/// Looks up where the coordinator is now. The answer need not be trusted, since a coordinator is known by its CA.
#[derive(Clone)]
pub struct Locator(Arc<dyn Fn() -> BoxFuture<'static, Option<Address>> + Send + Sync>);

impl Locator {
    pub fn new<F: Future<Output = Option<Address>> + Send + 'static>(
        locate: impl Fn() -> F + Send + Sync + 'static,
    ) -> Self {
        Self(Arc::new(move || Box::pin(locate())))
    }

    /// Returns `None` if nothing new is known.
    pub async fn locate(&self) -> Option<Address> {
        (self.0)().await
    }
}

impl fmt::Debug for Locator {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("Locator")
    }
}
