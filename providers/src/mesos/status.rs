//! A task's status update: whether the task is gone, whether another would do better, and why.

use serde_json::Value;

use super::binary;
use super::event::{id, text};
use super::excerpt;

#[derive(Debug, Clone, Default)]
pub struct Status {
    pub task: String,
    pub machine: String,
    /// The update's id. Only an update that has one is acknowledged.
    pub uuid: Option<String>,
    pub state: String,
    pub reason: String,
    pub message: String,
}

/// What a status update means for its task.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum TaskOutcome {
    Alive,
    /// The cluster took it, or never ran it, through no fault of the task.
    TakenAway,
    /// The same task would fail again.
    Failed,
}

impl Status {
    pub fn parse(status: &Value) -> Option<Self> {
        Some(Self {
            task: id(&status["task_id"])?,
            machine: id(&status["agent_id"]).unwrap_or_default(),
            uuid: status["uuid"].as_str().map(str::to_owned),
            state: text(&status["state"]),
            reason: text(&status["reason"]),
            message: excerpt(&text(&status["message"])),
        })
    }

    /// Judges the update. An unreachable or unknown task counts as gone: Mesos allows that it may
    /// come back, but no job can wait for that.
    pub fn outcome(&self) -> TaskOutcome {
        let circumstance = self.reason.starts_with("REASON_AGENT_")
            || ["INVALID_OFFERS", "RECONCILIATION", "MASTER_DISCONNECTED", "CONTAINER_PREEMPTED"]
                .contains(&self.reason.trim_start_matches("REASON_"));
        match self.state.trim_start_matches("TASK_") {
            "FINISHED" | "FAILED" | "ERROR" => TaskOutcome::Failed,
            "DROPPED" if !circumstance => TaskOutcome::Failed,
            "DROPPED" | "KILLED" | "LOST" | "GONE" | "GONE_BY_OPERATOR" | "UNREACHABLE"
            | "UNKNOWN" => TaskOutcome::TakenAway,
            _ => TaskOutcome::Alive,
        }
    }

    /// Whether Mesos has given the task up without having seen it end.
    pub fn may_still_run(&self) -> bool {
        let state = self.state.trim_start_matches("TASK_");
        matches!(state, "LOST" | "GONE_BY_OPERATOR" | "UNREACHABLE" | "UNKNOWN")
    }

    /// Describes the task's end in Mesos's own words, with a remedy if we know one.
    pub fn cause(&self) -> String {
        let mut cause = format!("Mesos reports {}", excerpt(&self.state));
        if !self.reason.is_empty() {
            cause += &format!(" ({})", excerpt(&self.reason));
        }
        if !self.message.is_empty() {
            cause += &format!(": {}", self.message);
        }
        // An exit code appears nowhere but in the message.
        let code = self.message.rsplit_once("status ").and_then(|(_, code)| code.parse().ok());
        let remedy = match self.reason.as_str() {
            "REASON_CONTAINER_LIMITATION_MEMORY" => Some("raise --mem-per-rank".to_owned()),
            _ if self.message.contains("No such user") => Some("set mesos.user".to_owned()),
            _ => code.filter(|_| self.outcome() == TaskOutcome::Failed).map(binary::explain_exit),
        };
        if let Some(remedy) = remedy {
            cause += &format!("; {remedy}");
        }
        cause
    }
}
