//! Stores a placed attempt, and takes it up again.

use mpictl_common::ids::NameError;
use mpictl_proto::v1 as pb;

use super::placement::Placement;
use super::requests::Requests;
use super::world::{Spawned, World};
use super::{Attempt, Progress, RequestId};
use crate::cluster::resources::Resources;

impl Attempt {
    pub fn write_to(&self, stored: &mut pb::StoredJob) {
        let spawned = self.worlds.iter().filter_map(|world| world.spawned.as_ref());
        stored.plan = self.worlds.first().map(|world| world.plan.clone());
        stored.shares = self.shares.iter().map(Placement::stored).collect();
        stored.fenced = self.fence.is_some();
        stored.running = self.has_run();
        stored.set_cleared(self.results.cleared);
        stored.spawned = spawned.map(Spawned::stored).collect();
        stored.names = self.requests.stored_names();
        stored.answers = self.requests.stored_answers();
    }

    /// Takes the attempt out of a stored job. `None` if the job was waiting for nodes.
    pub fn restore(stored: &mut pb::StoredJob) -> Result<Option<Self>, NameError> {
        let Some(plan) = stored.plan.take() else { return Ok(None) };
        let shares = stored.shares.iter().map(Placement::restore).collect::<Result<_, _>>()?;
        let mut attempt = Self::with_shares(shares, plan);
        attempt.results.cleared = stored.cleared();
        if stored.running {
            attempt.progress = Progress::Running;
        }
        for spawned in stored.spawned.drain(..).map(Spawned::restore) {
            let plan = spawned.announcement.plan.clone().unwrap_or_default();
            attempt.add_world(World::new(plan, Some(spawned)));
        }
        let open = attempt.worlds.iter().filter_map(|world| world.spawned.as_ref()?.request);
        let (names, answers) = (&mut stored.names, &mut stored.answers);
        attempt.requests = Requests::restore(std::mem::take(names), std::mem::take(answers), open);
        for (number, _) in (0..).zip(&stored.shares).filter(|(_, share)| share.lost) {
            attempt.mark_lost(number);
        }
        Ok(Some(attempt))
    }
}

impl Spawned {
    fn stored(&self) -> pb::StoredWorld {
        let booking = |&(share, booking): &(u32, Resources)| pb::StoredBooking {
            share,
            cores: booking.cores as u32,
            memory_bytes: booking.memory,
            gpus: booking.gpus as u32,
        };
        pb::StoredWorld {
            world: Some(self.announcement.clone()),
            bookings: self.bookings.iter().map(booking).collect(),
            awaited: self.request.map(|request| request.stored(None)),
        }
    }

    fn restore(stored: pb::StoredWorld) -> Self {
        let booking = |stored: pb::StoredBooking| {
            let (cores, gpus) = (stored.cores.into(), stored.gpus.into());
            (stored.share, Resources { cores, memory: stored.memory_bytes, gpus })
        };
        Self {
            announcement: stored.world.unwrap_or_default(),
            bookings: stored.bookings.into_iter().map(booking).collect(),
            request: stored.awaited.map(|awaited| RequestId::restore(awaited).0),
        }
    }
}
