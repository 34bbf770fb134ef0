//! The JSON of each call. It is Mesos's own mapping, which knows only snake_case names.

use std::time::Duration;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use mpictl_common::trust::JoinToken;
use mpictl_common::units::millis;
use serde_json::{Value, json};

use super::binary::Binary;
use super::config::Config;
use super::plan::Plan;
use super::scheduler::{Call, TaskId, TaskLaunch};

/// Where an agent keeps output. It lies beneath the sandbox, which is a task's working directory.
const LOG_DIR: &str = "logs";

/// Builds SUBSCRIBE. `framework` is the id from an earlier subscription, if there was one.
pub fn subscribe(config: &Config, plan: &Plan, framework: Option<&str>) -> Value {
    // Without the last, a master keeps the machines that have GPUs for frameworks that use them.
    let capabilities = ["MULTI_ROLE", "PARTITION_AWARE", "RESERVATION_REFINEMENT"]
        .into_iter()
        .chain((plan.spec.limits().gpus > 0).then_some("GPU_RESOURCES"));
    let mut info = json!({
        "user": config.user,
        "name": format!("mpictl {}", name(plan)),
        "roles": config.roles,
        "capabilities": capabilities.map(|it| json!({ "type": it })).collect::<Vec<_>>(),
        "failover_timeout": config.failover_timeout.as_secs_f64(),
        "checkpoint": true,
    });
    if let Some(principal) = &config.principal {
        info["principal"] = json!(principal);
    }
    let Some(framework) = framework else {
        return json!({ "type": "SUBSCRIBE", "subscribe": { "framework_info": info } });
    };
    info["id"] = json!({ "value": framework });
    envelope(framework, "SUBSCRIBE", Some(json!({ "framework_info": info })))
}

/// Returns the job's name for the framework. Everyone can read that, so it leaves out the program's
/// directory and arguments.
fn name(plan: &Plan) -> String {
    let spec = plan.spec.message();
    let program = spec.apps.first().and_then(|app| app.argv.first());
    let program = program.and_then(|path| path.rsplit(|byte| *byte == b'/').next());
    match spec.name.as_str() {
        "" => String::from_utf8_lossy(program.unwrap_or_default()).into_owned(),
        name => name.to_owned(),
    }
}

pub fn teardown(framework: &str) -> Value {
    envelope(framework, "TEARDOWN", None)
}

/// Builds one of the scheduler's calls. For a launch, `task_infos` come from [`task`].
pub fn encode(framework: &str, call: &Call, task_infos: Vec<Value>) -> Value {
    let filters = |refuse: &Duration| json!({ "refuse_seconds": refuse.as_secs_f64() });
    let (kind, body) = match call {
        Call::Launch { offer, refuse, .. } => {
            let accept = json!({
                "offer_ids": [{ "value": offer }],
                "operations": [{ "type": "LAUNCH", "launch": { "task_infos": task_infos } }],
                "filters": filters(refuse),
            });
            ("ACCEPT", accept)
        }
        Call::Decline { offers, refuse } => {
            let ids: Vec<Value> = offers.iter().map(|offer| json!({ "value": offer })).collect();
            ("DECLINE", json!({ "offer_ids": ids, "filters": filters(refuse) }))
        }
        Call::Acknowledge { task, uuid } => {
            let mut acknowledge = ids(task);
            acknowledge["uuid"] = json!(uuid);
            ("ACKNOWLEDGE", acknowledge)
        }
        Call::Kill(task) => ("KILL", ids(task)),
        Call::Reconcile(tasks) => {
            ("RECONCILE", json!({ "tasks": tasks.iter().map(ids).collect::<Vec<_>>() }))
        }
        Call::Suppress => ("SUPPRESS", json!({})),
        Call::Revive => ("REVIVE", json!({})),
    };
    envelope(framework, kind, Some(body))
}

/// Builds a task that runs an agent. The agent exits once it has had no coordinator for `give_up`.
pub fn task(launch: &TaskLaunch, binary: &Binary, token: &JoinToken, give_up: Duration) -> Value {
    let TaskLaunch { node, machine, amounts, resources, .. } = launch;
    let options = [
        format!("--name={node}"),
        format!("--host={}", machine.host),
        format!("--cores={}", amounts.cpus()),
        format!("--memory={}M", amounts.memory().0 >> 20),
        format!("--gpus={}", amounts.gpus()),
        format!("--log-dir={LOG_DIR}"),
        format!("--give-up-after={}ms", millis(give_up)),
    ];
    let attributes = machine.attributes.iter().map(|(key, value)| format!("--attr={key}={value}"));
    let mut command =
        binary.command(["agent".to_owned()].into_iter().chain(options).chain(attributes).collect());
    // As a secret it stays out of Mesos's logs, though not out of its API.
    let secret =
        json!({ "type": "VALUE", "value": { "data": BASE64_STANDARD.encode(token.expose()) } });
    command["environment"] =
        json!({ "variables": [{ "name": "MPICTL_TOKEN", "type": "SECRET", "secret": secret }] });
    json!({
        "name": format!("mpictl node {node}"),
        "task_id": { "value": node.as_str() },
        "agent_id": { "value": machine.id },
        "resources": resources,
        "command": command,
    })
}

fn ids(TaskId { task, machine }: &TaskId) -> Value {
    let mut ids = json!({ "task_id": { "value": task } });
    if !machine.is_empty() {
        ids["agent_id"] = json!({ "value": machine });
    }
    ids
}

fn envelope(framework: &str, kind: &str, body: Option<Value>) -> Value {
    let mut call = json!({ "type": kind, "framework_id": { "value": framework } });
    if let Some(body) = body {
        call[kind.to_ascii_lowercase()] = body;
    }
    call
}
