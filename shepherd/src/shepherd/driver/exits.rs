//! Reaps the shepherd's children, and tells the rank set how its ranks ended.

use std::{io, mem};

use mpictl_proto::v1::news;

use super::Driver;
use crate::rank_set::{Effect, Event, RankEvent};
use crate::spawn;

impl Driver {
    /// Reaps every child that has ended, and reports the ranks' exits and aborts. The order decides
    /// the verdict. A rank's abort comes before its own exit. It comes after the exits of other
    /// ranks, because MPI libraries abort when they find a peer dead.
    pub(super) fn collect_exits(&mut self) -> io::Result<()> {
        let mut exits = Vec::new();
        let reaped = self.own_process.reap()?;
        reaped.iter().for_each(|(pid, _)| self.lease_guard.reaped(*pid));
        self.abandon_if_overdue()?;
        for (pid, mut exit) in reaped {
            self.pmi.topology.reaped(pid);
            let slot = self.rank_set.slot_of(pid);
            let out_of_memory = self.launcher.limits.reaped(pid, slot, &mut exit);
            let Some(slot) = slot else {
                self.pmix.reaped(pid, exit.ending);
                self.commands.reaped(pid);
                self.effects
                    .extend(self.tracer.reaped(pid).map(news::Kind::Traced).map(Effect::Send));
                continue;
            };
            exits.extend(out_of_memory.map(|event| (slot, event)));
            if exit.ending != spawn::Ending::Code(0) {
                self.shared_memory.note_failure();
            }
            self.pmi.drain(slot)?;
            if let Some((_, input)) = self.input.as_mut().filter(|(reader, _)| *reader == slot) {
                input.close();
            }
            exits.push((slot, RankEvent::Exited(exit)));
        }
        if self.own_process.terminated {
            self.handle(Event::Abandon("its shepherd was sent SIGTERM".into()));
        }
        self.take_pmi_events();
        self.serve_pmix();
        let aborts = mem::take(&mut self.aborts);
        let (own, others): (Vec<_>, Vec<_>) =
            exits.into_iter().partition(|(slot, _)| aborts.iter().any(|abort| abort.0 == *slot));
        let aborts = aborts.into_iter().map(|(slot, code)| (slot, RankEvent::Aborted { code }));
        for (slot, event) in others.into_iter().chain(aborts).chain(own) {
            self.handle(Event::Rank(slot, event));
        }
        Ok(())
    }
}
