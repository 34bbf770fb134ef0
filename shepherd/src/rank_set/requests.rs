//! Keeps the requests that the coordinator has not answered, to send them again on each new link.

use std::collections::BTreeMap;

use mpictl_proto::v1::{self as pb, news, request};

use super::Effect;

#[derive(Debug, Default)]
pub(super) struct Requests {
    last: u64,
    unanswered: BTreeMap<u64, request::Kind>,
}

impl Requests {
    pub fn ask(&mut self, kind: request::Kind, effects: &mut Vec<Effect>) -> u64 {
        self.last += 1;
        self.unanswered.insert(self.last, kind.clone());
        effects.push(self.send(self.last, kind));
        self.last
    }

    pub fn ask_again(&self, effects: &mut Vec<Effect>) {
        effects
            .extend(self.unanswered.iter().map(|(number, kind)| self.send(*number, kind.clone())));
    }

    /// Takes in an answer. A repeated one is dropped.
    pub fn receive(&mut self, answer: pb::Answer, effects: &mut Vec<Effect>) {
        if self.unanswered.remove(&answer.number).is_some() {
            effects.push(Effect::Answered(answer));
        }
    }

    fn send(&self, number: u64, kind: request::Kind) -> Effect {
        let settled_below = self.unanswered.keys().next().copied().unwrap_or(number);
        Effect::Send(news::Kind::Request(pb::Request { number, settled_below, kind: Some(kind) }))
    }
}
