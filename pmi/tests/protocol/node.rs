//! A server with a shorthand for talking to it.

use std::ops::Range;

use bytes::Bytes;
use mpictl_pmi::{Answer, Effect, LocalRank, ProtocolError, Request, Server, Ticket, World};

pub struct Node(pub Server);

/// Makes the local `ranks` of a world of four on two nodes, whose last rank runs a second program.
pub fn world(ranks: Range<u32>) -> World {
    World {
        kvs_name: "kvs_7".into(),
        size: 4,
        universe_size: None,
        spawned_by: None,
        local: ranks.map(|rank| LocalRank { rank, appnum: rank / 3 }).collect(),
        mapping: Some("(vector,(0,2,2))".into()),
    }
}

/// Frames a PMI-2 message as MPICH does, which is also how every reply is framed.
pub fn mpich(body: &str) -> String {
    format!("{:>6}{body}", body.len())
}

pub fn slurm(body: &str) -> String {
    format!("{:<6}{body}", body.len())
}

pub fn reply(local: usize, text: &str) -> Effect {
    Effect::Reply { local, bytes: Bytes::copy_from_slice(text.as_bytes()) }
}

impl Node {
    pub fn new(ranks: Range<u32>) -> Self {
        Self::of(world(ranks))
    }

    /// Makes a node on which every rank has sent `init`.
    pub fn of(world: World) -> Self {
        let count = world.local.len();
        let mut node = Self(Server::new(world));
        for local in 0..count {
            node.send(local, "cmd=init pmi_version=1 pmi_subversion=1\n");
        }
        node
    }

    pub fn send(&mut self, local: usize, text: &str) -> Vec<Effect> {
        let mut out = Vec::new();
        self.0.receive(local, text.as_bytes(), &mut out);
        out
    }

    /// Returns the reply to the first local rank, which must be the only effect.
    #[track_caller]
    pub fn ask(&mut self, text: &str) -> String {
        match &self.send(0, text)[..] {
            [Effect::Reply { local: 0, bytes }] => String::from_utf8_lossy(bytes).into(),
            other => panic!("expected one reply, got {other:?}"),
        }
    }

    #[track_caller]
    pub fn request(&mut self, text: &str) -> (Ticket, Request) {
        match &self.send(0, text)[..] {
            [Effect::Request { local: 0, ticket, request }] => (*ticket, request.clone()),
            other => panic!("expected one request, got {other:?}"),
        }
    }

    #[track_caller]
    pub fn violation(&mut self, text: &str) -> ProtocolError {
        match self.send(0, text).pop() {
            Some(Effect::Violation { local: 0, error }) => error,
            other => panic!("expected a violation, got {other:?}"),
        }
    }

    pub fn answer(&mut self, ticket: Ticket, answer: Answer) -> Vec<Effect> {
        let mut out = Vec::new();
        self.0.answer(ticket, answer, &mut out);
        out
    }

    /// Sends `text`, with which `local` is the last to enter a barrier.
    #[track_caller]
    pub fn contribute(&mut self, local: usize, text: &str) -> Bytes {
        match self.send(local, text).pop() {
            Some(Effect::Contribute(data)) => data,
            other => panic!("expected a contribution, got {other:?}"),
        }
    }

    #[track_caller]
    pub fn release(&mut self, data: impl Into<Bytes>) -> Vec<Effect> {
        let mut out = Vec::new();
        assert_eq!(self.0.release(data.into(), &mut out), Ok(()));
        out
    }

    /// Runs a whole barrier of a world of one rank.
    pub fn fence(&mut self) {
        let data = self.contribute(0, "cmd=barrier_in\n");
        self.release(data);
    }
}
