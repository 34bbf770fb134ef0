//! `POST /api/v1/scheduler`, with a master's checks in a master's order.

use std::convert::Infallible;
use std::time::{Duration, Instant};

use axum::body::Body;
use axum::http::{HeaderMap, StatusCode};
use axum::response::{IntoResponse, Response};
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use serde_json::{Value, json};
use tokio_stream::StreamExt;
use tokio_stream::wrappers::UnboundedReceiverStream;

use super::executor::environment;
use super::state::{Amounts, Framework, HEARTBEAT, State, Task, record, status};
use crate::{list, text};

type Checked<T = ()> = Result<T, String>;

fn require(holds: bool, fault: &str) -> Checked {
    if holds { Ok(()) } else { Err(fault.to_owned()) }
}

impl State {
    pub(super) fn answer(&mut self, master: usize, headers: &HeaderMap, body: &str) -> Response {
        let header = |name| headers.get(name).map(|value| value.to_str().unwrap());
        if let Some((principal, secret)) = self.login {
            let expected =
                format!("Basic {}", BASE64_STANDARD.encode(format!("{principal}:{secret}")));
            if header("authorization") != Some(&expected) {
                return StatusCode::UNAUTHORIZED.into_response();
            }
        }
        match self.leader {
            None => return (StatusCode::SERVICE_UNAVAILABLE, "No leader elected").into_response(),
            Some(leader) if leader != master => {
                let location = format!("//{}/api/v1/scheduler", self.masters[leader]);
                return (StatusCode::TEMPORARY_REDIRECT, [("location", location)]).into_response();
            }
            Some(_) => {}
        }
        let call: Value = serde_json::from_str(body).unwrap_or_default();
        let answer = require(header("content-type") == Some("application/json"), "Content-Type")
            .and_then(|()| match call["type"].as_str() {
                Some("SUBSCRIBE") => self.subscribe(&call, header("mesos-stream-id")),
                _ => self.take(&call, header("mesos-stream-id")).map(IntoResponse::into_response),
            });
        answer.unwrap_or_else(|fault| {
            self.faults.push(format!("{fault}: {body}"));
            (StatusCode::BAD_REQUEST, fault).into_response()
        })
    }

    fn subscribe(&mut self, call: &Value, stream: Option<&str>) -> Checked<Response> {
        let info = &call["subscribe"]["framework_info"];
        let has = |capability| list(&info["capabilities"]).any(|it| it["type"] == capability);
        require(!text(&info["user"]).is_empty() && info["name"].is_string(), "user or name")?;
        require(call["framework_id"] == info["id"], "the two framework ids differ")?;
        require(self.login.is_none_or(|login| info["principal"] == login.0), "principal")?;
        require(stream.is_none(), "SUBSCRIBE with a stream id")?;
        require(has("MULTI_ROLE") && has("PARTITION_AWARE") && info["role"].is_null(), "roles")?;
        self.calls.push("SUBSCRIBE".into());
        self.serial += 1;
        let stream = [("mesos-stream-id", format!("stream-{}", self.serial))];
        let known = self.framework.as_ref().map(|framework| framework.id.clone());
        let id = match (info["id"]["value"].as_str(), known) {
            (None, None) => format!("F{}", self.serial),
            (None, Some(_)) => return Err("a second framework".into()),
            (Some(id), Some(known)) if id == known => known,
            (Some(_), _) => {
                let removed = record("ERROR", json!({ "message": "Framework has been removed" }));
                return Ok((stream, removed).into_response());
            }
        };
        self.disconnect();
        let (sender, chunks) = tokio::sync::mpsc::unbounded_channel();
        let subscribed = json!({
            "framework_id": { "value": id },
            "heartbeat_interval_seconds": HEARTBEAT.as_secs_f64() * 2.0,
            "master_info": { "capabilities": [{}] },
        });
        self.framework = Some(Framework {
            info: info.clone(),
            id,
            stream: Some((stream[0].1.clone(), sender)),
            suppressed: false,
            last_heard: Instant::now(),
        });
        self.mute = false;
        self.send("SUBSCRIBED", subscribed);
        self.tasks.keys().for_each(|task| self.forward(task));
        let chunks = UnboundedReceiverStream::new(chunks).map(Ok::<_, Infallible>);
        Ok((stream, Body::from_stream(chunks)).into_response())
    }

    fn take(&mut self, call: &Value, stream: Option<&str>) -> Checked<StatusCode> {
        let Some(framework) = &mut self.framework else { return Ok(StatusCode::BAD_REQUEST) };
        require(call["framework_id"]["value"] == *framework.id, "another framework's id")?;
        let Some((current, _)) = &framework.stream else { return Ok(StatusCode::FORBIDDEN) };
        require(stream == Some(current), "a missing or stale stream id")?;
        let kind = text(&call["type"]);
        let body = &call[kind.to_lowercase()];
        self.calls.push(kind.to_owned());
        match kind {
            "SUPPRESS" => framework.suppressed = true,
            "REVIVE" => {
                framework.suppressed = false;
                self.machines.iter_mut().for_each(|machine| machine.filter = None);
            }
            "DECLINE" => {
                for offer in list(&body["offer_ids"]) {
                    if let Some((machine, left)) = self.spend(offer)? {
                        self.filter(machine, left, body);
                    }
                }
            }
            "ACCEPT" => self.accept(body)?,
            "ACKNOWLEDGE" => self.acknowledge(body)?,
            "KILL" => match self.tasks.get(text(&body["task_id"]["value"])) {
                Some(task) if task.child.is_some() => {
                    self.kill(text(&body["task_id"]["value"]), "")
                }
                _ => self.reconcile(body),
            },
            "RECONCILE" => list(&body["tasks"]).for_each(|task| self.reconcile(task)),
            "TEARDOWN" => self.tear_down(),
            _ => return Err("an unknown call".into()),
        }
        Ok(StatusCode::ACCEPTED)
    }

