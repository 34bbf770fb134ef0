//! The double's cluster: machines, offers, tasks, and one framework at a time.

use std::collections::{BTreeMap, VecDeque};
use std::net::SocketAddr;
use std::process::Child;
use std::time::{Duration, Instant};

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use nix::sys::signal::Signal;
use serde_json::{Value, json};
use tokio::sync::mpsc::UnboundedSender;

use super::executor::{Host, signal_tree};
use crate::list;

pub const HEARTBEAT: Duration = Duration::from_millis(400);
/// The size of the stream's chunks. It is smaller than most records, so that none lines up with the
/// chunks.
const CHUNK_BYTES: usize = 61;

/// Amounts of unreserved CPUs, memory, and CPUs reserved for the role `hpc`, in thousandths.
pub type Amounts = [u64; 3];

pub struct Machine {
    pub(super) host: String,
    attributes: Vec<(String, String)>,
    pub(super) total: Amounts,
    /// What was declined, and until when.
    pub(super) filter: Option<(Amounts, Instant)>,
}

pub struct Framework {
    pub info: Value,
    pub(super) id: String,
    pub(super) stream: Option<(String, UnboundedSender<Vec<u8>>)>,
    pub suppressed: bool,
    pub(super) last_heard: Instant,
}

pub struct Task {
    pub info: Value,
    pub(super) machine: usize,
    pub(super) amounts: Amounts,
    pub(super) child: Option<Child>,
    pub state: &'static str,
    /// The reason to give once it has ended, if it was killed.
    killed: Option<&'static str>,
    /// The first has been sent, and holds back the rest until it is acknowledged.
    pub(super) updates: VecDeque<Value>,
}

pub struct State {
    pub host: Host,
    pub masters: Vec<SocketAddr>,
    pub leader: Option<usize>,
    /// The principal and its secret, if the masters want them.
    pub login: Option<(&'static str, &'static str)>,
    /// How many offers are rescinded just as their ACCEPT comes.
    pub rescinds: u32,
    /// How many ACCEPTs are answered and then lost, with the stream.
    pub lost_accepts: u32,
    /// The stream stays open, and carries nothing until the next subscription.
    pub mute: bool,
    pub faults: Vec<String>,
    /// The type of each call that was taken.
    pub calls: Vec<String>,
    pub framework: Option<Framework>,
    pub tasks: BTreeMap<String, Task>,
    pub(super) machines: Vec<Machine>,
    /// The open offers, each with its machine.
    pub(super) offers: BTreeMap<String, (usize, Amounts)>,
    /// The offers that the master has withdrawn. A framework may use one in good faith.
    pub(super) withdrawn: Vec<String>,
    pub(super) serial: u64,
    last_heartbeat: Instant,
}

impl Machine {
    /// Makes a machine with 1 GiB. `attributes` are as `--attributes` takes them.
    pub fn new(host: &str, cpus: u64, attributes: &str) -> Self {
        let attributes = attributes.split(';').filter_map(|item| item.split_once(':'));
        let attributes = attributes.map(|(name, value)| (name.into(), value.into())).collect();
        Self { host: host.into(), attributes, total: [cpus * 1000, 1_024_000, 0], filter: None }
    }

    pub fn reserving(mut self, cpus: u64) -> Self {
        self.total[2] = cpus * 1000;
        self
    }
}

impl Task {
    pub(super) fn new(info: Value, machine: usize, amounts: Amounts) -> Self {
        let (state, updates) = ("TASK_STAGING", VecDeque::new());
        Self { info, machine, amounts, child: None, state, killed: None, updates }
    }
}

impl State {
    pub(super) fn new(host: Host, machines: Vec<Machine>) -> Self {
        Self {
            host,
            masters: Vec::new(),
            leader: Some(0),
            login: None,
            rescinds: 0,
            lost_accepts: 0,
            mute: false,
            faults: Vec::new(),
            calls: Vec::new(),
            framework: None,
            tasks: BTreeMap::new(),
            machines,
            offers: BTreeMap::new(),
            withdrawn: Vec::new(),
            serial: 0,
            last_heartbeat: Instant::now(),
        }
    }

    pub fn count(&self, call: &str) -> usize {
        self.calls.iter().filter(|taken| *taken == call).count()
    }

    pub fn is_subscribed(&self) -> bool {
        self.framework.as_ref().is_some_and(|framework| framework.stream.is_some())
    }

