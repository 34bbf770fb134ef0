//! Reads from a pod's status what has become of mpictl's container in it, and why. It does no I/O.

use std::time::{Duration, Instant};

use k8s_openapi::api::core::v1::{
    ContainerStateTerminated, ContainerStatus, PodCondition, PodStatus,
};

use super::api::{Object, quote};
use super::handover::{EXIT_CUT_SHORT, SENT_BINARY};
use super::manifests::Role;
use crate::start_failure::StartFailure;

/// How long the pull of an image may fail for a lasting cause. The kubelet tries again after 10 s.
const PULL_TIMEOUT: Duration = Duration::from_secs(15);
/// What registries and runtimes say when the image's name or the credentials are wrong. Any other failure
/// may pass, and is left to the job's own timeout.
const LASTING_PULL_CAUSES: [&str; 9] = [
    "not found",
    "manifest unknown",
    "does not exist",
    "no match for platform",
    "denied",
    "unauthorized",
    "forbidden",
    "authorization failed",
    "dial tcp: lookup",
];

pub type Pod = Object<PodStatus>;

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum PodState {
    /// It has no node yet, for this reason if one is given.
    Unscheduled(Option<String>),
    /// Its node is setting it up. Only events say what may be wrong.
    Preparing,
    /// Its image could not be pulled, for this cause. The kubelet will try again.
    PullFailed(String),
    /// It can never start, for this cause.
    Broken(String),
    Running,
    /// It is being taken away, for this cause, and may still run.
    Leaving(String),
    Ended(PodEnd),
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct PodEnd {
    pub cause: String,
    /// The end was not the pod's own fault, so another pod may do better.
    pub was_taken_away: bool,
    /// The kubelet has seen the container exit. Otherwise a controller gave up on it, and it may still run.
    pub is_confirmed: bool,
}

impl Pod {
    pub fn name(&self) -> &str {
        self.metadata.name.as_deref().unwrap_or_default()
    }

    /// Returns the pod's state. Each cause is a clause that starts with "its".
    pub fn state(&self, role: Role) -> PodState {
        let status = &self.status;
        let own = status.container_statuses.iter().flatten().find(|it| it.name == role.name());
        let state = own.and_then(|it| it.state.as_ref());
        let terminated = state.and_then(|it| it.terminated.as_ref());
        let removal = self.removal();
        if terminated.is_some() || matches!(status.phase.as_deref(), Some("Failed" | "Succeeded")) {
            let exit =
                terminated.filter(|end| end.reason.as_deref() != Some("ContainerStatusUnknown"));
            let is_confirmed = exit.is_some();
            return PodState::Ended(match (removal, exit) {
                (Some(cause), _) => PodEnd { cause, was_taken_away: true, is_confirmed },
                (None, Some(end)) => explain_exit(role, end),
                (None, None) => {
                    PodEnd { cause: self.failure(), was_taken_away: false, is_confirmed }
                }
            });
        }
        if let Some(cause) = removal {
            return PodState::Leaving(cause);
        }
        if state.is_some_and(|it| it.running.is_some()) {
            return PodState::Running;
        }
        let mut containers = status.init_container_statuses.iter().flatten().chain(own);
        containers.find_map(explain_wait).unwrap_or_else(|| match self.condition("PodScheduled") {
            Some(it) if it.status == "True" => PodState::Preparing,
            other => PodState::Unscheduled(other.and_then(|it| it.message.as_deref()).map(quote)),
        })
    }

    /// Says why the cluster or a user is taking the pod away, if one is.
    pub fn removal(&self) -> Option<String> {
        let disruption = self.condition("DisruptionTarget").filter(|it| it.status == "True");
        let is_deleted = self.metadata.deletion_timestamp.is_some();
        // Other controllers set the condition before they delete a pod, and may yet fail to.
        let disruption = disruption
            .filter(|it| is_deleted || it.reason.as_deref() == Some("TerminationByKubelet"));
        let said = |message: &Option<String>| quote(message.as_deref().unwrap_or_default());
        match disruption {
            Some(it) if it.reason.as_deref() == Some("PreemptionByScheduler") => {
                Some(format!("its pod was preempted ({})", said(&it.message)))
            }
            Some(it) => Some(format!("its pod was evicted ({})", said(&it.message))),
            None if self.status.reason.as_deref() == Some("Evicted") => {
                Some(format!("its pod was evicted ({})", said(&self.status.message)))
            }
            None => is_deleted.then(|| "its pod was deleted".to_owned()),
        }
    }

    /// Says why a pod failed whose own container never ran.
    fn failure(&self) -> String {
        let failed_init = self.status.init_container_statuses.iter().flatten().find_map(|it| {
            let end = it.state.as_ref()?.terminated.as_ref().filter(|end| end.exit_code != 0)?;
            Some(format!("its init container {} exited with code {}", it.name, end.exit_code))
        });
        let said = self.status.message.as_deref().or(self.status.reason.as_deref());
        failed_init.unwrap_or_else(|| {
            format!("its pod failed ({})", quote(said.unwrap_or("no cause is given")))
        })
    }

    fn condition(&self, name: &str) -> Option<&PodCondition> {
        self.status.conditions.iter().flatten().find(|it| it.type_ == name)
    }
}

fn explain_wait(container: &ContainerStatus) -> Option<PodState> {
    let waiting = container.state.as_ref()?.waiting.as_ref()?;
    let said = quote(waiting.message.as_deref().unwrap_or_default());
    let unpulled = || format!("its image {} cannot be pulled ({said})", container.image);
    match waiting.reason.as_deref()? {
        "ErrImagePull" | "ImagePullBackOff" | "RegistryUnavailable" => {
            Some(PodState::PullFailed(unpulled()))
        }
        "InvalidImageName" | "ErrImageNeverPull" => {
            Some(PodState::Broken(with_pull_remedy(&unpulled())))
        }
        "CreateContainerConfigError" => Some(PodState::Broken(format!(
            "its container cannot be made ({said}); check kubernetes.pod-template"
        ))),
        _ => None,
    }
}

fn with_pull_remedy(cause: &str) -> String {
    format!("{cause}; check kubernetes.image, and the template's imagePullSecrets")
}

fn explain_exit(role: Role, end: &ContainerStateTerminated) -> PodEnd {
    // This is the end of the container's log, or the runtime's own error.
    let log = end.message.as_deref().unwrap_or_default();
    let last_line =
        quote(log.lines().rfind(|line| !line.trim().is_empty()).unwrap_or("it said nothing"));
    let cause = match (end.reason.as_deref(), StartFailure::find(log, SENT_BINARY)) {
        (Some("OOMKilled"), _) => {
            let remedy = match role {
                Role::Coordinator => "kubernetes.coordinator-memory",
                Role::Worker => "--mem-per-rank or kubernetes.overhead",
            };
            format!("its pod ran out of memory and was killed; raise {remedy}")
        }
        (Some("StartError" | "ContainerCannotRun"), _) => format!(
            "its container cannot start ({last_line}); the image needs `sh`, or else mpictl where kubernetes.installed says"
        ),
        (_, Some(failure)) => failure.explain("kubernetes.binary"),
        _ => format!("its container exited with code {} ({last_line})", end.exit_code),
    };
    PodEnd { cause, was_taken_away: end.exit_code == EXIT_CUT_SHORT, is_confirmed: true }
}

/// Decides when the failed pulls of one pod's image are more than a hiccup.
#[derive(Debug, Default)]
pub struct PullFailures {
    /// When the first lasting one came, and its cause. Later ones may say only that the kubelet is backing off.
    first: Option<(Instant, String)>,
}

impl PullFailures {
    /// Takes in the pod's present state. Returns the cause and the remedy once it is time to give up.
    pub fn judge(&mut self, state: &PodState, now: Instant) -> Option<String> {
        let PodState::PullFailed(cause) = state else { return None };
        let said = cause.to_lowercase();
        let is_lasting = LASTING_PULL_CAUSES.iter().any(|it| said.contains(it));
        if self.first.is_none() && is_lasting && !said.contains("timeout") {
            self.first = Some((now, cause.clone()));
        }
        let (since, cause) = self.first.as_ref()?;
        (now >= *since + PULL_TIMEOUT).then(|| with_pull_remedy(cause))
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn state(status: Value) -> PodState {
        serde_json::from_value::<Pod>(json!({ "status": status })).unwrap().state(Role::Worker)
    }

    fn container(state: Value) -> Value {
        json!([{ "name": "worker", "image": "app:1", "state": state }])
    }

    #[test]
    fn a_kubelets_eviction_and_refusal_are_told_apart() {
        let killed = container(json!({ "terminated": { "exitCode": 137 } }));
        let evicted = state(
            json!({ "reason": "Evicted", "message": "Low on\nmemory.", "containerStatuses": killed }),
        );
        let cause = "its pod was evicted (Low on memory)".into();
        assert_eq!(
            evicted,
            PodState::Ended(PodEnd { cause, was_taken_away: true, is_confirmed: true })
        );
        let refused = state(json!({ "phase": "Failed", "reason": "OutOfcpu" }));
        let cause = "its pod failed (OutOfcpu)".into();
        assert_eq!(
            refused,
            PodState::Ended(PodEnd { cause, was_taken_away: false, is_confirmed: false })
        );
    }

    #[test]
    fn a_disruption_that_may_not_happen_takes_no_pod_away() {
        let conditions = json!([{ "type": "DisruptionTarget", "status": "True", "reason": "EvictionByEvictionAPI" }]);
        let running = container(json!({ "running": {} }));
        assert_eq!(
            state(json!({ "conditions": conditions, "containerStatuses": running })),
            PodState::Running
        );
    }

    #[test]
    fn a_pull_is_given_up_with_its_first_cause_once_it_has_kept_failing_for_a_lasting_one() {
        let failed = |reason, message| {
            state(
                json!({ "containerStatuses": container(json!({ "waiting": { "reason": reason, "message": message } })) }),
            )
        };
        let (mut failures, start) = (PullFailures::default(), Instant::now());
        let busy = failed("ErrImagePull", "503 Service Unavailable");
        assert_eq!(failures.judge(&busy, start), None);
        assert_eq!(failures.judge(&busy, start + PULL_TIMEOUT * 10), None);
        assert_eq!(failures.judge(&failed("ErrImagePull", "denied"), start), None);
        assert_eq!(failures.judge(&PodState::Running, start + PULL_TIMEOUT), None);
        let cause =
            failures.judge(&failed("ImagePullBackOff", "backing off"), start + PULL_TIMEOUT);
        assert!(cause.unwrap().starts_with("its image app:1 cannot be pulled (denied); check"));
    }
}
