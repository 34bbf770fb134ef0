//! Tracks what this share has offered to collectives, and must offer again. Collectives with the
//! same kind, participants and tag form a series, which is named by an id with no sequence number.

use std::collections::{BTreeMap, VecDeque};

use bytes::Bytes;
use mpictl_common::collective::{self, Joiner, TooLarge};
use mpictl_common::plan;
use mpictl_proto::v1::{self as pb, CollectiveKind, news};
use prost::Message;

use super::Effect;

#[derive(Debug)]
pub(super) struct Barriers {
    share: u32,
    plans: BTreeMap<u32, pb::WorldPlan>,
    /// The series that reach beyond this share, by encoded name. The coordinator limits their number.
    series: BTreeMap<Vec<u8>, Series>,
}

#[derive(Debug, Default)]
struct Series {
    name: pb::CollectiveId,
    /// How many have been released.
    released: u64,
    /// The contribution to the last of those, which another share may still be waiting for.
    last: Option<Bytes>,
    /// The contributions to those that ranks are in. Only the first is on offer.
    open: VecDeque<Bytes>,
    joiner: Joiner,
}

/// The series of a world's PMI barriers.
pub(super) fn of_world(world: u32) -> pb::CollectiveId {
    pb::CollectiveId {
        kind: CollectiveKind::PmiBarrier.into(),
        participants: vec![pb::Participants { world, ranks: Vec::new() }],
        ..Default::default()
    }
}

impl Barriers {
    pub fn new(share: u32) -> Self {
        Self { share, plans: BTreeMap::new(), series: BTreeMap::new() }
    }

    pub fn add_world(&mut self, plan: &pb::WorldPlan) {
        self.plans.insert(plan.world, plan.clone());
    }

    pub fn contribute(&mut self, name: pb::CollectiveId, data: Bytes, effects: &mut Vec<Effect>) {
        let key = name.encode_to_vec();
        if !self.series.contains_key(&key) && self.is_alone(&name) {
            return effects.push(release(name, data));
        }
        let series = self.series.entry(key).or_insert_with(|| Series { name, ..Series::default() });
        series.open.push_back(data);
        if series.open.len() == 1 {
            series.offer_open(effects);
        }
    }

    /// Takes in a chunk of a release. A chunk of one that is not awaited is ignored.
    pub fn receive(
        &mut self,
        chunk: &pb::CollectiveChunk,
        effects: &mut Vec<Effect>,
    ) -> Result<(), TooLarge> {
        let Some(id) = &chunk.id else { return Ok(()) };
        let name = pb::CollectiveId { sequence: 0, ..id.clone() };
        if let Some(series) = self.series.get_mut(&name.encode_to_vec())
            && !series.open.is_empty()
            && id.sequence == series.released + 1
            && let Some(data) = series.joiner.push(chunk)?
        {
            series.released += 1;
            series.last = series.open.pop_front();
            effects.push(release(name, data));
            series.offer_open(effects);
        }
        Ok(())
    }

    pub fn offer_again(&self, effects: &mut Vec<Effect>) {
        for series in self.series.values() {
            series.last.iter().for_each(|data| series.offer(series.released, data, effects));
            series.offer_open(effects);
        }
    }

    /// Whether every participant is in this share, so that the coordinator has no part.
    fn is_alone(&self, name: &pb::CollectiveId) -> bool {
        name.participants.iter().all(|participants| {
            self.plans.get(&participants.world).is_some_and(|plan| {
                plan::shares_of(plan, &participants.ranks).all(|share| share == self.share)
            })
        })
    }
}

impl Series {
    fn offer_open(&self, effects: &mut Vec<Effect>) {
        if let Some(data) = self.open.front() {
            self.offer(self.released + 1, data, effects);
        }
    }

    fn offer(&self, sequence: u64, data: &Bytes, effects: &mut Vec<Effect>) {
        let has_release = sequence <= self.released;
        let id = pb::CollectiveId { sequence, ..self.name.clone() };
        effects.extend(collective::chunks(&id, data).map(|chunk| {
            Effect::Send(news::Kind::Contribution(pb::CollectiveChunk { has_release, ..chunk }))
        }));
    }
}

fn release(name: pb::CollectiveId, data: Bytes) -> Effect {
    match (name.kind(), &name.participants[..]) {
        (CollectiveKind::PmiBarrier, [all]) => Effect::ReleaseBarrier { world: all.world, data },
        _ => Effect::ReleaseCollective(pb::Collective { id: Some(name), data }),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn fence(ranks: &[u32]) -> pb::CollectiveId {
        let participants = vec![pb::Participants { world: 0, ranks: ranks.to_vec() }];
        let kind = CollectiveKind::PmixFence.into();
        pb::CollectiveId { kind, participants, ..Default::default() }
    }

    fn offers(effects: &mut Vec<Effect>) -> Vec<(u64, Bytes, bool)> {
        let offer = |effect| match effect {
            Effect::Send(news::Kind::Contribution(chunk)) => {
                (chunk.id.unwrap().sequence, chunk.data, chunk.has_release)
            }
            other => panic!("{other:?}"),
        };
        effects.drain(..).map(offer).collect()
    }

    #[test]
    fn a_series_offers_one_at_a_time_and_local_ones_never() {
        let (mut barriers, mut effects) = (Barriers::new(0), Vec::new());
        barriers.add_world(&plan::from_runs(0, [(0, 2), (1, 2)]));
        barriers.contribute(fence(&[0, 1]), "local".into(), &mut effects);
        assert_eq!(effects.pop(), Some(release(fence(&[0, 1]), "local".into())));

        for data in ["a", "b"] {
            barriers.contribute(fence(&[1, 2]), data.into(), &mut effects);
        }
        assert_eq!(offers(&mut effects), [(1, "a".into(), false)]);
        for name in [fence(&[]), fence(&[1, 2]), fence(&[1, 2])] {
            let id = pb::CollectiveId { sequence: 1, ..name };
            let chunk = collective::chunks(&id, &"ax".into()).next().unwrap();
            barriers.receive(&chunk, &mut effects).unwrap();
        }
        assert_eq!(effects.remove(0), release(fence(&[1, 2]), "ax".into()));
        assert_eq!(offers(&mut effects), [(2, "b".into(), false)]);
        barriers.offer_again(&mut effects);
        assert_eq!(offers(&mut effects), [(1, "a".into(), true), (2, "b".into(), false)]);
    }
}
