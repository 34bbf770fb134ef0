//! Keeps a certificate from expiring. The key stays the same, and open connections are not touched.

use std::time::Duration;

use mpictl_proto::v1::RenewRequest;
use mpictl_proto::v1::certificates_client::CertificatesClient;
use tokio::time::{sleep, timeout};
use tower::BoxError;

use super::{Credentials, connect};
use crate::transport::Transport;

const ANSWER_TIMEOUT: Duration = Duration::from_secs(15);
/// The longest time between readings of the clock. A sleep does not count the time that a machine
/// is suspended, so one long sleep could miss the renewal.
const LONGEST_SLEEP: Duration = Duration::from_secs(3600);

impl Credentials {
    /// Gets a new certificate if a third of this one's life has passed, and saves it if the
    /// profile's file is ours.
    pub async fn renew_if_due(&self, transport: Transport) -> Result<(), BoxError> {
        if !self.principal().renewal_in().is_zero() {
            return Ok(());
        }
        let request = RenewRequest { signing_request: self.key().signing_request()?.into() };
        let renewed =
            timeout(ANSWER_TIMEOUT, CertificatesClient::new(transport).renew(request)).await??;
        if !self.replace_certificate(renewed.into_inner().certificate_pem)? {
            return Ok(());
        }
        Ok(self.save_if_ours()?)
    }

    /// Renews the certificate whenever that is due, and follows a change of the leading coordinator. It never returns.
    pub async fn keep_fresh(self) {
        tokio::join!(self.keep_renewing(), self.follow_leader());
    }

    /// Its waits have jitter, so peers that enrolled together renew at different times.
    async fn keep_renewing(&self) {
        loop {
            let principal = self.principal();
            let retry = (principal.life / 30).clamp(Duration::from_millis(200), LONGEST_SLEEP);
            sleep(principal.renewal_in().min(LONGEST_SLEEP) + retry.mul_f64(0.5 + fastrand::f64()))
                .await;
            if self.principal().renewal_in().is_zero() {
                let renewal = async { self.renew_if_due(connect(self).await?.transport).await };
                if let Err(error) = renewal.await {
                    tracing::warn!(%error, "cannot renew the certificate; trying again later");
                }
            }
        }
    }
}
