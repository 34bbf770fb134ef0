//! A relay on loopback in front of a coordinator, which catches a transfer part of the way through.

use std::io::{Read, Write};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::sync::{Arc, Condvar, Mutex};
use std::thread;

use super::{Cluster, Sandbox, wait_until};

/// Far above what a connection carries if it carries no file.
const PASSAGE: usize = 2 << 20;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Flow {
    ToCoordinator,
    FromCoordinator,
}

#[derive(Default)]
struct State {
    closed: Option<Flow>,
    /// Counts the times that `closed` was set.
    turn: u32,
    holding: bool,
    sockets: Vec<TcpStream>,
}

#[derive(Clone, Default)]
pub struct Valve(Arc<(Mutex<State>, Condvar)>);

impl Valve {
    /// A coordinator whose clients and agents all go through the valve.
    pub fn with_cluster(sandbox: &Sandbox) -> (Self, Cluster<'_>) {
        let (valve, target) = (Self::default(), Cluster::free_address());
        let listener = TcpListener::bind((target.ip(), 0)).unwrap();
        let options = format!("--advertise {}", listener.local_addr().unwrap()).leak();
        let own = valve.clone();
        thread::spawn(move || listener.incoming().flatten().for_each(|it| own.join(it, target)));
        (valve, Cluster::start(sandbox.client(), target, "coordinator", options))
    }

    /// From now on, a connection stalls once it has carried 2 MiB this way.
    pub fn close(&self, flow: Flow) {
        self.turn(Some(flow), false);
    }

    /// Resets every connection, and is then closed this way or open.
    pub fn reset(&self, flow: Option<Flow>) {
        self.turn(flow, true);
    }

    #[track_caller]
    pub fn wait_for_transfer(&self) {
        wait_until("a transfer to be caught", || self.0.0.lock().unwrap().holding);
    }

    fn turn(&self, closed: Option<Flow>, reset: bool) {
        let mut state = self.0.0.lock().unwrap();
        for socket in state.sockets.extract_if(.., |_| reset) {
            let _ = socket.shutdown(Shutdown::Both);
        }
        (state.closed, state.turn, state.holding) = (closed, state.turn + 1, false);
        self.0.1.notify_all();
    }

    fn join(&self, peer: TcpStream, target: SocketAddr) {
        let Ok(coordinator) = TcpStream::connect(target) else { return };
        let ways = [
            (&peer, &coordinator, Flow::ToCoordinator),
            (&coordinator, &peer, Flow::FromCoordinator),
        ];
        for (from, to, flow) in ways {
            let _ = to.set_nodelay(true);
            let (valve, from, to) =
                (self.clone(), from.try_clone().unwrap(), to.try_clone().unwrap());
            thread::spawn(move || valve.carry(from, to, flow));
        }
        self.0.0.lock().unwrap().sockets.extend([peer, coordinator]);
    }

    fn carry(&self, mut from: TcpStream, mut to: TcpStream, flow: Flow) {
        let (mut buffer, mut carried) = (vec![0; 64 << 10], 0);
        while let Ok(count @ 1..) = from.read(&mut buffer) {
            let mut state = self.0.0.lock().unwrap();
            carried = if state.closed == Some(flow) { carried + count } else { 0 };
            if carried > PASSAGE {
                let turn = state.turn;
                state.holding = true;
                state = self.0.1.wait_while(state, |state| state.turn == turn).unwrap();
            }
            drop(state);
            if to.write_all(&buffer[..count]).is_err() {
                break;
            }
        }
        let _ = to.shutdown(Shutdown::Both);
    }
}
