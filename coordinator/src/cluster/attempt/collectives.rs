//! Completes barriers, fences and other collectives that span nodes. Each share sends one
//! contribution, and the result is all of them joined. The protocol calls that result a release.
//! A share whose participants are all dead is *excused*: it is not waited for, and is sent nothing.
//!
//! Nothing here is stored. After a restart it is rebuilt from what the shepherds offer again.

use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, BTreeSet};

use mpictl_common::collective::{MAX_BYTES, TooLarge};
use mpictl_common::plan;
use mpictl_proto::v1 as pb;
use prost::Message;

use super::barrier_data::{BarrierData, Contribution};

/// The most distinct sets of participants in one attempt. More fail the job.
const MAX_SERIES: usize = 65_536;
/// The most collectives of one series that may be incomplete. Shepherds keep two contributions each
/// and are at most one apart, so three can be open in a healthy job.
const MAX_OPEN: usize = 8;
/// What a series costs in memory for each of its shares.
const MEMBER_OVERHEAD: usize = 16;

#[derive(Debug, thiserror::Error)]
pub enum CollectiveError {
    #[error(transparent)]
    TooLarge(#[from] TooLarge),
    #[error("the job used more than {MAX_SERIES} different groups of ranks in barriers")]
    TooMany,
    #[error("a node joined a barrier that it has no part in")]
    Stray,
}

/// A completed collective, and the shares that must be sent its data.
pub struct BarrierResult {
    pub id: pb::CollectiveId,
    pub data: BarrierData,
    pub shares: Vec<u32>,
}

/// All collectives of one attempt.
#[derive(Default)]
pub struct Collectives {
    /// For each share, the chunks of the contribution that it is sending.
    incoming: BTreeMap<u32, Contribution>,
    /// The key is the encoded id without its sequence number.
    series: BTreeMap<Vec<u8>, Series>,
    /// The bytes that `incoming` and `series` hold.
    memory: usize,
    /// The shares that have had a death since collectives were last completed without the dead.
    bereaved: BTreeSet<u32>,
    discarded: bool,
}

/// The collectives of one kind, tag and set of participants. They are numbered in sequence.
struct Series {
    id: pb::CollectiveId,
    /// The shares that are waited for.
    members: BTreeSet<u32>,
    excused: BTreeSet<u32>,
    open: BTreeMap<u64, OpenBarrier>,
    /// The newest result and its number. It is kept for a share whose link broke before it arrived.
    newest_result: (u64, BarrierData),
}

#[derive(Default)]
struct OpenBarrier {
    parts: BTreeMap<u32, Part>,
    bytes: usize,
}

struct Part {
    data: Contribution,
    has_release: bool,
}

impl Collectives {
    pub fn memory(&self) -> usize {
        self.memory
    }

    /// Drops all data, and ignores every later chunk.
    pub fn discard(&mut self) {
        *self = Self { discarded: true, ..Self::default() };
    }

    /// Takes in one chunk of a share's contribution. Returns a result if one is now due.
    pub fn contribute<'a>(
        &mut self,
        share: u32,
        chunk: &pb::CollectiveChunk,
        plan_of: impl Fn(u32) -> Option<&'a pb::WorldPlan>,
        is_excused: impl Fn(u32, &pb::CollectiveId) -> bool,
    ) -> Result<Option<BarrierResult>, CollectiveError> {
        if self.discarded {
            return Ok(None);
        }
        let incoming = self.incoming.entry(share).or_default();
        let before = incoming.memory();
        let whole = incoming.push(chunk);
        self.memory = self.memory + incoming.memory() - before;
        let Some(data) = whole? else { return Ok(None) };

        let id = chunk.id.clone().unwrap_or_default();
        let known = self.series.len();
        let series = match self
            .series
            .entry(pb::CollectiveId { sequence: 0, ..id.clone() }.encode_to_vec())
        {
            Entry::Occupied(series) => series.into_mut(),
            Entry::Vacant(_) if known >= MAX_SERIES => return Err(CollectiveError::TooMany),
            Entry::Vacant(slot) => {
                let members = members(&id, plan_of).ok_or(CollectiveError::Stray)?;
                self.memory += slot.key().len() * 2 + members.len() * MEMBER_OVERHEAD;
                let (excused, members) = members.into_iter().partition(|it| is_excused(*it, &id));
                let (open, newest_result) = Default::default();
                slot.insert(Series { id: id.clone(), members, excused, open, newest_result })
            }
        };
        let before = series.data_bytes();
        let receivers =
            series.add(id.sequence, share, Part { data, has_release: chunk.has_release });
        self.memory = self.memory + series.data_bytes() - before;
        Ok(receivers?.map(|shares| series.result_for(shares)))
    }

