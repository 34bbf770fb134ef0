//! Calls of the Kubernetes API within one namespace, and what their failures mean to the user.

use std::error::Error;
use std::io;
use std::time::Duration;

use futures_util::Stream;
use k8s_openapi::api::core::v1::Pod as PodResource;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{ListMeta, ObjectMeta};
use kube::api::{AttachParams, AttachedProcess, DeleteParams, GetParams, ListParams, Patch};
use kube::api::{PatchParams, WatchEvent, WatchParams};
use kube::core::Request;
use mpictl_common::backoff::{Backoff, LONGEST_PAUSE};
use mpictl_common::trust::{ByteStream, Tunnel};
use mpictl_common::units::show_duration;
use mpictl_common::verdict;
use mpictl_proto::v1::Verdict;
use serde::Deserialize;
use serde::de::{DeserializeOwned, IgnoredAny};
use serde_json::Value;
use tokio::time::{Instant, timeout};

use super::pod_state::Pod;
use crate::ProviderError;

/// A call that takes longer counts as failed.
const CALL_TIMEOUT: Duration = Duration::from_secs(30);
/// How long a job that is under way bears with a server that is away.
const PERSISTENCE: Duration = Duration::from_secs(600);
/// How long the server keeps one watch open.
pub const WATCH_TIME: Duration = Duration::from_secs(240);
/// How much of an attached pod's input may wait to be sent.
const INPUT_BUFFER_BYTES: usize = 256 << 10;
/// The most that a verdict quotes of one of the cluster's messages.
const MAX_QUOTED_CHARS: usize = 600;

/// A kind of object that mpictl uses.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    Job,
    Pod,
    Secret,
    ServiceAccount,
    Role,
    RoleBinding,
    Event,
}

impl Kind {
    pub fn api_version(self) -> &'static str {
        match self {
            Self::Job => "batch/v1",
            Self::Role | Self::RoleBinding => "rbac.authorization.k8s.io/v1",
            _ => "v1",
        }
    }

    fn path(self, namespace: &str) -> String {
        let root = if self.api_version().contains('/') { "apis" } else { "api" };
        format!("/{root}/{}/namespaces/{namespace}/{}", self.api_version(), self.plural())
    }

    fn plural(self) -> String {
        format!("{self:?}s").to_lowercase()
    }
}

/// An object without its specification, which mpictl never reads back.
#[derive(Debug, Clone, Default, Deserialize)]
#[serde(default)]
pub struct Object<Status: Default> {
    pub metadata: ObjectMeta,
    pub status: Status,
}

#[derive(Deserialize)]
pub struct List<T> {
    pub metadata: ListMeta,
    pub items: Vec<T>,
}

/// A call that failed. Its text names the call and the cause, and the remedy if one is known.
#[derive(Debug, Clone, thiserror::Error)]
#[error("{text}")]
pub struct ApiError {
    pub cause: Cause,
    text: String,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Cause {
    Missing,
    /// An object of that name is there already.
    Exists,
    /// The namespace's quota has no room now.
    Quota,
    /// The server does not know us, or does not let us make this call.
    Permission,
    /// The server does not accept the request, and never will.
    Rejected,
    /// The same call may work later.
    Passing,
}

impl ApiError {
    fn new(kind: Kind, action: &str, error: &kube::Error) -> Self {
        let kube::Error::Api(status) = error else {
            let mut innermost: &dyn Error = error;
            while let Some(source) = innermost.source() {
                innermost = source;
            }
            let text = format!("cannot {action}: {}", quote(&innermost.to_string()));
            return Self { cause: Cause::Passing, text };
        };
        let says = |phrase| status.message.contains(phrase);
        let is_of_account = matches!(kind, Kind::ServiceAccount | Kind::Role | Kind::RoleBinding);
        // Quotas, access control and admission all answer 403, so only the text tells them apart.
        let (cause, remedy) = match status.code {
            401 => (Cause::Permission, "; log in to the cluster again"),
            403 if says("exceeded quota") => (Cause::Quota, ""),
            403 if is_of_account => (
                Cause::Permission,
                "; get this permission, or set kubernetes.service-account to an account that an admin has made",
            ),
            403 if says(" in API group ") => {
                (Cause::Permission, "; ask an admin for this permission")
            }
            404 => (Cause::Missing, ""),
            409 if status.is_already_exists() => (Cause::Exists, ""),
            408 | 409 | 410 | 429 | 500.. => (Cause::Passing, ""),
            _ if kind == Kind::Pod => {
                (Cause::Rejected, "; check the options and kubernetes.pod-template")
            }
            _ => (Cause::Rejected, ""),
        };
        Self { cause, text: format!("cannot {action}: {}{remedy}", quote(&status.message)) }
    }
}

impl From<ApiError> for Verdict {
    fn from(error: ApiError) -> Self {
        match error.cause {
            Cause::Quota => verdict::unschedulable(format!(
                "{error}; ask for less, or wait for the quota with --queue-timeout"
            )),
            _ => verdict::internal(error.text),
        }
    }
}

impl From<ApiError> for ProviderError {
    fn from(error: ApiError) -> Self {
        Self::Failed(error.into())
    }
}

/// Returns a message of the cluster's as one line of bounded length.
pub fn quote(message: &str) -> String {
    let line = message.split_whitespace().collect::<Vec<_>>().join(" ");
    line.trim_end_matches('.').chars().take(MAX_QUOTED_CHARS).collect()
}

/// A client for one namespace. Clones share their connections.
#[derive(Clone)]
pub struct Api {
    client: kube::Client,
    pub server: String,
    pub namespace: String,
}

impl Api {
    pub fn new(config: kube::Config, namespace: String) -> Result<Self, kube::Error> {
        let server = config.cluster_url.to_string().trim_end_matches('/').to_owned();
        Ok(Self { client: config.try_into()?, server, namespace })
    }

