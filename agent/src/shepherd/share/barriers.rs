//! One world's PMI barriers as this share sees them: what it has offered and must offer again.

use bytes::Bytes;
use mpictl_common::collective::{self, Joiner, TooLarge};
use mpictl_proto::v1::{self as pb, news};

use super::Effect;

#[derive(Debug)]
pub(super) struct Barriers {
    world: u32,
    /// The whole world is in this share, so the coordinator has no part in its barriers.
    alone: bool,
    /// How many have been released.
    released: u64,
    /// The contribution to the last of those, which another share may still be waiting for.
    last: Option<Bytes>,
    /// The contribution to the one that the ranks are in.
    open: Option<Bytes>,
    joiner: Joiner,
}

impl Barriers {
    pub fn new(world: u32, alone: bool) -> Self {
        Self { world, alone, released: 0, last: None, open: None, joiner: Joiner::default() }
    }

    pub fn contribute(&mut self, data: Bytes, effects: &mut Vec<Effect>) {
        if self.alone {
            effects.push(Effect::ReleaseBarrier { world: self.world, data });
        } else {
            self.offer(self.released + 1, &data, effects);
            self.open = Some(data);
        }
    }

    /// Ignores a chunk of any release but the one that is awaited.
    pub fn receive(
        &mut self,
        chunk: &pb::CollectiveChunk,
        effects: &mut Vec<Effect>,
    ) -> Result<(), TooLarge> {
        if self.open.is_some()
            && chunk.id == Some(self.id(self.released + 1))
            && let Some(data) = self.joiner.push(chunk)?
        {
            self.released += 1;
            self.last = self.open.take();
            effects.push(Effect::ReleaseBarrier { world: self.world, data });
        }
        Ok(())
    }

    pub fn offer_again(&self, effects: &mut Vec<Effect>) {
        for (sequence, kept) in [(self.released, &self.last), (self.released + 1, &self.open)] {
            if let Some(data) = kept {
                self.offer(sequence, data, effects);
            }
        }
    }

    fn offer(&self, sequence: u64, data: &Bytes, effects: &mut Vec<Effect>) {
        let has_release = sequence <= self.released;
        effects.extend(collective::chunks(&self.id(sequence), data).map(|chunk| {
            Effect::Send(news::Kind::Contribution(pb::CollectiveChunk { has_release, ..chunk }))
        }));
    }

    fn id(&self, sequence: u64) -> pb::CollectiveId {
        pb::CollectiveId {
            kind: pb::CollectiveKind::PmiBarrier.into(),
            participants: vec![pb::Participants { world: self.world, ranks: Vec::new() }],
            sequence,
            tag: Bytes::new(),
        }
    }
}
