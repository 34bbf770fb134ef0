//! The read-only web page. Anyone who reaches its port sees states and usage. Names, commands,
//! verdicts and logs need a link, and then follow the rule of ownership.
//!
//! `page/` holds what runs in the browser. It polls the routes under `/api`, which have a file each. Their JSON
//! only gains keys, but it is made for the page, and scripts do better with `mpictl status --json`.

mod cluster;
mod job;
mod output;
mod page_links;
mod samples;
mod tail;

use axum::Router;
use axum::extract::{Request, State};
use axum::http::{HeaderMap, HeaderValue, StatusCode, header};
use axum::middleware::{Next, from_fn_with_state};
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use mpictl_common::identity::Caller;
use mpictl_common::ids::{JobId, NameError};
use tonic::{Code, Status};

pub use self::page_links::PageLinks;
use self::samples::Samples;
use crate::Coordinator;
use crate::engine::EngineStopped;

/// Pairs the path of each script with its text.
macro_rules! scripts {
    ($($name:literal),*) => { [$((concat!("/", $name, ".js"), include_str!(concat!("page/", $name, ".js")))),*] };
}

const SCRIPTS: [(&str, &str); 12] = scripts![
    "api", "chart", "colours", "dom", "format", "job", "lines", "lists", "output", "page", "ranks",
    "scan"
];
const CONTENT_SECURITY_POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; img-src data:; frame-ancestors 'none'";

#[derive(Clone)]
struct Page {
    coordinator: Coordinator,
    links: Option<PageLinks>,
    samples: Samples,
}

struct HttpError(Status);

/// Builds the page's routes, and begins to sample the jobs. `loopback` says that the port listens on a loopback address. Without
/// `links`, the page shows states only.
pub fn router(coordinator: Coordinator, links: Option<PageLinks>, loopback: bool) -> Router {
    let file = |kind: &'static str, text: &'static str| {
        get(move || async move { ([(header::CONTENT_TYPE, kind)], text) })
    };
    let scripts = SCRIPTS.into_iter();
    let samples = Samples::start(coordinator.engine.clone());
    scripts
        .fold(Router::new(), |all, (path, text)| all.route(path, file("text/javascript", text)))
        .route("/", file("text/html; charset=utf-8", include_str!("page/page.html")))
        .route("/page.css", file("text/css", include_str!("page/page.css")))
        .route("/api/cluster", get(cluster::serve))
        .route("/api/jobs/{job}", get(job::serve))
        .route("/api/jobs/{job}/logs", get(tail::serve))
        .route("/api/jobs/{job}/output", get(output::window))
        .route("/api/jobs/{job}/scan", get(output::scan))
        .layer(from_fn_with_state(loopback, check_host_and_add_headers))
        .with_state(Page { coordinator, links, samples })
}

/// Adds the security headers. On loopback it also refuses other host names, so that a web site
/// whose name was pointed at loopback cannot read the page as its own.
async fn check_host_and_add_headers(
    State(loopback): State<bool>,
    request: Request,
    next: Next,
) -> Response {
    let host = request
        .headers()
        .get(header::HOST)
        .and_then(|host| host.to_str().ok()?.parse::<http::uri::Authority>().ok());
    let local = |host: &str| {
        host.eq_ignore_ascii_case("localhost")
            || host.trim_matches(['[', ']']).parse::<std::net::IpAddr>().is_ok()
    };
    if loopback && !host.is_some_and(|host| local(host.host())) {
        return (StatusCode::MISDIRECTED_REQUEST, "open this page as localhost").into_response();
    }
    let mut response = next.run(request).await;
    for (name, value) in [
        (header::CONTENT_SECURITY_POLICY, CONTENT_SECURITY_POLICY),
        (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
        (header::CACHE_CONTROL, "no-store"),
    ] {
        response.headers_mut().insert(name, HeaderValue::from_static(value));
    }
    response
}

impl Page {
    /// Returns the user whose link the request carries, if that link is still valid.
    fn viewer(&self, headers: &HeaderMap) -> Option<Caller> {
        self.links.as_ref()?.caller_for(secret(headers)?)
    }

    /// Checks that the request may read a job's output, and notes that in the audit log.
    async fn authorize_reading(&self, headers: &HeaderMap, job: &str) -> Result<JobId, HttpError> {
        let viewer = self
            .viewer(headers)
            .ok_or_else(|| Status::permission_denied("logs need a link from `mpictl web`"))?;
        let job = parse_job(job)?;
        self.coordinator.authorize(&viewer, job).await?;
        if let Some((links, secret)) = self.links.as_ref().zip(secret(headers)) {
            links.note_reading(secret, job);
        }
        Ok(job)
    }
}

fn secret(headers: &HeaderMap) -> Option<&str> {
    headers.get(header::AUTHORIZATION)?.to_str().ok()?.strip_prefix("Bearer ")
}

/// Parses a job's id, or `ARRAY_INDEX` for a member of an array.
fn parse_job(text: &str) -> Result<JobId, NameError> {
    let (submitted, index) = JobId::split_member(text);
    submitted.parse().map(|job: JobId| index.map_or(job, |index| job.member(index)))
}

impl From<NameError> for HttpError {
    fn from(error: NameError) -> Self {
        Self(error.into())
    }
}

impl From<EngineStopped> for HttpError {
    fn from(error: EngineStopped) -> Self {
        Self(error.into())
    }
}

impl From<Status> for HttpError {
    fn from(status: Status) -> Self {
        Self(status)
    }
}

impl IntoResponse for HttpError {
    fn into_response(self) -> Response {
        let code = match self.0.code() {
            Code::PermissionDenied => StatusCode::FORBIDDEN,
            Code::NotFound | Code::InvalidArgument => StatusCode::NOT_FOUND,
            _ => StatusCode::SERVICE_UNAVAILABLE,
        };
        (code, self.0.message().to_owned()).into_response()
    }
}