    pub async fn create(&self, kind: Kind, object: &Value) -> Result<ObjectMeta, ApiError> {
        Ok(self.post::<Object<IgnoredAny>>(kind, object, "").await?.metadata)
    }

    /// Asks whether the server would create the object now, and returns it as it would then be.
    pub async fn try_create(&self, kind: Kind, object: &Value) -> Result<Value, ApiError> {
        self.post(kind, object, "&dryRun=All").await
    }

    /// Returns `None` if there is no such object.
    pub async fn get<T: DeserializeOwned>(
        &self,
        kind: Kind,
        name: &str,
    ) -> Result<Option<T>, ApiError> {
        let request = self.request(kind).get(name, &GetParams::default());
        unless_missing(self.send(kind, "read", request).await)
    }

    /// Lists the objects that have these labels.
    pub async fn list<T: DeserializeOwned>(
        &self,
        kind: Kind,
        labels: &str,
    ) -> Result<List<T>, ApiError> {
        self.send(kind, "list", self.request(kind).list(&ListParams::default().labels(labels)))
            .await
    }

    /// Changes an object by a JSON merge patch.
    pub async fn patch(&self, kind: Kind, name: &str, change: &Value) -> Result<(), ApiError> {
        let request =
            self.request(kind).patch(name, &PatchParams::default(), &Patch::Merge(change));
        self.send::<IgnoredAny>(kind, "patch", request).await.map(drop)
    }

    /// Starts to delete an object and what it owns. One that is missing is no error.
    pub async fn delete(&self, kind: Kind, name: &str) -> Result<(), ApiError> {
        let request = self.request(kind).delete(name, &DeleteParams::background());
        unless_missing(self.send::<IgnoredAny>(kind, "delete", request).await).map(drop)
    }

    /// Starts to delete the pods that have these labels. `grace_seconds` replaces their own grace.
    pub async fn delete_pods(
        &self,
        labels: &str,
        grace_seconds: Option<u32>,
    ) -> Result<(), ApiError> {
        let how =
            DeleteParams { grace_period_seconds: grace_seconds, ..DeleteParams::background() };
        let which = ListParams::default().labels(labels);
        let request = self.request(Kind::Pod).delete_collection(&how, &which);
        self.send::<IgnoredAny>(Kind::Pod, "delete", request).await.map(drop)
    }

    /// Streams the changes since `version` to the pods that have these labels, for [`WATCH_TIME`].
    pub async fn watch_pods(
        &self,
        labels: &str,
        version: &str,
    ) -> Result<impl Stream<Item = kube::Result<WatchEvent<Pod>>> + Send + use<>, ApiError> {
        let which = WatchParams::default().labels(labels).timeout(WATCH_TIME.as_secs() as u32);
        let request = self.request(Kind::Pod).watch(&which, version);
        let call =
            async { self.client.request_events(request.map_err(kube::Error::BuildRequest)?).await };
        self.call(Kind::Pod, "watch", call).await
    }

