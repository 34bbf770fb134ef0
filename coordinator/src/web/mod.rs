//! The read-only web page. Anyone who reaches its port sees states and usage. Names, commands,
//! verdicts and logs need a link, and then follow the rule of ownership.

mod page_links;
mod views;

use axum::extract::{Path, Query, Request, State};
use axum::http::{HeaderMap, HeaderValue, StatusCode, header};
use axum::middleware::{Next, from_fn_with_state};
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use axum::{Json, Router};
use futures_util::TryStreamExt;
use mpictl_common::identity::Caller;
use mpictl_common::ids::{JobId, ProcessId};
use mpictl_proto::v1 as pb;
use serde::Deserialize;
use serde_json::{Value, json};
use tonic::{Code, Status};

pub use self::page_links::PageLinks;
use crate::Coordinator;
use crate::cluster::JobQuery;

const ENDED_JOBS: u32 = 100;
/// The most nodes, and the most jobs, that are sent to the page.
const MAX_ROWS: usize = 500;
const TAIL_LINES: u64 = 200;
/// How much of the newest output is sent to the page.
const MAX_LOG_BYTES: usize = 512 << 10;
/// How much output is read, at most, to find the newest.
const MAX_READ_BYTES: usize = 64 << 20;
const CONTENT_SECURITY_POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; img-src data:; frame-ancestors 'none'";

#[derive(Clone)]
struct Page {
    coordinator: Coordinator,
    links: Option<PageLinks>,
}

struct HttpError(Status);

#[derive(Deserialize)]
struct LogsQuery {
    /// The rank whose output is wanted. If it is absent, every rank's is.
    rank: Option<String>,
}

/// Builds the page's routes. `loopback` says that the port listens on a loopback address. Without
/// `links`, the page shows states only.
pub fn router(coordinator: Coordinator, links: Option<PageLinks>, loopback: bool) -> Router {
    let file = |kind: &'static str, text: &'static str| {
        get(move || async move { ([(header::CONTENT_TYPE, kind)], text) })
    };
    Router::new()
        .route("/", file("text/html; charset=utf-8", include_str!("page.html")))
        .route("/page.css", file("text/css", include_str!("page.css")))
        .route("/page.js", file("text/javascript", include_str!("page.js")))
        .route("/api/cluster", get(cluster))
        .route("/api/jobs/{job}", get(job))
        .route("/api/jobs/{job}/logs", get(logs))
        .layer(from_fn_with_state(loopback, check_host_and_add_headers))
        .with_state(Page { coordinator, links })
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
}

fn secret(headers: &HeaderMap) -> Option<&str> {
    headers.get(header::AUTHORIZATION)?.to_str().ok()?.strip_prefix("Bearer ")
}

async fn cluster(State(page): State<Page>, headers: HeaderMap) -> Result<Json<Value>, HttpError> {
    let viewer = page.viewer(&headers);
    let mut nodes = page.coordinator.engine.nodes().await.map_err(Status::from)?;
    // Nodes in trouble come first, so that they are among those shown.
    nodes.sort_by_key(|node| node.state() == pb::NodeState::Initialized);
    let waiting_limit = Some(MAX_ROWS as u32);
    let request = pb::ListRequest { ended_limit: ENDED_JOBS, waiting_limit, filter: None };
    let jobs = page.coordinator.list_jobs(JobQuery { request, caller: None }).await?.jobs;
    Ok(Json(json!({
        "viewer": viewer.as_ref().map(ToString::to_string),
        "links": page.links.is_some(),
        "totals": views::totals(&nodes, &jobs),
        "nodes": nodes.iter().take(MAX_ROWS).map(views::node).collect::<Value>(),
        "jobs": jobs.iter().take(MAX_ROWS).map(|job| views::job(job, viewer.as_ref())).collect::<Value>(),
    })))
}

async fn job(
    State(page): State<Page>,
    headers: HeaderMap,
    Path(job): Path<String>,
) -> Result<Json<Value>, HttpError> {
    let status = page.coordinator.find_job(job.parse().map_err(Status::from)?, true).await?;
    Ok(Json(views::job(&status, page.viewer(&headers).as_ref())))
}

async fn logs(
    State(page): State<Page>,
    headers: HeaderMap,
    Path(job): Path<String>,
    Query(query): Query<LogsQuery>,
) -> Result<Json<Value>, HttpError> {
    let viewer = page
        .viewer(&headers)
        .ok_or_else(|| Status::permission_denied("logs need a link from `mpictl web`"))?;
    let job: JobId = job.parse().map_err(Status::from)?;
    page.coordinator.authorize(&viewer, job).await?;
    if let Some((links, secret)) = page.links.as_ref().zip(secret(&headers)) {
        links.note_reading(secret, job);
    }
    let rank =
        query.rank.map(|rank| rank.parse::<ProcessId>()).transpose().map_err(Status::from)?;
    let processes = rank.into_iter().map(Into::into).collect();
    let request = pb::LogsRequest {
        processes,
        tail_lines: Some(TAIL_LINES),
        timestamps: true,
        ..Default::default()
    };
    let (mut responses, mut kept, mut read) =
        (page.coordinator.streams.logs(job, request)?, Vec::new(), 0);
    while read < MAX_READ_BYTES
        && let Some(response) = responses.try_next().await?
    {
        let before = read;
        read += memory_size(&response);
        kept.push(response);
        if read / MAX_LOG_BYTES > before / MAX_LOG_BYTES {
            keep_newest(&mut kept);
        }
    }
    keep_newest(&mut kept);
    Ok(Json(kept.iter().filter_map(views::piece).collect()))
}

fn memory_size(response: &pb::LogsResponse) -> usize {
    size_of_val(response) + response.piece.as_ref().map_or(0, |piece| piece.data.len())
}

/// Sorts output by its time of arrival, and keeps the newest `MAX_LOG_BYTES`.
fn keep_newest(responses: &mut Vec<pb::LogsResponse>) {
    responses.sort_by_key(|response| response.received_at_ms);
    let mut bytes = 0;
    let too_old = responses.iter().rposition(|response| {
        bytes += memory_size(response);
        bytes > MAX_LOG_BYTES
    });
    responses.drain(..too_old.map_or(0, |last| last + 1));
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
