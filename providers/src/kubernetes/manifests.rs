//! The objects that make up one job. It does no I/O.
//!
//! The Job owns the account, the role, the binding, the Secrets and the coordinator's pod, and that pod
//! owns the workers' pods. So deleting the Job deletes everything.

use std::fmt;
use std::time::Duration;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use mpictl_common::ids::JobId;
use mpictl_common::spec::Spec;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::api::Kind;
use super::config::{Binary, Config};
use super::handover::start_command;
use super::size::{PodSize, quantity};
use super::template::Template;
use super::{coordinator_pod, selection, worker_pod};
use crate::cluster_coordinator::wait_limit;

/// The volume that holds a pod's binary and job directories.
pub const WORK_DIR: &str = "/.mpictl";
/// The variables by which a pod learns about itself.
pub const POD_NAME: &str = "MPICTL_POD_NAME";
pub const POD_UID: &str = "MPICTL_POD_UID";
pub const POD_ADDRESS: &str = "MPICTL_POD_ADDRESS";
pub const POD_HOST: &str = "MPICTL_POD_HOST";
/// The annotations of a Job that say what it is. Everyone in the namespace can read them.
pub const USER_NOTE: &str = "mpictl/user";
pub const NAME_NOTE: &str = "mpictl/name";
pub const RANKS_NOTE: &str = "mpictl/ranks";
/// The annotation that gives `kubernetes.keep` in seconds, for a job that is detached later.
pub const KEEP_NOTE: &str = "mpictl/keep-seconds";
/// Selects the objects of every job.
pub const ALL_JOBS: &str = "app.kubernetes.io/managed-by=mpictl";

const INSTANCE_LABEL: &str = "app.kubernetes.io/instance";
const COMPONENT_LABEL: &str = "app.kubernetes.io/component";
/// The user of a pod whose template names none. The `restricted` standard forbids root.
const UID: u32 = 10001;
/// How long the objects of an attached job stay after its end, if its `run` is not there to delete them.
const ATTACHED_KEEP: Duration = Duration::from_secs(10);
/// How much later than `run` the cluster gives up on a coordinator that has not started.
const DEADLINE_MARGIN: Duration = Duration::from_secs(10);
/// What a pod that is being deleted gets on top of `--grace`, in which to clean up.
const CLEAN_UP_TIME: Duration = Duration::from_secs(10);

/// What a pod is for. This is also the name of mpictl's container in it.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Role {
    Coordinator,
    Worker,
}

impl Role {
    pub fn name(self) -> &'static str {
        match self {
            Self::Coordinator => "coordinator",
            Self::Worker => "worker",
        }
    }

    fn command(self) -> &'static str {
        match self {
            Self::Coordinator => coordinator_pod::COMMAND,
            Self::Worker => worker_pod::COMMAND,
        }
    }
}

/// The name of a job's Job, `mpictl-ID`. The names of its other objects start with it.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub struct JobName(pub JobId);

impl JobName {
    pub fn parse(text: &str) -> Option<Self> {
        text.strip_prefix("mpictl-")?.parse().ok().map(Self)
    }

    /// Selects all of the job's objects.
    pub fn selector(self) -> String {
        format!("{INSTANCE_LABEL}={self}")
    }

    /// Selects the job's pods of one role.
    pub fn pod_selector(self, role: Role) -> String {
        format!("{},{COMPONENT_LABEL}={}", self.selector(), role.name())
    }

    /// Returns the start of an object of the job. `suffix` follows the Job's name in its own.
    pub fn object(self, kind: Kind, suffix: &str) -> Value {
        let metadata = json!({ "name": format!("{self}{suffix}"), "labels": self.labels() });
        json!({ "apiVersion": kind.api_version(), "kind": format!("{kind:?}"), "metadata": metadata })
    }

    fn labels(self) -> Value {
        json!({ "app.kubernetes.io/managed-by": "mpictl", INSTANCE_LABEL: self })
    }

    fn pod_labels(self, role: Role) -> Value {
        let mut labels = self.labels();
        labels[COMPONENT_LABEL] = role.name().into();
        labels
    }
}

impl fmt::Display for JobName {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "mpictl-{}", self.0)
    }
}

impl From<JobName> for String {
    fn from(name: JobName) -> Self {
        name.to_string()
    }
}

impl TryFrom<String> for JobName {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        Self::parse(&text).ok_or("this is not the name of a job of mpictl's")
    }
}

/// The object that another is deleted with.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Owner(Value);

impl Owner {
    pub fn new(kind: Kind, owner: ObjectMeta) -> Self {
        let (version, kind) = (kind.api_version(), format!("{kind:?}"));
        Self(json!({ "apiVersion": version, "kind": kind, "name": owner.name, "uid": owner.uid }))
    }

