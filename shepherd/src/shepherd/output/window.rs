//! Gathers pieces into batches, and keeps them until they are delivered. It does no I/O.

use std::collections::VecDeque;
use std::mem;

use bytes::BytesMut;
use mpictl_common::output::MAX_BATCH_BYTES;
use mpictl_proto::v1 as pb;

use super::lines::MAX_LINE_BYTES;

/// The cost of each piece besides its data, so that a flood of tiny pieces is bounded too.
const PIECE_OVERHEAD: usize = 128;

/// The size from which pieces may be merged. Pieces this large come from a full buffer, so their
/// order among ranks means nothing.
const BULK_BYTES: usize = 2 << 10;
/// How many recent pieces are searched for one that a new piece continues.
const MERGED_STREAMS: usize = 64;

/// The output that has been read and not yet acknowledged.
#[derive(Debug, Default)]
pub struct SendWindow {
    limit: usize,
    /// The cost of everything held, sealed or not.
    held: usize,
    /// The pieces of the next batch.
    gathering: Vec<pb::Piece>,
    gathered: usize,
    /// The finished batches, oldest first, each with its cost.
    sealed: VecDeque<(pb::Batch, usize)>,
    /// The newest batch's sequence number.
    sequence: u64,
    /// The sequence number of the newest batch that the present connection has been given.
    sent: u64,
}

impl SendWindow {
    pub fn new(limit: usize) -> Self {
        Self { limit, ..Self::default() }
    }

    /// Whether a piece of this size fits. An empty window takes any one piece, or a line longer
    /// than the limit could never be sent.
    pub fn has_room(&self, bytes: usize) -> bool {
        self.is_empty() || self.held + bytes + PIECE_OVERHEAD <= self.limit
    }

    pub fn is_empty(&self) -> bool {
        self.held == 0
    }

    pub fn push(&mut self, piece: pb::Piece) {
        let cost = piece.data.len() + PIECE_OVERHEAD;
        // Several batches to a window let one be acknowledged while the next is on its way.
        if self.gathered + cost > MAX_BATCH_BYTES.min(self.limit / 4) {
            self.seal();
        }
        self.gathered += cost;
        self.held += cost;
        let mut recent = self.gathering.iter_mut().rev().take(MERGED_STREAMS);
        match recent
            .find(|earlier| earlier.process == piece.process)
            .filter(|it| continues(it, &piece))
        {
            Some(earlier) => {
                let mut data = BytesMut::from(mem::take(&mut earlier.data));
                data.extend_from_slice(&piece.data);
                (earlier.data, earlier.closed) = (data.freeze(), piece.closed);
            }
            None => self.gathering.push(piece),
        }
    }

    pub fn next_to_send(&mut self) -> Option<pb::Batch> {
        // A flood is sent in full batches, since every hop pays for each one.
        let in_flood = self.sealed.len() >= 2 && self.gathered >= BULK_BYTES;
        if self.sent == self.sequence && !in_flood {
            self.seal();
        }
        let unsent = (self.sequence - self.sent) as usize;
        let (batch, _) = self.sealed.get(self.sealed.len() - unsent)?;
        self.sent = batch.sequence;
        Some(batch.clone())
    }

    /// Forgets the batches up to and including this one.
    pub fn delivered(&mut self, sequence: u64) {
        while let Some((batch, cost)) =
            self.sealed.pop_front_if(|(batch, _)| batch.sequence <= sequence)
        {
            self.held -= cost;
            self.sent = self.sent.max(batch.sequence);
        }
    }

    /// Starts again from the oldest batch that is not delivered. Call it for a new connection.
    pub fn rewind(&mut self) {
        self.sent = self.sequence - self.sealed.len() as u64;
    }

    fn seal(&mut self) {
        if !self.gathering.is_empty() {
            self.sequence += 1;
            let batch =
                pb::Batch { sequence: self.sequence, pieces: mem::take(&mut self.gathering) };
            self.sealed.push_back((batch, mem::take(&mut self.gathered)));
        }
    }
}

/// Whether `piece` may be appended to `earlier`.
fn continues(earlier: &pb::Piece, piece: &pb::Piece) -> bool {
    let (before, added) = (earlier.data.len(), piece.data.len());
    earlier.stream == piece.stream
        && earlier.offset + before as u64 == piece.offset
        && earlier.data.ends_with(b"\n")
        && before.min(added) >= BULK_BYTES
        && before + added <= MAX_LINE_BYTES
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    const LIMIT: usize = 4000;

    /// Plays the receiver, which must see no gap, and the same batch when one is repeated.
    fn receive(received: &mut Vec<pb::Batch>, batch: pb::Batch) {
        match received.get(batch.sequence as usize - 1) {
            Some(earlier) => assert_eq!(*earlier, batch),
            None => {
                assert_eq!(batch.sequence as usize, received.len() + 1);
                received.push(batch);
            }
        }
    }

    #[test]
    fn a_flood_is_joined_into_few_pieces_and_waits_only_for_an_acknowledgement() {
        let mut window = SendWindow::new(1 << 20);
        let block = |rank, number: u64| pb::Piece {
            process: Some(pb::Process { world: 0, rank }),
            offset: number * 4096,
            data: vec![b'\n'; 4096].into(),
            ..Default::default()
        };
        for number in 0..6 {
            [0, 1].into_iter().for_each(|rank| window.push(block(rank, number)));
            assert_eq!(window.next_to_send().is_some(), number < 2);
        }
        window.delivered(1);
        let pieces = window.next_to_send().unwrap().pieces;
        assert!(pieces.iter().map(|it| (it.offset, it.data.len())).eq([(2 * 4096, 4 * 4096); 2]));
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn pieces_arrive_once_and_in_order_within_the_limit(steps in vec((0..6, 0..900usize), 0..80)) {
            let (mut window, mut received, mut pushed) = (SendWindow::new(LIMIT), Vec::new(), 0);
            for (step, size) in steps {
                match step {
                    0 => window.rewind(),
                    1 => window.delivered((size % (received.len() + 1)) as u64),
                    2 => {
                        if let Some(batch) = window.next_to_send() {
                            receive(&mut received, batch);
                        }
                    }
                    _ if window.has_room(size) => {
                        let data = vec![0; size].into();
                        window.push(pb::Piece { offset: pushed, data, ..Default::default() });
                        pushed += 1;
                    }
                    _ => {}
                }
                prop_assert!(window.held <= LIMIT);
            }
            for _ in 0..2 {
                while let Some(batch) = window.next_to_send() {
                    receive(&mut received, batch);
                }
                window.delivered(received.len() as u64);
            }
            prop_assert!(window.is_empty());
            prop_assert!(received.iter().flat_map(|b| &b.pieces).map(|p| p.offset).eq(0..pushed));
        }
    }
}
