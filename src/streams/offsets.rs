//! Records how far each stream has been received, so that output which is sent again is not printed
//! again.

use std::collections::HashMap;

use bytes::Buf;
use mpictl_proto::v1 as pb;

use super::merge::{Chunk, RankStream, Source};
use crate::console::prefixed;

const UNKNOWN_STREAM: &str = "output of an UNKNOWN stream is not shown; upgrade mpictl to see it";

/// The number of bytes received of each stream.
#[derive(Default)]
pub struct Offsets {
    member: Option<u32>,
    received: HashMap<RankStream, u64>,
    reported_unknown_stream: bool,
}

impl Offsets {
    /// Makes an empty record with room for this many ranks.
    pub fn for_ranks(ranks: u32) -> Self {
        Self { received: HashMap::with_capacity(ranks as usize), ..Self::default() }
    }

    /// Makes an empty record for the member of an array that has this index.
    pub fn for_member(index: u32) -> Self {
        Self { member: Some(index), ..Self::default() }
    }

    /// Records a piece, and returns the part of it that is new.
    ///
    /// A piece of a stream that this release does not know is dropped, so that it cannot be taken
    /// for stdout. The first such piece gives a notice instead.
    pub fn admit(&mut self, attempt: u32, piece: pb::Piece) -> Option<Chunk> {
        let Ok(kind) = pb::StreamKind::try_from(piece.stream) else {
            let first = !std::mem::replace(&mut self.reported_unknown_stream, true);
            return first.then(|| Chunk::notice(prefixed(UNKNOWN_STREAM)));
        };
        let stream =
            RankStream { member: self.member, attempt, process: piece.process.into(), kind };
        let pb::Piece { offset, mut data, closed, .. } = piece;
        let received = self.received.entry(stream).or_default();
        let repeated = received.saturating_sub(offset).min(data.len() as u64);
        *received = offset.saturating_add(data.len() as u64).max(*received);
        data.advance(repeated as usize);
        Some(Chunk::new(Source::Rank(stream), data, closed))
    }

    /// Returns where each stream should resume after a break.
    pub fn positions(&self) -> Vec<pb::Position> {
        let position = |(stream, offset): (&RankStream, &u64)| pb::Position {
            attempt: stream.attempt,
            process: Some(stream.process.into()),
            stream: stream.kind.into(),
            offset: *offset,
        };
        self.received.iter().map(position).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_unknown_stream_is_reported_once_and_leaves_stdout_alone() {
        let mut offsets = Offsets::default();
        let mut admit = |stream: i32, data: &'static str| {
            let piece = pb::Piece { stream, data: data.into(), ..Default::default() };
            offsets.admit(1, piece).map(|chunk| (chunk.source == Source::Launcher, chunk.data))
        };
        let notice = format!("mpictl: {UNKNOWN_STREAM}\n");
        assert_eq!(admit(1000, "other"), Some((true, notice.into())));
        assert_eq!(admit(1000, "more"), None);
        assert_eq!(admit(pb::StreamKind::Stdout.into(), "out"), Some((false, "out".into())));
    }
}