    /// Returns `object` as one that belongs to this owner.
    pub fn adopt(&self, mut object: Value) -> Value {
        object["metadata"]["ownerReferences"] = json!([self.0]);
        object
    }
}

pub struct Manifests {
    pub job: Value,
    /// What lets the coordinator make pods, unless the settings name an account that can.
    pub account: Vec<(Kind, Value)>,
    /// The pod that the Job will make, and the first of the workers'. Others differ from it in name.
    pub coordinator: Value,
    pub worker: Value,
    pub size: PodSize,
}

/// What the manifests are made from.
pub struct Inputs<'a> {
    pub name: JobName,
    pub spec: &'a Spec,
    pub config: &'a Config,
    pub user: &'a str,
    /// The size of the binary, if one is sent.
    pub binary_bytes: u64,
}

impl Inputs<'_> {
    /// Fails if the job asks for nodes in a way that Kubernetes has no rule for.
    pub fn manifests(&self) -> Result<Manifests, String> {
        let size = PodSize::new(self.spec, self.config);
        let mut coordinator = self.coordinator();
        // It runs the same binary and image as the workers.
        selection::require(&mut coordinator["spec"], &selection::of_architecture(self.spec)?);
        let account =
            if self.config.service_account.is_some() { Vec::new() } else { self.account() };
        Ok(Manifests {
            job: self.job(&coordinator),
            account,
            coordinator,
            worker: self.worker(size)?,
            size,
        })
    }

    fn job(&self, pod: &Value) -> Value {
        let Self { name, spec, config, user, .. } = self;
        let may_outlive_run = spec.message().detached || spec.message().detach_on_disconnect;
        let keep = if may_outlive_run { config.keep } else { ATTACHED_KEEP };
        let mut template = json!({ "metadata": pod["metadata"], "spec": pod["spec"] });
        template["metadata"].as_object_mut().map(|fields| fields.remove("name"));
        let mut job = name.object(Kind::Job, "");
        job["metadata"]["annotations"] = json!({ USER_NOTE: user, NAME_NOTE: spec.message().name, RANKS_NOTE: spec.size().to_string() });
        job["metadata"]["annotations"][KEEP_NOTE] = config.keep.as_secs().to_string().into();
        job["spec"] = json!({
            "completions": 1,
            "backoffLimit": 0,
            // `run` lifts this once the coordinator has started, which then ends the job by itself.
            "activeDeadlineSeconds": (wait_limit(spec).1 + DEADLINE_MARGIN).as_secs(),
            "ttlSecondsAfterFinished": keep.as_secs(),
            "template": template,
        });
        job
    }

    fn account(&self) -> Vec<(Kind, Value)> {
        let [account, mut role, mut binding] =
            [Kind::ServiceAccount, Kind::Role, Kind::RoleBinding]
                .map(|kind| self.name.object(kind, ""));
        let rule = |resource, verbs: &[&str]| json!({ "apiGroups": [""], "resources": [resource], "verbs": verbs });
        role["rules"] = json!([
            rule("pods", &["create", "list", "watch", "delete", "deletecollection"]),
            rule("pods/attach", &["get", "create"]),
            rule("events", &["list"]),
            rule("secrets", &["create"]),
        ]);
        binding["roleRef"] =
            json!({ "apiGroup": "rbac.authorization.k8s.io", "kind": "Role", "name": self.name });
        binding["subjects"] = json!([{ "kind": "ServiceAccount", "name": self.name }]);
        vec![(Kind::ServiceAccount, account), (Kind::Role, role), (Kind::RoleBinding, binding)]
    }

    fn coordinator(&self) -> Value {
        let memory = quantity(self.config.coordinator_memory.0);
        let resources = json!({
            "requests": { "cpu": "100m", "memory": memory },
            "limits": { "cpu": "1", "memory": memory },
        });
        let mut pod =
            self.pod(Role::Coordinator, &self.config.template.for_coordinator(), resources);
        let account = self.config.service_account.clone().unwrap_or(self.name.to_string());
        pod["spec"]["serviceAccountName"] = account.into();
        pod["spec"]["automountServiceAccountToken"] = true.into();
        pod
    }

    fn worker(&self, size: PodSize) -> Result<Value, String> {
        let mut amounts =
            json!({ "cpu": size.cpus.to_string(), "memory": quantity(size.memory_bytes) });
        if size.gpus > 0 {
            amounts[&self.config.gpu_resource] = size.gpus.to_string().into();
        }
        let resources = json!({ "requests": amounts, "limits": amounts });
        let mut pod = self.pod(Role::Worker, &self.config.template, resources);
        selection::require(&mut pod["spec"], &selection::expressions(self.spec)?);
        selection::arrange(&mut pod["spec"], self.spec, &self.name.pod_labels(Role::Worker))?;
        Ok(pod)
    }

    fn pod(&self, role: Role, template: &Template, resources: Value) -> Value {
        let mut pod = template.apply(role.name(), self.defaults(role, resources), self.fixed(role));
        if self.config.binary == Binary::Own {
            selection::require(&mut pod["spec"], &[selection::own_architecture()]);
        }
        pod
    }

    /// Returns what a pod has unless the template says otherwise.
    fn defaults(&self, role: Role, resources: Value) -> Value {
        let container = json!({
            "name": role.name(),
            "resources": resources,
            "securityContext": { "allowPrivilegeEscalation": false, "capabilities": { "drop": ["ALL"] } },
            "volumeMounts": [{ "name": "mpictl-shm", "mountPath": "/dev/shm" }],
        });
        json!({
            // An autoscaler would otherwise end the job in order to empty a node.
            "metadata": { "annotations": { "cluster-autoscaler.kubernetes.io/safe-to-evict": "false" } },
            "spec": {
                "automountServiceAccountToken": false,
                "enableServiceLinks": false,
                "terminationGracePeriodSeconds": (self.spec.grace() + CLEAN_UP_TIME).as_secs(),
                "securityContext": {
                    "runAsNonRoot": true,
                    "runAsUser": UID,
                    "runAsGroup": UID,
                    "seccompProfile": { "type": "RuntimeDefault" },
                },
                "containers": [container],
                // A container's own 64 MB are too few for MPI libraries.
                "volumes": [{ "name": "mpictl-shm", "emptyDir": { "medium": "Memory" } }],
            },
        })
    }

    /// Returns what a pod has whatever the template says.
    fn fixed(&self, role: Role) -> Value {
        let command = match &self.config.binary {
            Binary::Installed(path) => vec![path.clone(), role.command().to_owned()],
            Binary::Own | Binary::File(_) => start_command(self.binary_bytes, role.command()),
        };
        let fields = [
            (POD_NAME, "metadata.name"),
            (POD_UID, "metadata.uid"),
            (POD_ADDRESS, "status.podIP"),
            (POD_HOST, "spec.nodeName"),
        ];
        let of_pod = |(name, path)| json!({ "name": name, "valueFrom": { "fieldRef": { "fieldPath": path } } });
        let mut env = Vec::from(fields.map(of_pod));
        env.push(json!({ "name": "TMPDIR", "value": WORK_DIR }));
        let mut pod = self.name.object(Kind::Pod, if role == Role::Worker { "-1" } else { "" });
        pod["metadata"]["labels"] = self.name.pod_labels(role);
        for field in ["namespace", "generateName", "uid", "resourceVersion", "creationTimestamp"] {
            pod["metadata"][field] = Value::Null;
        }
        pod["spec"] = json!({
            "restartPolicy": "Never",
            "containers": [{
                "name": role.name(),
                "image": self.config.image,
                "command": command,
                "args": null,
                "env": env,
                "stdin": true,
                "stdinOnce": true,
                "tty": null,
                "terminationMessagePolicy": "FallbackToLogsOnError",
                "volumeMounts": [{ "name": "mpictl", "mountPath": WORK_DIR }],
            }],
            "volumes": [{ "name": "mpictl", "emptyDir": {} }],
        });
        pod
    }
}

impl Manifests {
    /// Gives the coordinator the pull secrets of a worker as the server would admit it. Those may come from
    /// the worker's service account, which is not the coordinator's.
    pub fn share_pull_secrets(&mut self, admitted_worker: &Value) {
        if let Some(secrets) = admitted_worker["spec"].get("imagePullSecrets") {
            self.coordinator["spec"]["imagePullSecrets"] = secrets.clone();
            self.job["spec"]["template"]["spec"]["imagePullSecrets"] = secrets.clone();
        }
    }

    /// Writes the manifests as YAML documents, for `--dry-run`.
    pub fn show(&self, spec: &Spec) -> Result<String, String> {
        let yaml =
            |object: &Value| serde_saphyr::to_string(object).map_err(|error| error.to_string());
        let mut text =
            "# `run` creates these, and a Secret with the token of the job's owner.\n".to_owned();
        for object in [&self.job].into_iter().chain(self.account.iter().map(|(_, object)| object)) {
            text += &format!("{}\n---\n", yaml(object)?.trim_end());
        }
        let pods = self.size.describe(spec);
        Ok(text
            + &format!(
                "# The coordinator creates {pods}, like this one.\n{}",
                yaml(&self.worker)?.trim_end()
            ))
    }
}
