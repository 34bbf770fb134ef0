//! The short-lived secrets that let a browser see what their maker may. They are not stored.

use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;
use std::time::{Duration, Instant};

use dashmap::DashMap;
use mpictl_common::identity::{Caller, Identity};
use mpictl_common::ids::JobId;
use mpictl_common::trust::KeyHash;
use mpictl_proto::v1 as pb;
use mpictl_proto::v1::pages_server::Pages;
use tonic::{Request, Response, Status};

use crate::trust::Trust;

const LONGEST: Duration = Duration::from_secs(12 * 3600);
const MAX_FOR_EACH_USER: usize = 100;

struct Grant {
    caller: Caller,
    /// A link ends with the certificate that made it.
    maker: (Identity, KeyHash),
    expires: Instant,
    /// The job whose logs it read last. The page asks again and again.
    reading: Option<JobId>,
}

#[derive(Clone)]
pub struct Links {
    trust: Trust,
    /// Where the page is served, if it is.
    page: Option<SocketAddr>,
    grants: Arc<DashMap<String, Grant>>,
}

impl Links {
    pub fn new(trust: Trust, page: Option<SocketAddr>) -> Self {
        Self { trust, page, grants: Arc::default() }
    }

    pub(super) fn holder(&self, secret: &str) -> Option<Caller> {
        let grant = self.grants.get(secret)?;
        (Instant::now() < grant.expires && self.trust.is_certified(&grant.maker.0, grant.maker.1))
            .then(|| grant.caller.clone())
    }

    pub(super) fn note_reading(&self, secret: &str, job: JobId) {
        if let Some(mut grant) = self.grants.get_mut(secret)
            && grant.reading.replace(job) != Some(job)
        {
            self.trust.audit.record(&grant.caller, "logs", job);
        }
    }
}

#[tonic::async_trait]
impl Pages for Links {
    async fn link(
        &self,
        request: Request<pb::LinkRequest>,
    ) -> Result<Response<pb::LinkResponse>, Status> {
        let caller = Identity::user(&request)?;
        let (mut page, key) =
            self.page.zip(request.extensions().get().copied()).ok_or_else(|| {
                Status::failed_precondition(
                    "this coordinator serves no web page; an admin can start it with --web",
                )
            })?;
        let ttl = Duration::from_millis(request.get_ref().ttl_ms);
        if ttl.is_zero() || ttl > LONGEST {
            return Err(Status::invalid_argument("a link lasts from 1ms to 12h"));
        }
        self.grants.retain(|_, grant| grant.expires > Instant::now());
        if self.grants.iter().filter(|grant| grant.caller == caller).count() >= MAX_FOR_EACH_USER {
            return Err(Status::resource_exhausted(format!(
                "you have {MAX_FOR_EACH_USER} links; use one of them, or wait until one expires"
            )));
        }
        let mut secret = [0; 16];
        getrandom::fill(&mut secret).map_err(|error| Status::internal(error.to_string()))?;
        let secret = hex::encode(secret);
        self.trust.audit.record(&caller, "web", "");
        let maker = (Identity::of(&request)?.clone(), key);
        self.grants.insert(
            secret.clone(),
            Grant { caller, maker, expires: Instant::now() + ttl, reading: None },
        );
        if page.ip().is_unspecified() {
            page.set_ip(self.trust.advertised_ip().unwrap_or(Ipv4Addr::LOCALHOST.into()));
        }
        // A browser sends no fragment to anyone, so the secret reaches no log.
        Ok(Response::new(pb::LinkResponse { url: format!("http://{page}/#key={secret}") }))
    }
}
