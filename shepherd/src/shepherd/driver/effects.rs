//! Carries out what the rank set has decided.

use std::{io, mem};

use mpictl_common::signal::Signal;
use mpictl_proto::v1::{self as pb, to_sidecar};
use mpictl_storage::remove_tree;

use super::{Driver, Requester, descendants};
use crate::rank_set::{Effect, Event};
use crate::shepherd::own_process::now;
use crate::shepherd::pmi_requests;
use crate::shepherd::stager_process::StagerProcess;
use crate::{shared_memory, spawn};

/// The rank set's decision to exit.
pub(super) struct Exit {
    pub abandoned: bool,
}

impl Driver {
    /// Carries out effects until the rank set has no more, or decides to exit.
    pub(super) fn drain_effects(&mut self) -> io::Result<Option<Exit>> {
        loop {
            if self.rank_set.is_ending() {
                self.output.hurry_logs(now());
            }
            if self.output.is_drained() {
                self.handle(Event::Drained);
            }
            if let Some(stager) = &mut self.stager {
                for event in stager.pump(&mut self.agent.files) {
                    self.handle(Event::Files(event));
                }
            }
            self.rank_set.tick(now(), &mut self.effects);
            self.lease_guard.set_end(self.rank_set.lease_end())?;
            if self.effects.is_empty() {
                return Ok(None);
            }
            for effect in mem::take(&mut self.effects) {
                match effect {
                    Effect::Send(news) => self.agent.queue_news(news)?,
                    Effect::Signal(signal) => {
                        self.rank_set.live_pids().for_each(|pid| spawn::signal_group(pid, signal));
                        if signal == Signal::KILL {
                            self.commands.kill();
                        }
                    }
                    Effect::SignalRank(pid, signal) => spawn::signal_group(pid, signal),
                    Effect::Answered(answer) => self.answer(answer)?,
                    Effect::Fetch(process) => self.fetch(process),
                    Effect::ReleaseCollective(release) => {
                        self.send_to_sidecar(to_sidecar::Message::Release(release))
                    }
                    Effect::Deaths(deaths) => self.tell_of_deaths(deaths)?,
                    Effect::RaiseEvent(event) => {
                        self.send_to_sidecar(to_sidecar::Message::Event(event))
                    }
                    Effect::Committer(share) => {
                        if let Some(stager) = &mut self.stager {
                            stager.set_committer(share);
                        }
                    }
                    Effect::Inspect => {
                        self.shared_memory.mark_used_for_removal(descendants);
                        self.note_open_checkpoints();
                    }
                    Effect::ReleaseBarrier { world, data } => {
                        self.finalize_watch.barrier_released();
                        self.pmi.release(world, data)?;
                        self.take_pmi_events();
                    }
                    Effect::Stage(step) => {
                        if let Some(stager) = &mut self.stager {
                            stager.begin(step);
                        }
                    }
                    Effect::SaveLast => {
                        if let (Some(stager), Some(half_written)) =
                            (&mut self.stager, &mut self.half_written)
                        {
                            stager.save_last(half_written.take())?;
                        }
                    }
                    Effect::Salvage(salvage) => {
                        if let Some(stager) = &mut self.stager {
                            stager.salvage(salvage);
                        }
                    }
                    Effect::KeepResults => {
                        if let Some(Err(notice)) =
                            self.stager.as_ref().map(StagerProcess::keep_results)
                        {
                            self.handle(Event::Notice(notice));
                        }
                    }
                    Effect::Sweep => self.sweep()?,
                    Effect::Exit { abandoned } => return Ok(Some(Exit { abandoned })),
                }
            }
        }
    }

    /// Finishes the logs. For an abandoned share it also removes what the agent would have, and the
    /// agent's next start removes whatever this cannot.
    pub(super) fn clean_up(&mut self, abandoned: bool) {
        self.output.write_rest_to_logs();
        if abandoned {
            self.launcher.limits.remove_cgroups();
            if let Some(dir) = &self.job_dir {
                let _ = remove_tree(dir);
            }
        }
    }

    /// Gives the coordinator's answer to the rank or the sidecar that asked.
    fn answer(&mut self, answer: pb::Answer) -> io::Result<()> {
        match self.requesters.remove(&answer.number) {
            Some(Requester::Rank(slot, ticket)) => {
                self.pmi.answer(slot, ticket, pmi_requests::to_pmi(answer, self.id))?;
                self.take_pmi_events();
            }
            Some(Requester::Sidecar(number)) => {
                self.send_to_sidecar(to_sidecar::Message::Answer(pb::Answer { number, ..answer }))
            }
            None => {}
        }
        Ok(())
    }

    fn note_open_checkpoints(&mut self) {
        if let Some(half_written) = &mut self.half_written {
            half_written.inspect();
        }
    }

    /// Kills what the ranks left running, removes their shared memory, and reads their last output.
    fn sweep(&mut self) -> io::Result<()> {
        self.stop_pmix();
        self.note_open_checkpoints();
        let stager = self.stager.as_ref().and_then(StagerProcess::process);
        for pid in self.own_process.kill_descendants(stager)? {
            let notice =
                format!("node {}: process {pid} of the job could not be killed", self.node);
            self.handle(Event::Notice(notice));
        }
        self.commands.swept();
        self.shared_memory.remove(shared_memory::every_process);
        if self.rank_set.ended_unwired()
            && let Some(warning) = self.launcher.unwired_warning()
        {
            self.handle(Event::Unwired(warning));
        }
        if let (Some(first), Some(dir)) = (&self.first_files, &self.job_dir)
            && let Some(file) = first.find_new_file(dir)
        {
            self.handle(Event::Discarding(file));
        }
        self.output.finish();
        self.pump_output()?;
        self.handle(Event::Swept);
        Ok(())
    }
}
