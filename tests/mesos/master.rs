//! The Mesos that a test runs against, real or not, as a user and an operator see it.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::sync::{Mutex, MutexGuard, PoisonError};

use serde_json::Value;

use crate::double::{Double, Machine, State};
use crate::list;
use crate::rig::{Invocation, Outcome, Sandbox, skip, wait_until};

/// Tests take turns at the real master, since each ends by finding it empty.
static TURN: Mutex<()> = Mutex::new(());

pub struct Master<'a> {
    pub sandbox: &'a Sandbox,
    address: String,
    double: Option<Double>,
    _turn: Option<MutexGuard<'static, ()>>,
}

impl<'a> Master<'a> {
    /// Takes the real master. Skips the test and returns `None` if there is none, or it is not as
    /// the tests need it.
    pub fn real(sandbox: &'a Sandbox) -> Option<Self> {
        let Ok(address) = std::env::var("MPICTL_TEST_MESOS") else {
            skip("it needs a Mesos master's address in MPICTL_TEST_MESOS");
            return None;
        };
        let turn = TURN.lock().unwrap_or_else(PoisonError::into_inner);
        let master = Self { sandbox, address, double: None, _turn: Some(turn) };
        let state = master.state();
        let is_usual = |agent: &Value| {
            agent["attributes"]["rack"] == "r1" && agent["reserved_resources"]["hpc"].is_object()
        };
        if list(&state["slaves"]).filter(|agent| is_usual(agent)).count() != 2 {
            skip("it needs the two Mesos agents that docs/mesos.md describes");
            return None;
        }
        Some(master)
    }

    /// Starts a double with the same agents as the real one.
    pub fn usual(sandbox: &'a Sandbox) -> Self {
        let machine = || Machine::new("localhost", 4, "rack:r1;level:3;lanes:[1-5]").reserving(2);
        Self::of(sandbox, [machine(), machine()])
    }

    pub fn of(sandbox: &'a Sandbox, machines: impl IntoIterator<Item = Machine>) -> Self {
        let double = Double::start(sandbox, machines.into_iter().collect());
        let address = double.state().masters[0].to_string();
        Self { sandbox, address, double: Some(double), _turn: None }
    }

    pub fn double(&self) -> MutexGuard<'_, State> {
        self.double.as_ref().unwrap().state()
    }

    /// `mpictl run`, with the binary in place on the agents.
    pub fn run(&self, words: &str) -> Invocation<'a> {
        let run = self.sandbox.client().run("--on mesos --set coordinator.listen=127.0.0.1");
        run.words(&format!("--set mesos.master={} --set", self.address))
            .arg(concat!("mesos.binary=", env!("CARGO_BIN_EXE_mpictl")))
            .words(words)
    }

    pub fn state(&self) -> Value {
        serde_json::from_str(&self.request("GET /state", "")).unwrap()
    }

    /// The CPUs and MiB of each task that runs, in order.
    pub fn tasks(&self) -> Vec<(u64, u64)> {
        let state = self.state();
        let amount = |task: &Value, name| task["resources"][name].as_f64().unwrap() as u64;
        let tasks = list(&state["frameworks"]).flat_map(|framework| list(&framework["tasks"]));
        let mut tasks: Vec<_> = tasks.map(|it| (amount(it, "cpus"), amount(it, "mem"))).collect();
        tasks.sort_unstable();
        tasks
    }

    pub fn holds_no_offer(&self) -> bool {
        list(&self.state()["slaves"]).all(|agent| agent["offered_resources"]["cpus"] == 0.0)
    }

    /// Tears the framework down, as an operator would.
    pub fn tear_down(&self) {
        let framework = &self.state()["frameworks"][0]["id"];
        self.request("POST /teardown", &format!("frameworkId={}", framework.as_str().unwrap()));
    }

    /// Checks that a run went well and left nothing, and returns its sorted output. It may have
    /// shown its progress.
    #[track_caller]
    pub fn assert_succeeded(&self, outcome: &Outcome) -> Vec<String> {
        let is_progress = |line: &str| line.starts_with("mpictl: job ");
        assert!(outcome.code == 0 && outcome.stderr.lines().all(is_progress), "{}", outcome.stderr);
        self.assert_empty();
        let mut lines: Vec<String> = outcome.text().lines().map(str::to_owned).collect();
        lines.sort();
        lines
    }

    /// Checks how a run failed, and returns its verdict.
    #[track_caller]
    pub fn assert_failed(&self, outcome: &Outcome, code: i32, reason: &str) -> String {
        let ended = self.sandbox.client().assert_failed(outcome, code, reason);
        self.assert_empty();
        ended.message().to_owned()
    }

    /// Checks that the master shows no framework, task or offer.
    #[track_caller]
    pub fn assert_empty(&self) {
        assert_eq!(list(&self.state()["frameworks"]).count(), 0, "{}", self.state());
        assert!(self.holds_no_offer());
        wait_until("the tasks to be gone", || {
            list(&self.state()["slaves"]).all(|agent| agent["used_resources"]["cpus"] == 0.0)
        });
        self.sandbox.assert_nothing_left();
        if self.double.is_some() {
            let faults = self.double().faults.clone();
            assert!(faults.is_empty(), "{faults:#?}");
        }
    }

    fn request(&self, line: &str, body: &str) -> String {
        let (mut socket, mut answer) = (TcpStream::connect(&self.address).unwrap(), String::new());
        let (host, length) = (&self.address, body.len());
        let request = format!(
            "{line} HTTP/1.1\r\nHost: {host}\r\nConnection: close\r\nContent-Length: {length}\r\n\r\n{body}"
        );
        socket.write_all(request.as_bytes()).unwrap();
        socket.read_to_string(&mut answer).unwrap();
        assert!(answer.starts_with("HTTP/1.1 200"), "{answer}");
        answer.split_once("\r\n\r\n").unwrap().1.to_owned()
    }
}

/// Makes two tests of each function, which keeps the double honest.
macro_rules! on_both {
    ($(fn $name:ident($master:ident) $body:block)*) => {$(
        fn $name($master: &$crate::master::Master) $body

        mod $name {
            use $crate::master::Master;
            use $crate::rig::Sandbox;

            #[test]
            fn on_real_mesos() {
                Master::real(&Sandbox::new()).iter().for_each(super::$name);
            }

            #[test]
            fn on_the_double() {
                super::$name(&Master::usual(&Sandbox::new()));
            }
        }
    )*};
}
pub(crate) use on_both;
