//! A relay on loopback in front of a coordinator, which can stall a transfer of bulk data part of the way through.

use std::io::{Read, Write};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::sync::{Arc, Condvar, Mutex};
use std::thread;

use super::{Cluster, Sandbox, wait_until};

/// How much a connection may carry before it stalls. Only bulk data makes it carry this much.
const BYTES_BEFORE_STALL: usize = 2 << 20;

/// A direction of traffic.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Direction {
    ToCoordinator,
    FromCoordinator,
}

#[derive(Default)]
struct State {
    /// The direction in which transfers stall, if any.
    closed: Option<Direction>,
    /// Counts the times that `closed` was set.
    generation: u32,
    /// Whether a transfer has stalled in this generation.
    stalled: bool,
    sockets: Vec<TcpStream>,
}

/// A handle on the relay.
#[derive(Clone, Default)]
pub struct StallingRelay(Arc<(Mutex<State>, Condvar)>);

impl StallingRelay {
    /// Starts a coordinator whose clients and agents all go through the relay.
    pub fn with_cluster(sandbox: &Sandbox) -> (Self, Cluster<'_>) {
        Self::with_cluster_options(sandbox, "")
    }

    /// Does what [`Self::with_cluster`] does, with these options for the coordinator.
    pub fn with_cluster_options<'a>(sandbox: &'a Sandbox, options: &str) -> (Self, Cluster<'a>) {
        let (relay, target) = (Self::default(), Cluster::free_address());
        let listener = TcpListener::bind((target.ip(), 0)).unwrap();
        let options = format!("{options} --advertise {}", listener.local_addr().unwrap()).leak();
        let own = relay.clone();
        thread::spawn(move || listener.incoming().flatten().for_each(|it| own.relay(it, target)));
        (relay, Cluster::start(sandbox.client(), target, "coordinator", options))
    }

    /// Makes each connection stall once it has carried 2 MiB more in this direction.
    pub fn close(&self, flow: Direction) {
        self.switch(Some(flow), false);
    }

    /// Lets stalled connections go on.
    pub fn open(&self) {
        self.switch(None, false);
    }

    /// Resets every connection. Later ones stall in the direction `flow`, or not at all.
    pub fn reset(&self, flow: Option<Direction>) {
        self.switch(flow, true);
    }

    /// Waits until a transfer has stalled.
    #[track_caller]
    pub fn wait_for_transfer(&self) {
        wait_until("a transfer to stall", || self.0.0.lock().unwrap().stalled);
    }

    fn switch(&self, closed: Option<Direction>, reset: bool) {
        let mut state = self.0.0.lock().unwrap();
        for socket in state.sockets.extract_if(.., |_| reset) {
            let _ = socket.shutdown(Shutdown::Both);
        }
        (state.closed, state.generation, state.stalled) = (closed, state.generation + 1, false);
        self.0.1.notify_all();
    }

    fn relay(&self, peer: TcpStream, target: SocketAddr) {
        let Ok(coordinator) = TcpStream::connect(target) else { return };
        let ways = [
            (&peer, &coordinator, Direction::ToCoordinator),
            (&coordinator, &peer, Direction::FromCoordinator),
        ];
        for (from, to, flow) in ways {
            let _ = to.set_nodelay(true);
            let (relay, from, to) =
                (self.clone(), from.try_clone().unwrap(), to.try_clone().unwrap());
            thread::spawn(move || relay.copy(from, to, flow));
        }
        self.0.0.lock().unwrap().sockets.extend([peer, coordinator]);
    }

    fn copy(&self, mut from: TcpStream, mut to: TcpStream, flow: Direction) {
        let (mut buffer, mut carried) = (vec![0; 64 << 10], 0);
        while let Ok(count @ 1..) = from.read(&mut buffer) {
            let mut state = self.0.0.lock().unwrap();
            carried = if state.closed == Some(flow) { carried + count } else { 0 };
            if carried > BYTES_BEFORE_STALL {
                let generation = state.generation;
                state.stalled = true;
                state = self.0.1.wait_while(state, |state| state.generation == generation).unwrap();
            }
            drop(state);
            if to.write_all(&buffer[..count]).is_err() {
                break;
            }
        }
        let _ = to.shutdown(Shutdown::Both);
    }
}
