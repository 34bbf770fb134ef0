//! Turns the PMIx sidecar's messages into events and requests for the rank set.

use std::mem;

use mpictl_common::ids::ProcessId;
use mpictl_common::verdict;
use mpictl_pmi::SpawnCommand;
use mpictl_proto::v1::from_sidecar::Message as FromSidecar;
use mpictl_proto::v1::{self as pb, news, request, to_sidecar};

use super::{Driver, Requester};
use crate::environment::path;
use crate::rank_set::{Effect, Event, RankEvent};
use crate::shepherd::pmi_requests;

impl Driver {
    /// Lets the PMIx proxy do its pending work, and handles what the sidecar has sent.
    pub(super) fn serve_pmix(&mut self) {
        self.pmix.serve(self.rank_set.live_pids());
        self.take_sidecar_messages();
    }

    pub(super) fn send_to_sidecar(&mut self, message: to_sidecar::Message) {
        self.pmix.send(message);
        self.take_sidecar_messages();
    }

    /// Asks for the data that a local process has posted, on behalf of another share.
    pub(super) fn fetch(&mut self, process: ProcessId) {
        self.pmix.fetch(process);
        if self.rank_set.has_ended() {
            self.pmix.stop();
        }
        self.take_sidecar_messages();
    }

    pub(super) fn stop_pmix(&mut self) {
        // The next sidecar numbers its requests from 1 again.
        self.requesters.retain(|_, requester| !matches!(requester, Requester::Sidecar(_)));
        self.pmix.stop();
        self.take_sidecar_messages();
    }

    fn take_sidecar_messages(&mut self) {
        for message in mem::take(&mut self.pmix.messages) {
            self.handle_sidecar_message(message);
        }
    }

    /// Handles one message. Returns `None`, and does nothing, if the message is incomplete or is
    /// about a process that has no slot here.
    fn handle_sidecar_message(&mut self, message: FromSidecar) -> Option<()> {
        let slot_of = |process: Option<pb::Process>| self.launcher.slot_of(process.into());
        match message {
            FromSidecar::Ready(_) => {}
            FromSidecar::Failure(cause) => self
                .handle(Event::Failed(verdict::internal(format!("node {}: {cause}", self.node)))),
            FromSidecar::Connected(process) => {
                self.handle(Event::Rank(slot_of(Some(process))?, RankEvent::Joined))
            }
            FromSidecar::Finalized(process) => {
                self.handle(Event::Rank(slot_of(Some(process))?, RankEvent::Finalized))
            }
            FromSidecar::Aborted(abort) => self.aborts.push((slot_of(abort.process)?, abort.code)),
            FromSidecar::Log(pb::PmixLog { process, text, number }) => {
                match process {
                    Some(process) => self.output.add_to_stderr(process.into(), &text),
                    None if text.is_empty() => {}
                    None => {
                        let text = String::from_utf8_lossy(&text);
                        let words: Vec<_> = text
                            .split_whitespace()
                            .filter(|word| !word.starts_with("---"))
                            .collect();
                        self.handle(Event::Notice(format!(
                            "node {}: PMIx says: {}",
                            self.node,
                            words.join(" ")
                        )));
                    }
                }
                self.send_to_sidecar(to_sidecar::Message::Answer(pb::Answer {
                    number,
                    result: None,
                }));
            }
            FromSidecar::Contribution(collective) => self.handle(Event::Collective(collective)),
            FromSidecar::Fetched(fetched) => {
                self.effects.push(Effect::Send(news::Kind::Fetched(fetched)))
            }
            FromSidecar::Event(event) => self.effects.push(Effect::Send(news::Kind::Event(event))),
            FromSidecar::Request(request) => self.ask_for_sidecar(request.number, request.kind?),
            FromSidecar::Spawn(spawn) => {
                let slot = slot_of(spawn.parent)?;
                let (apps, hosts) = spawn
                    .commands
                    .into_iter()
                    .map(|command| self.spawned_app(slot, command))
                    .unzip();
                let request = pb::Spawn { parent: spawn.parent, apps, hosts, preput: Vec::new() };
                self.ask_for_sidecar(spawn.number, request::Kind::Spawn(request));
            }
        }
        Some(())
    }

    fn ask_for_sidecar(&mut self, number: u64, request: request::Kind) {
        self.requesters
            .insert(self.rank_set.ask(request, &mut self.effects), Requester::Sidecar(number));
    }

    /// Builds one program of a PMIx spawn, and the list of hosts for it. `parent` is a slot.
    fn spawned_app(&self, parent: usize, command: pb::PmixCommand) -> (pb::App, pb::HostList) {
        let pb::App { argv, ranks, working_dir, env, .. } = command.app.unwrap_or_default();
        let mut info = vec![("host".into(), command.hosts)];
        // Open MPI always names the parent's directory, but each node has a job directory of its
        // own.
        let job_dir = self.job_dir.as_ref().and_then(|dir| dir.canonicalize().ok());
        if path(&working_dir) != job_dir.as_deref() {
            info.push(("wdir".into(), working_dir));
        }
        let mut argv = argv.into_iter();
        let command = SpawnCommand {
            program: argv.next().unwrap_or_default(),
            args: argv.collect(),
            ranks,
            info,
        };
        let (mut app, hosts) =
            pmi_requests::spawned_app(command, self.launcher.requesting_rank(parent));
        // Open MPI also hands down its settings. Drop those that we gave the parent, since each
        // node chooses them again.
        app.env.extend(
            env.into_iter().filter(|variable| !self.launcher.was_started_with(parent, variable)),
        );
        (app, hosts)
    }
}