    /// Returns the latest warning that the cluster has given about an object, if it can be had.
    pub async fn latest_warning(&self, name: &str) -> Option<String> {
        #[derive(Deserialize)]
        #[serde(rename_all = "camelCase")]
        struct Event {
            message: Option<String>,
            last_timestamp: Option<String>,
        }
        let which =
            ListParams::default().fields(&format!("involvedObject.name={name},type=Warning"));
        let request = self.request(Kind::Event).list(&which);
        let events: List<Event> = self.send(Kind::Event, "list", request).await.ok()?;
        Some(quote(&events.items.into_iter().max_by_key(|it| it.last_timestamp.clone())?.message?))
    }

    /// Connects to a container's standard input and output.
    pub async fn attach(&self, pod: &str, container: &str) -> Result<AttachedProcess, ApiError> {
        let how = AttachParams::default().container(container).stdin(true).stderr(false);
        let how = how.max_stdin_buf_size(INPUT_BUFFER_BYTES);
        self.call(Kind::Pod, "attach to", self.pods().attach(pod, &how)).await
    }

    /// Returns a tunnel to a pod's port, which leads through the API server.
    pub fn tunnel(&self, pod: String, port: u16) -> Tunnel {
        let api = self.clone();
        Tunnel::new(move || api.clone().forward(pod.clone(), port))
    }

    async fn forward(self, pod: String, port: u16) -> io::Result<Box<dyn ByteStream>> {
        let (pods, ports) = (self.pods(), [port]);
        let forwarder =
            self.call(Kind::Pod, "forward a port of", pods.portforward(&pod, &ports)).await;
        let mut forwarder = forwarder.map_err(|error| match error.cause {
            Cause::Permission => io::Error::new(io::ErrorKind::PermissionDenied, error),
            _ => io::Error::other(error),
        })?;
        Ok(Box::new(forwarder.take_stream(port).ok_or(io::ErrorKind::NotConnected)?))
    }

    /// Creates an object. A field that the server does not know is an error, so a mistake in a template
    /// is not ignored.
    async fn post<T: DeserializeOwned>(
        &self,
        kind: Kind,
        object: &Value,
        query: &str,
    ) -> Result<T, ApiError> {
        let path = kind.path(&self.namespace);
        let request = http::Request::post(format!("{path}?fieldValidation=Strict{query}"))
            .header(http::header::CONTENT_TYPE, "application/json")
            .body(object.to_string().into_bytes())
            .map_err(kube::core::request::Error::BuildRequest);
        self.send(kind, "create", request).await
    }

    async fn send<T: DeserializeOwned>(
        &self,
        kind: Kind,
        verb: &str,
        request: Result<http::Request<Vec<u8>>, kube::core::request::Error>,
    ) -> Result<T, ApiError> {
        let call = async { self.client.request(request.map_err(kube::Error::BuildRequest)?).await };
        self.call(kind, verb, call).await
    }

    async fn call<T>(
        &self,
        kind: Kind,
        verb: &str,
        call: impl Future<Output = kube::Result<T>>,
    ) -> Result<T, ApiError> {
        let silence = |_| format!("no answer in {}", show_duration(CALL_TIMEOUT));
        let answer = timeout(CALL_TIMEOUT, call).await.map_err(silence);
        answer.unwrap_or_else(|cause| Err(kube::Error::Service(cause.into()))).map_err(|error| {
            let place = match error {
                kube::Error::Api(_) => format!("in namespace {}", self.namespace),
                _ => format!("at {}", self.server),
            };
            ApiError::new(kind, &format!("{verb} {} {place}", kind.plural()), &error)
        })
    }

    fn request(&self, kind: Kind) -> Request {
        Request::new(kind.path(&self.namespace))
    }

    fn pods(&self) -> kube::Api<PodResource> {
        kube::Api::namespaced(self.client.clone(), &self.namespace)
    }
}

/// Makes a call that does no harm when repeated, until it works, fails for good, or has failed for
/// [`PERSISTENCE`].
pub async fn persist<T, F: Future<Output = Result<T, ApiError>>>(
    call: impl Fn() -> F,
) -> Result<T, ApiError> {
    let (deadline, mut backoff) = (Instant::now() + PERSISTENCE, Backoff::default());
    loop {
        match call().await {
            Err(error) if error.cause == Cause::Passing && Instant::now() < deadline => {
                backoff.pause(LONGEST_PAUSE).await;
            }
            answer => return answer,
        }
    }
}

fn unless_missing<T>(result: Result<T, ApiError>) -> Result<Option<T>, ApiError> {
    match result {
        Err(error) if error.cause == Cause::Missing => Ok(None),
        other => other.map(Some),
    }
}