    /// Notes that a rank of this share has died.
    pub fn reconsider(&mut self, share: u32) {
        self.bereaved.insert(share);
    }

    /// Stops waiting for the shares that are now excused, and returns the results that this completes.
    pub fn excuse(
        &mut self,
        is_excused: impl Fn(u32, &pb::CollectiveId) -> bool,
    ) -> Vec<BarrierResult> {
        let (bereaved, mut results) = (std::mem::take(&mut self.bereaved), Vec::new());
        for series in self.series.values_mut().take_while(|_| !bereaved.is_empty()) {
            for share in bereaved.iter().filter(|share| is_excused(**share, &series.id)) {
                series.excused.extend(series.members.take(share));
            }
            let before = series.data_bytes();
            for sequence in series.open.keys().copied().collect::<Vec<_>>() {
                results.extend(series.complete(sequence).map(|shares| series.result_for(shares)));
            }
            self.memory = self.memory + series.data_bytes() - before;
        }
        results
    }
}

impl Series {
    /// The size of its newest result and of its incomplete collectives.
    fn data_bytes(&self) -> usize {
        self.newest_result.1.bytes + self.open.values().map(|it| it.bytes).sum::<usize>()
    }

    /// Takes in a whole contribution. Returns the shares that must now be sent the newest result.
    fn add(
        &mut self,
        sequence: u64,
        share: u32,
        part: Part,
    ) -> Result<Option<Vec<u32>>, CollectiveError> {
        if self.excused.contains(&share) {
            return Ok(None);
        }
        if !self.members.contains(&share) || self.open.len() > MAX_OPEN {
            return Err(CollectiveError::Stray);
        }
        if sequence <= self.newest_result.0 {
            return Ok((sequence == self.newest_result.0 && !part.has_release).then(|| vec![share]));
        }
        let barrier = self.open.entry(sequence).or_default();
        barrier.bytes += part.data.bytes;
        barrier.bytes -=
            barrier.parts.insert(share, part).map_or(0, |repeated| repeated.data.bytes);
        if barrier.bytes > MAX_BYTES {
            return Err(TooLarge.into());
        }
        Ok(self.complete(sequence))
    }

    /// Makes a collective the newest result if every member has contributed, and returns who lacks it.
    fn complete(&mut self, sequence: u64) -> Option<Vec<u32>> {
        let barrier = self.open.get_mut(&sequence)?;
        if barrier.parts.len() < self.members.len()
            || !self.members.iter().all(|share| barrier.parts.contains_key(share))
        {
            return None;
        }
        let receivers = barrier
            .parts
            .iter()
            .filter(|(share, part)| !part.has_release && self.members.contains(share))
            .map(|(share, _)| *share)
            .collect();
        let parts = std::mem::take(&mut barrier.parts).into_values();
        self.newest_result = (sequence, BarrierData::new(parts.map(|part| part.data)));
        self.open.retain(|open, _| *open > sequence);
        Some(receivers)
    }

    fn result_for(&self, shares: Vec<u32>) -> BarrierResult {
        let (sequence, data) = self.newest_result.clone();
        BarrierResult { id: pb::CollectiveId { sequence, ..self.id.clone() }, data, shares }
    }
}

/// The shares that hold the participants. `None` if the id names a world that does not exist.
fn members<'a>(
    id: &pb::CollectiveId,
    plan_of: impl Fn(u32) -> Option<&'a pb::WorldPlan>,
) -> Option<BTreeSet<u32>> {
    let mut members = BTreeSet::new();
    for pb::Participants { world, ranks } in &id.participants {
        members.extend(plan::shares_of(plan_of(*world)?, ranks));
    }
    Some(members)
}
