//! The `Pages` service, which makes the links of `mpictl web`. A link holds a short-lived secret
//! that lets a browser see what the link's maker may. Links are not stored.

use std::collections::VecDeque;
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

const MAX_TTL: Duration = Duration::from_secs(12 * 3600);
const MAX_LINKS_PER_USER: usize = 100;
const MAX_AUDITED_JOBS: usize = 32;

struct PageLink {
    caller: Caller,
    /// The certificate that made the link. Revoking it ends the link.
    maker: (Identity, KeyHash),
    expires: Instant,
    /// The last jobs whose reading through this link was written to the audit log.
    audited: VecDeque<JobId>,
}

/// The links that are in use. Clones share them.
#[derive(Clone)]
pub struct PageLinks {
    trust: Trust,
    /// Where the page is served, if it is.
    page: Option<SocketAddr>,
    by_secret: Arc<DashMap<String, PageLink>>,
}

impl PageLinks {
    pub fn new(trust: Trust, page: Option<SocketAddr>) -> Self {
        Self { trust, page, by_secret: Arc::default() }
    }

    /// Returns the user that a secret stands for, if its link is still valid.
    pub(super) fn caller_for(&self, secret: &str) -> Option<Caller> {
        let link = self.by_secret.get(secret)?;
        (Instant::now() < link.expires && self.trust.is_certified(&link.maker.0, link.maker.1))
            .then(|| link.caller.clone())
    }

    /// Writes to the audit log that a job's logs were read. The page asks every second, so a job that
    /// was written lately is not written again.
    pub(super) fn note_reading(&self, secret: &str, job: JobId) {
        if let Some(mut link) = self.by_secret.get_mut(secret)
            && !link.audited.contains(&job)
        {
            link.audited.push_front(job);
            link.audited.truncate(MAX_AUDITED_JOBS);
            self.trust.audit.record(&link.caller, "logs", job);
        }
    }
}

#[tonic::async_trait]
impl Pages for PageLinks {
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
        if ttl.is_zero() || ttl > MAX_TTL {
            return Err(Status::invalid_argument("a link lasts from 1ms to 12h"));
        }
        self.by_secret.retain(|_, link| link.expires > Instant::now());
        if self.by_secret.iter().filter(|link| link.caller == caller).count() >= MAX_LINKS_PER_USER
        {
            return Err(Status::resource_exhausted(format!(
                "you have {MAX_LINKS_PER_USER} links; use one of them, or wait until one expires"
            )));
        }
        let mut secret = [0; 16];
        getrandom::fill(&mut secret).map_err(|error| Status::internal(error.to_string()))?;
        let secret = hex::encode(secret);
        self.trust.audit.record(&caller, "web", "");
        let maker = (Identity::of(&request)?.clone(), key);
        self.by_secret.insert(
            secret.clone(),
            PageLink { caller, maker, expires: Instant::now() + ttl, audited: VecDeque::new() },
        );
        if page.ip().is_unspecified() {
            page.set_ip(self.trust.advertised_ip().unwrap_or(Ipv4Addr::LOCALHOST.into()));
        }
        // A browser sends no fragment to anyone, so the secret reaches no log.
        Ok(Response::new(pb::LinkResponse { url: format!("http://{page}/#key={secret}") }))
    }
}