    pub fn add(&mut self, machine: Machine) {
        self.machines.push(machine);
    }

    /// Changes the leader. The old leader's stream and offers end with it.
    pub fn elect(&mut self, leader: Option<usize>) {
        self.leader = leader;
        self.disconnect();
    }

    /// Kills a task as Mesos would for a reason of its own.
    pub fn kill(&mut self, id: &str, reason: &'static str) {
        if let Some(Task { child: Some(child), killed, .. }) = self.tasks.get_mut(id) {
            *killed = Some(reason);
            signal_tree(child, Signal::SIGTERM);
        }
    }

    /// The master forgets the framework and leaves its tasks running, as after some failovers.
    pub fn orphan_tasks(&mut self) {
        self.disconnect();
        self.framework = None;
    }

    pub(super) fn tear_down(&mut self) {
        self.orphan_tasks();
        self.tasks.keys().cloned().collect::<Vec<_>>().iter().for_each(|id| self.kill(id, ""));
    }

    pub(super) fn disconnect(&mut self) {
        self.withdrawn.extend(std::mem::take(&mut self.offers).into_keys());
        if let Some(framework) = &mut self.framework {
            framework.stream = None;
        }
    }

    pub(super) fn send(&self, kind: &str, body: Value) {
        let stream = self.framework.as_ref().and_then(|framework| framework.stream.as_ref());
        if let Some((_, stream)) = stream.filter(|_| !self.mute) {
            for chunk in record(kind, body).chunks(CHUNK_BYTES) {
                let _ = stream.send(chunk.to_vec());
            }
        }
    }

    /// Sends an update from an agent, which must be acknowledged.
    pub(super) fn report(&mut self, id: &str, state: &'static str, reason: &str, message: &str) {
        self.serial += 1;
        let task = self.tasks.get_mut(id).unwrap();
        let mut status = status(id, state, reason, message);
        status["uuid"] = json!(BASE64_STANDARD.encode(u128::from(self.serial).to_be_bytes()));
        status["agent_id"] = task.info["agent_id"].clone();
        task.state = state;
        task.updates.push_back(status);
        if task.updates.len() == 1 {
            self.forward(id);
        }
    }

    pub(super) fn forward(&self, id: &str) {
        if let Some(status) = self.tasks[id].updates.front() {
            self.send("UPDATE", json!({ "status": status }));
        }
    }

    pub(super) fn role(&self) -> Value {
        self.framework.as_ref().map_or(Value::Null, |framework| framework.info["roles"][0].clone())
    }

    /// The resource of this kind as it is offered, but for its amount.
    pub(super) fn resource(&self, kind: usize) -> Value {
        let name = ["cpus", "mem", "cpus"][kind];
        let mut resource =
            json!({ "name": name, "type": "SCALAR", "allocation_info": { "role": self.role() } });
        let capabilities = &self.framework.as_ref().unwrap().info["capabilities"];
        match (list(capabilities).any(|it| it["type"] == "RESERVATION_REFINEMENT"), kind) {
            (true, 2) => resource["reservations"] = json!([{ "type": "STATIC", "role": "hpc" }]),
            (true, _) => {}
            (false, _) => resource["role"] = json!(if kind == 2 { "hpc" } else { "*" }),
        }
        resource
    }

    pub(super) fn tick(&mut self) {
        for id in self.tasks.keys().cloned().collect::<Vec<_>>() {
            let task = self.tasks.get_mut(&id).unwrap();
            let Some(exit) = task.child.as_mut().and_then(|child| child.try_wait().unwrap()) else {
                continue;
            };
            task.child = None;
            let message = format!("Command exited with status {}", exit.code().unwrap_or(-1));
            match task.killed {
                Some(reason) => self.report(&id, "TASK_KILLED", reason, &message),
                None if exit.success() => self.report(&id, "TASK_FINISHED", "", &message),
                None => self.report(&id, "TASK_FAILED", "", &message),
            }
        }
        let Some(framework) = &mut self.framework else { return };
        let failover =
            Duration::from_secs_f64(framework.info["failover_timeout"].as_f64().unwrap_or(0.0));
        match &framework.stream {
            Some((_, stream)) if stream.is_closed() => return self.disconnect(),
            Some(_) => framework.last_heard = Instant::now(),
            None if framework.last_heard.elapsed() > failover => return self.tear_down(),
            None => return,
        }
        if !framework.suppressed {
            self.allocate();
        }
        if self.last_heartbeat.elapsed() >= HEARTBEAT {
            self.last_heartbeat = Instant::now();
            self.send("HEARTBEAT", Value::Null);
            self.send("FROM_A_LATER_VERSION", json!({}));
        }
    }

