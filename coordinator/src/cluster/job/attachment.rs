//! Detaches a job from its client, and gives it to a new one.
//!
//! ```text
//! attached --`mpictl detach`--> detached
//! attached --silent for the node timeout, under `--on-disconnect detach`--> disconnected
//! any of these --`mpictl attach`--> attached
//! ```
//!
//! Each move raises the client's number, by which the former client learns that it is one.

use mpictl_common::files::has_scheme;
use mpictl_common::spec::Spec;
use mpictl_proto::v1 as pb;

use super::client::ClientState;
use super::{Job, Phase};
use crate::cluster::failure::Fault;
use crate::cluster::{ClientChange, Context, Effect, Time};

/// Which client a job has, if any.
pub(super) struct Attachment {
    decided: pb::JobClient,
    /// What clients and the job's streams have been told. It follows `decided` once that is stored.
    shown: pb::JobClient,
}

impl Attachment {
    /// Starts from the job's specification, or from what was stored after a change.
    pub fn new(spec: &Spec, stored: Option<pb::JobClient>) -> Self {
        let pb::JobSpec { detached, detach_on_disconnect, .. } = *spec.message();
        let state = if detached { pb::ClientState::Detached } else { pb::ClientState::Attached };
        let first = pb::JobClient { number: 0, state: state.into(), detach_on_disconnect };
        Self { decided: stored.unwrap_or(first), shown: first }
    }

    pub fn is_attached(&self) -> bool {
        self.decided.state() == pb::ClientState::Attached
    }

    pub fn number(&self) -> u32 {
        self.decided.number
    }

    pub fn shown(&self) -> pb::JobClient {
        self.shown
    }

    /// What to store. `None` while the specification says it all.
    pub fn stored(&self) -> Option<pb::JobClient> {
        (self.decided.number > 0).then_some(self.decided)
    }
}

impl Job {
    /// The number of the job's present or last client.
    pub fn client_number(&self) -> u32 {
        self.attachment.number()
    }

    /// A result that only the submitting `run` can write, which therefore must stay.
    pub fn output_for_submitter(&self) -> Option<&str> {
        let outputs = self.spec.message().files.iter().flat_map(|files| &files.outputs);
        outputs.map(|output| output.uri.as_str()).find(|uri| !has_scheme(uri))
    }

    /// Applies a user's request. A job that has left its nodes, or that needs its submitter, is not changed.
    pub fn change_client(&mut self, change: ClientChange, now: Time) {
        if matches!(self.phase, Phase::Ended(_)) || self.output_for_submitter().is_some() {
            return;
        }
        match change {
            ClientChange::Detach { client } => {
                if self.attachment.is_attached()
                    && client.is_none_or(|it| it == self.client_number())
                {
                    self.replace_client(pb::ClientState::Detached, false, now);
                }
            }
            ClientChange::TakeOver { detach_on_disconnect } => {
                self.replace_client(pb::ClientState::Attached, detach_on_disconnect, now);
            }
        }
    }

    /// Acts on a client that has been silent for the node timeout.
    pub(super) fn lose_client(&mut self, context: &mut Context) {
        if self.attachment.decided.detach_on_disconnect {
            return self.replace_client(pb::ClientState::Disconnected, false, context.now);
        }
        self.judge(Fault::ClientLost(context.settings.timeouts.node));
        self.client.give_up();
        context.effects.push(Effect::Detach(self.id));
    }

    /// Tells the job's streams and watchers of a change of client.
    pub(super) fn show_client(&mut self, context: &mut Context) {
        let Attachment { decided, shown } = &mut self.attachment;
        if std::mem::replace(shown, *decided) != *decided {
            context.effects.push(Effect::ClientChanged(self.id, *decided));
        }
    }

    /// Gives a member the client that its array has stored.
    pub(super) fn share_client(&mut self, client: pb::JobClient, context: &mut Context) {
        self.attachment.decided = client;
        self.show_client(context);
    }

    /// Raises the client's number. Ranks that the former client had suspended go on.
    fn replace_client(&mut self, state: pb::ClientState, detach_on_disconnect: bool, now: Time) {
        let number = self.client_number().saturating_add(1);
        self.attachment.decided =
            pb::JobClient { number, state: state.into(), detach_on_disconnect };
        self.client = ClientState::new(false, now);
    }
}