    /// Nothing if the offer was withdrawn.
    fn spend(&mut self, offer: &Value) -> Checked<Option<(usize, Amounts)>> {
        let id = text(&offer["value"]);
        let spent = self.offers.remove(id);
        require(spent.is_some() || self.withdrawn.iter().any(|it| it == id), "a used offer")?;
        Ok(spent)
    }

    fn filter(&mut self, machine: usize, left: Amounts, call: &Value) {
        let seconds = call["filters"]["refuse_seconds"].as_f64().unwrap_or(5.0);
        self.machines[machine].filter =
            Some((left, Instant::now() + Duration::from_secs_f64(seconds)));
    }

    fn accept(&mut self, accept: &Value) -> Checked {
        let (offer, launch) = (&accept["offer_ids"][0], &accept["operations"][0]);
        require(launch["type"] == "LAUNCH" && accept["offer_ids"][1].is_null(), "not one LAUNCH")?;
        let mut spent = self.spend(offer)?;
        if self.lost_accepts > 0 {
            self.lost_accepts -= 1;
            self.disconnect();
            return Ok(());
        }
        if self.rescinds > 0 {
            self.rescinds -= 1;
            self.send("RESCIND", json!({ "offer_id": offer }));
            spent = None;
        }
        for info in list(&launch["launch"]["task_infos"]) {
            let id = text(&info["task_id"]["value"]);
            let Some((machine, left)) = &mut spent else {
                let dropped =
                    status(id, "TASK_DROPPED", "REASON_INVALID_OFFERS", "no longer valid");
                self.send("UPDATE", json!({ "status": dropped }));
                continue;
            };
            let amounts = self.check_task(info, *machine)?;
            for (left, taken) in left.iter_mut().zip(amounts) {
                *left = left.checked_sub(taken).ok_or("more than was offered")?;
            }
            let mut task = Task::new(info.clone(), *machine, amounts);
            let started = self.host.start(id, &info["command"]).map(|it| task.child = Some(it));
            self.tasks.insert(id.to_owned(), task);
            match started {
                Ok(()) => {
                    self.report(id, "TASK_STARTING", "", "");
                    self.report(id, "TASK_RUNNING", "", "");
                }
                Err(why) => self.report(id, "TASK_FAILED", "REASON_CONTAINER_LAUNCH_FAILED", &why),
            }
        }
        if let Some((machine, left)) = spent {
            self.filter(machine, left, accept);
        }
        Ok(())
    }

    fn check_task(&self, info: &Value, machine: usize) -> Checked<Amounts> {
        let (id, command) = (text(&info["task_id"]["value"]), &info["command"]);
        let live = self.tasks.get(id).is_some_and(|task| task.child.is_some());
        require(!id.is_empty() && !id.contains('/') && !live, "a bad or reused task id")?;
        require(info["name"].is_string() && command["value"].is_string(), "no name or command")?;
        require(info["agent_id"]["value"] == format!("S{machine}"), "the wrong agent")?;
        let token = environment(command).remove("MPICTL_TOKEN").ok_or("no token")?;
        let shared = |task: &Task| environment(&task.info["command"])["MPICTL_TOKEN"] == token;
        require(!self.tasks.values().any(shared), "a token that another task has")?;
        require(!info.to_string().contains(&token), "a token outside its secret")?;
        let mut amounts = Amounts::default();
        for resource in list(&info["resources"]) {
            let mut bare = resource.clone();
            let amount = bare.as_object_mut().and_then(|it| it.remove("scalar")?["value"].as_f64());
            let kind =
                (0..3).find(|kind| self.resource(*kind) == bare).ok_or("an altered resource")?;
            amounts[kind] +=
                (amount.filter(|it| *it > 0.0).ok_or("no amount")? * 1000.0).round() as u64;
        }
        Ok(amounts)
    }

    fn acknowledge(&mut self, body: &Value) -> Checked {
        let id = text(&body["task_id"]["value"]);
        let task = self.tasks.get_mut(id).ok_or("an acknowledgement of what had no uuid")?;
        require(body["agent_id"] == task.info["agent_id"] && body["uuid"].is_string(), "its ids")?;
        if task.updates.pop_front_if(|update| update["uuid"] == body["uuid"]).is_some() {
            self.forward(id);
        }
        Ok(())
    }

    fn reconcile(&self, task: &Value) {
        let id = text(&task["task_id"]["value"]);
        let state = self.tasks.get(id).map_or("TASK_UNKNOWN", |task| task.state);
        self.send("UPDATE", json!({ "status": status(id, state, "REASON_RECONCILIATION", "") }));
    }
}
