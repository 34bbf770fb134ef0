//! What the PMIx sidecar says, as events and requests of the share.

use std::mem;

use mpictl_common::ids::ProcessId;
use mpictl_common::verdict;
use mpictl_pmi::SpawnCommand;
use mpictl_proto::v1::from_sidecar::Message as Said;
use mpictl_proto::v1::{self as pb, news, request, to_sidecar};

use super::{Asker, Driver};
use crate::environment::path;
use crate::rank_set::{Effect, Event, RankEvent};
use crate::requests;

impl Driver {
    pub(super) fn serve_pmix(&mut self) {
        self.pmix.serve(self.share.live_pids());
        self.take_pmix_news();
    }

    pub(super) fn tell_sidecar(&mut self, message: to_sidecar::Message) {
        self.pmix.tell(message);
        self.take_pmix_news();
    }

    pub(super) fn fetch(&mut self, process: ProcessId) {
        self.pmix.fetch(process);
        if self.share.has_ended() {
            self.pmix.stop();
        }
        self.take_pmix_news();
    }

    pub(super) fn stop_pmix(&mut self) {
        // The next sidecar numbers its requests from 1 again.
        self.asked.retain(|_, asker| !matches!(asker, Asker::Sidecar(_)));
        self.pmix.stop();
        self.take_pmix_news();
    }

    fn take_pmix_news(&mut self) {
        for said in mem::take(&mut self.pmix.said) {
            self.hear_sidecar(said);
        }
    }

    /// Ignores what is about a process of no slot here.
    fn hear_sidecar(&mut self, said: Said) -> Option<()> {
        let slot_of = |process: Option<pb::Process>| self.launcher.slot_of(process.into());
        match said {
            Said::Ready(_) => {}
            Said::Failure(cause) => self
                .handle(Event::Failed(verdict::internal(format!("node {}: {cause}", self.node)))),
            Said::Connected(process) => {
                self.handle(Event::Rank(slot_of(Some(process))?, RankEvent::Joined))
            }
            Said::Finalized(process) => {
                self.handle(Event::Rank(slot_of(Some(process))?, RankEvent::Finalized))
            }
            Said::Aborted(abort) => self.aborts.push((slot_of(abort.process)?, abort.code)),
            Said::Log(pb::PmixLog { process, text, number }) => {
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
                self.tell_sidecar(to_sidecar::Message::Answer(pb::Answer { number, result: None }));
            }
            Said::Contribution(collective) => self.handle(Event::Collective(collective)),
            Said::Fetched(fetched) => self.effects.push(Effect::Send(news::Kind::Fetched(fetched))),
            Said::Request(request) => self.ask_for_sidecar(request.number, request.kind?),
            Said::Spawn(spawn) => {
                let slot = slot_of(spawn.parent)?;
                let (apps, hosts) =
                    spawn.commands.into_iter().map(|command| self.child(slot, command)).unzip();
                let request = pb::Spawn { parent: spawn.parent, apps, hosts, preput: Vec::new() };
                self.ask_for_sidecar(spawn.number, request::Kind::Spawn(request));
            }
        }
        Some(())
    }

    fn ask_for_sidecar(&mut self, number: u64, request: request::Kind) {
        self.asked.insert(self.share.ask(request, &mut self.effects), Asker::Sidecar(number));
    }

    fn child(&self, parent: usize, command: pb::PmixCommand) -> (pb::App, pb::HostList) {
        let pb::App { argv, ranks, working_dir, env } = command.app.unwrap_or_default();
        let mut info = vec![("host".into(), command.hosts)];
        // Open MPI always names the parent's directory, but each node has a job directory of its own.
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
        let (mut app, hosts) = requests::child(command, self.launcher.parent(parent));
        // It hands down its settings too. Those that came from us are for each node to choose again.
        app.env.extend(env.into_iter().filter(|variable| !self.launcher.gave(parent, variable)));
        (app, hosts)
    }
}
