//! How far each stream has been received, so that what is sent again is not printed again.

use std::collections::HashMap;

use bytes::Buf;
use mpictl_proto::v1 as pb;

use super::weave::{Chunk, RankStream, Source};

#[derive(Default)]
pub struct Offsets(HashMap<RankStream, u64>);

impl Offsets {
    pub fn for_ranks(ranks: u32) -> Self {
        Self(HashMap::with_capacity(ranks as usize))
    }

    /// The part of a piece that is new.
    pub fn admit(&mut self, attempt: u32, piece: pb::Piece) -> Chunk {
        let stream = RankStream { attempt, process: piece.process.into(), kind: piece.stream() };
        let pb::Piece { offset, mut data, closed, .. } = piece;
        let received = self.0.entry(stream).or_default();
        let repeated = received.saturating_sub(offset).min(data.len() as u64);
        *received = offset.saturating_add(data.len() as u64).max(*received);
        data.advance(repeated as usize);
        Chunk::new(Source::Rank(stream), data, closed)
    }

    pub fn positions(&self) -> Vec<pb::Position> {
        let position = |(stream, offset): (&RankStream, &u64)| pb::Position {
            attempt: stream.attempt,
            process: Some(stream.process.into()),
            stream: stream.kind.into(),
            offset: *offset,
        };
        self.0.iter().map(position).collect()
    }
}
