//! A stand-in for a Mesos cluster of two masters, for what the real one in CI cannot do. It runs
//! tasks for real. It is stricter than Mesos: a call that a master would refuse, or would quietly
//! turn into an error later, is also a fault that fails the test.

mod executor;
mod scheduler_api;
mod state;

use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use axum::routing::{get, post};
use axum::{Json, Router};
use tokio::net::TcpListener;
use tokio::runtime::{Builder, Runtime};

pub use self::state::{Machine, State};
use crate::rig::Sandbox;

const ALLOCATION_INTERVAL: Duration = Duration::from_millis(50);

pub struct Double {
    state: Arc<Mutex<State>>,
    _runtime: Runtime,
}

impl Double {
    pub fn start(sandbox: &Sandbox, machines: Vec<Machine>) -> Self {
        let runtime = Builder::new_multi_thread().worker_threads(1).enable_all().build().unwrap();
        let state = Arc::new(Mutex::new(State::new(executor::Host::of(sandbox), machines)));
        for master in 0..2 {
            let listener = runtime.block_on(TcpListener::bind("127.0.0.1:0")).unwrap();
            state.lock().unwrap().masters.push(listener.local_addr().unwrap());
            let [caller, viewer, operator] = [(); 3].map(|()| Arc::clone(&state));
            let call = async move |headers, body: String| {
                caller.lock().unwrap().answer(master, &headers, &body)
            };
            let routes = Router::new()
                .route("/api/v1/scheduler", post(call))
                .route("/state", get(async move || Json(viewer.lock().unwrap().summary())))
                .route("/teardown", post(async move || operator.lock().unwrap().tear_down()));
            runtime.spawn(async { axum::serve(listener, routes).await });
        }
        let clock = Arc::clone(&state);
        runtime.spawn(async move {
            loop {
                tokio::time::sleep(ALLOCATION_INTERVAL).await;
                clock.lock().unwrap().tick();
            }
        });
        Self { state, _runtime: runtime }
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }
}