    fn allocate(&mut self) {
        let mut offers = Vec::new();
        for (index, machine) in self.machines.iter().enumerate() {
            let mut free = machine.total;
            free[2] *= u64::from(self.role() == "hpc");
            for task in self.tasks.values().filter(|it| it.machine == index && it.child.is_some()) {
                (0..3).for_each(|kind| free[kind] = free[kind].saturating_sub(task.amounts[kind]));
            }
            let filtered = machine.filter.is_some_and(|(declined, until)| {
                Instant::now() < until && (0..3).all(|kind| free[kind] <= declined[kind])
            });
            if filtered || self.offers.values().any(|(offered, _)| *offered == index) {
                continue;
            }
            self.serial += 1;
            let resources = (0..3).filter(|kind| free[*kind] > 0).map(|kind| {
                let mut resource = self.resource(kind);
                resource["scalar"] = json!({ "value": free[kind] as f64 / 1000.0 });
                resource
            });
            offers.push(json!({
                "id": { "value": format!("O{}", self.serial) },
                "agent_id": { "value": format!("S{index}") },
                "hostname": machine.host,
                "allocation_info": { "role": self.role() },
                "resources": resources.collect::<Vec<_>>(),
                "attributes": machine.attributes.iter().map(attribute).collect::<Vec<_>>(),
            }));
            self.offers.insert(format!("O{}", self.serial), (index, free));
        }
        if !offers.is_empty() {
            self.send("OFFERS", json!({ "offers": offers }));
        }
    }

    /// The parts of a master's `/state` that the tests read.
    pub(super) fn summary(&self) -> Value {
        let cpus = |amounts: &Amounts| (amounts[0] + amounts[2]) as f64 / 1000.0;
        let running = || self.tasks.values().filter(|task| task.child.is_some());
        let machine = |(index, machine): (usize, &Machine)| {
            let used = running().filter(|task| task.machine == index).map(|it| cpus(&it.amounts));
            let offered = self.offers.values().filter(|it| it.0 == index).map(|it| cpus(&it.1));
            json!({
                "attributes": machine.attributes.iter().cloned().collect::<BTreeMap<_, _>>(),
                "reserved_resources": if machine.total[2] > 0 { json!({ "hpc": {} }) } else { json!({}) },
                "used_resources": { "cpus": used.sum::<f64>() },
                "offered_resources": { "cpus": offered.sum::<f64>() },
            })
        };
        let tasks = running().map(|task| {
            json!({ "resources": { "cpus": cpus(&task.amounts), "mem": task.amounts[1] as f64 / 1000.0 } })
        });
        let tasks: Vec<Value> = tasks.collect();
        let frameworks = self
            .framework
            .iter()
            .map(|it| json!({ "id": it.id, "name": it.info["name"], "tasks": tasks }));
        json!({
            "frameworks": frameworks.collect::<Vec<_>>(),
            "slaves": self.machines.iter().enumerate().map(machine).collect::<Vec<_>>(),
        })
    }
}

pub fn record(kind: &str, body: Value) -> Vec<u8> {
    let event = json!({ "type": kind, kind.to_lowercase(): body }).to_string();
    format!("{}\n{event}", event.len()).into_bytes()
}

pub fn status(task: &str, state: &str, reason: &str, message: &str) -> Value {
    let mut status = json!({ "task_id": { "value": task }, "state": state, "message": message });
    if !reason.is_empty() {
        status["reason"] = json!(reason);
    }
    status
}

/// Builds an attribute, whose type is guessed from its value.
fn attribute((name, value): &(String, String)) -> Value {
    let range = value.strip_prefix('[').and_then(|rest| rest.strip_suffix(']')?.split_once('-'));
    match (range, value.parse::<f64>()) {
        (Some((begin, end)), _) => {
            let [begin, end] = [begin, end].map(|bound| bound.parse::<u64>().unwrap());
            json!({ "name": name, "type": "RANGES", "ranges": { "range": [{ "begin": begin, "end": end }] } })
        }
        (_, Ok(number)) => json!({ "name": name, "type": "SCALAR", "scalar": { "value": number } }),
        _ => json!({ "name": name, "type": "TEXT", "text": { "value": value } }),
    }
}
