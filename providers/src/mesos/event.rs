//! What a master sends. Its JSON leaves out whatever is empty and grows with each version, so
//! nothing unknown is an error.

use std::time::Duration;

use serde_json::Value;

use super::excerpt;
use super::offer::Offer;
use super::status::Status;

const USUAL_HEARTBEAT_SECONDS: f64 = 15.0;

#[derive(Debug)]
pub enum Event {
    Subscribed {
        framework: String,
        heartbeat: Duration,
    },
    Offers(Vec<Offer>),
    Update(Status),
    /// The master has removed the Mesos agent of this id.
    AgentGone(String),
    Heartbeat,
    /// The master will have no more to do with this framework.
    Error(String),
    /// An event that needs no action. RESCIND is one: no offer is held, and a launch on one that
    /// was rescinded meanwhile comes back as an update.
    Other,
}

impl Event {
    pub fn parse(record: &[u8]) -> Option<Self> {
        let event: Value = serde_json::from_slice(record).ok()?;
        Some(match event["type"].as_str().unwrap_or_default() {
            "SUBSCRIBED" => {
                let seconds = event["subscribed"]["heartbeat_interval_seconds"].as_f64();
                let seconds = seconds.unwrap_or(USUAL_HEARTBEAT_SECONDS).clamp(0.1, 3600.0);
                Self::Subscribed {
                    framework: id(&event["subscribed"]["framework_id"])?,
                    heartbeat: Duration::from_secs_f64(seconds),
                }
            }
            "OFFERS" => Self::Offers(
                list(&event["offers"]["offers"]).map(Offer::parse).collect::<Option<_>>()?,
            ),
            "UPDATE" => Self::Update(Status::parse(&event["update"]["status"])?),
            "FAILURE" if event["failure"]["executor_id"].is_null() => {
                id(&event["failure"]["agent_id"]).map_or(Self::Other, Self::AgentGone)
            }
            "HEARTBEAT" => Self::Heartbeat,
            "ERROR" => Self::Error(excerpt(&text(&event["error"]["message"]))),
            _ => Self::Other,
        })
    }
}

pub fn id(id: &Value) -> Option<String> {
    id["value"].as_str().map(str::to_owned)
}

pub fn text(text: &Value) -> String {
    text.as_str().unwrap_or_default().to_owned()
}

pub fn list(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}
