//! Stores a placed attempt, and takes it up again.

use mpictl_common::ids::NameError;
use mpictl_proto::v1 as pb;

use super::placement::Placement;
use super::requests::Requests;
use super::world::{Spawned, World};
use super::{Attempt, Progress, RequestId};
use crate::cluster::resources::Resources;
use crate::cluster::{Part, Time};

impl Attempt {
    /// Fills in the attempt's fields of the job's head.
    pub fn write_to(&self, head: &mut pb::StoredJob) {
        let lost = (0..).zip(&self.shares).filter(|(_, share)| share.is_lost());
        head.lost_shares = lost.map(|(number, _)| number).take(self.tally.lost).collect();
        head.running = self.has_run();
        head.leader.clone_from(&self.leader);
        head.set_cleared(self.results.cleared);
    }

    /// How many worlds and published names the attempt has added to what is stored. It never falls.
    pub fn additions(&self) -> usize {
        self.worlds.len() + self.requests.names_added()
    }

    /// Takes the names of the parts that have changed since the last call.
    pub fn take_changed_parts(&mut self) -> impl Iterator<Item = Part> {
        std::mem::take(&mut self.changed_worlds).into_iter().chain(self.requests.take_changed())
    }

    /// The present value of a part. `None` if the attempt has no such part.
    pub fn part(&self, part: &Part) -> Option<pb::StoredJob> {
        let Part::World(number) = part else { return self.requests.part(part) };
        let world = self.worlds.get(*number as usize)?;
        let shares = self.shares.get(world.added_shares.clone()).unwrap_or_default();
        Some(pb::StoredJob {
            plan: world.spawned.is_none().then(|| world.plan.clone()),
            spawned: world.spawned.iter().map(Spawned::stored).collect(),
            shares: shares.iter().map(Placement::stored).collect(),
            ..Default::default()
        })
    }

    /// Takes the attempt out of a stored job. `None` if the job was waiting for nodes. `outlives_ranks`
    /// says that it goes on without its lost shares.
    pub fn restore(
        stored: &mut pb::StoredJob,
        fence: Option<Time>,
        outlives_ranks: bool,
    ) -> Result<Option<Self>, NameError> {
        let Some(plan) = stored.plan.take() else { return Ok(None) };
        let shares = stored.shares.iter().map(Placement::restore).collect::<Result<_, _>>()?;
        let mut attempt = Self::with_shares(shares, plan);
        attempt.results.cleared = stored.cleared();
        attempt.fence = fence;
        // A running job of version 1 has no leader, and no share is left that needs one.
        attempt.leader = stored.leader.take().or_else(|| stored.running.then(Default::default));
        if stored.running {
            (attempt.progress, attempt.may_have_started) = (Progress::Running, true);
        }
        for spawned in stored.spawned.drain(..).map(Spawned::restore) {
            let plan = spawned.announcement.plan.clone().unwrap_or_default();
            attempt.add_world(World::new(plan, Some(spawned)));
        }
        let open = attempt.worlds.iter().filter_map(|world| world.spawned.as_ref()?.request);
        let (names, answers) = (&mut stored.names, &mut stored.answers);
        attempt.requests = Requests::restore(std::mem::take(names), std::mem::take(answers), open);
        let flagged = (0..).zip(&stored.shares).filter(|(_, share)| share.lost);
        for number in flagged.map(|(number, _)| number).chain(stored.lost_shares.drain(..)) {
            if outlives_ranks {
                attempt.presume_dead(number);
            }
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
