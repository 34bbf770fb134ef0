//! Joining the contributions of an attempt's shares into releases. Nothing here is stored: after a
//! restart it is rebuilt from what the shepherds offer again.

use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, BTreeSet};

use bytes::{Bytes, BytesMut};
use mpictl_common::collective::{Joiner, MAX_BYTES, Packed, TooLarge};
use mpictl_common::plan;
use mpictl_proto::v1 as pb;
use prost::Message;

/// Distinct sets of participants in one attempt.
const MAX_SERIES: usize = 65_536;
/// Shepherds keep two contributions each and are at most one apart, so three can be open.
const MAX_OPEN: usize = 8;

#[derive(Debug, thiserror::Error)]
pub enum CollectiveError {
    #[error(transparent)]
    TooLarge(#[from] TooLarge),
    #[error("the job used more than {MAX_SERIES} different groups of ranks in barriers")]
    TooMany,
    #[error("a node joined a barrier that it has no part in")]
    Stray,
}

pub struct Release {
    pub id: pb::CollectiveId,
    pub data: Packed,
    pub shares: Vec<u32>,
}

#[derive(Default)]
pub struct Collectives {
    joiners: BTreeMap<u32, Joiner>,
    /// By encoded id, less the sequence number.
    series: BTreeMap<Vec<u8>, Series>,
}

struct Series {
    members: BTreeSet<u32>,
    open: BTreeMap<u64, Gathering>,
    /// The newest release, for a share whose link broke before it arrived.
    released: (u64, Packed),
}

#[derive(Default)]
struct Gathering {
    parts: BTreeMap<u32, Part>,
    bytes: usize,
}

struct Part {
    data: Bytes,
    has_release: bool,
}

impl Collectives {
    pub fn contribute<'a>(
        &mut self,
        share: u32,
        chunk: &pb::CollectiveChunk,
        plan_of: impl Fn(u32) -> Option<&'a pb::WorldPlan>,
    ) -> Result<Option<Release>, CollectiveError> {
        let Some(data) = self.joiners.entry(share).or_default().push(chunk)? else {
            return Ok(None);
        };
        let id = chunk.id.clone().unwrap_or_default();
        let known = self.series.len();
        let series =
            match self.series.entry(pb::CollectiveId { sequence: 0, ..id.clone() }.encode_to_vec())
            {
                Entry::Occupied(series) => series.into_mut(),
                Entry::Vacant(_) if known >= MAX_SERIES => return Err(CollectiveError::TooMany),
                Entry::Vacant(slot) => slot.insert(Series {
                    members: members(&id, plan_of).ok_or(CollectiveError::Stray)?,
                    open: BTreeMap::new(),
                    released: (0, Packed::default()),
                }),
            };
        let release =
            series.add(id.sequence, share, Part { data, has_release: chunk.has_release })?;
        Ok(release.map(|shares| Release { id, data: series.released.1.clone(), shares }))
    }
}

impl Series {
    /// Returns the shares that are now owed the newest release, if any are.
    fn add(
        &mut self,
        sequence: u64,
        share: u32,
        part: Part,
    ) -> Result<Option<Vec<u32>>, CollectiveError> {
        if !self.members.contains(&share) || self.open.len() > MAX_OPEN {
            return Err(CollectiveError::Stray);
        }
        if sequence <= self.released.0 {
            return Ok((sequence == self.released.0 && !part.has_release).then(|| vec![share]));
        }
        let gathering = self.open.entry(sequence).or_default();
        gathering.bytes += part.data.len();
        gathering.bytes -=
            gathering.parts.insert(share, part).map_or(0, |repeated| repeated.data.len());
        if gathering.bytes > MAX_BYTES {
            return Err(TooLarge.into());
        }
        if gathering.parts.len() < self.members.len() {
            return Ok(None);
        }
        let mut data = BytesMut::with_capacity(gathering.bytes);
        gathering.parts.values().for_each(|part| data.extend_from_slice(&part.data));
        let owed = gathering
            .parts
            .iter()
            .filter(|(_, part)| !part.has_release)
            .map(|(share, _)| *share)
            .collect();
        self.released = (sequence, Packed::new(data.freeze(), self.members.len()));
        self.open.retain(|open, _| *open > sequence);
        Ok(Some(owed))
    }
}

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
