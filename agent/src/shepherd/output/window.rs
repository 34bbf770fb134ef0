//! Gathers pieces into batches and keeps them until they are delivered. No I/O.

use std::collections::VecDeque;
use std::mem;

use mpictl_proto::v1 as pb;

const MAX_BATCH_BYTES: usize = 512 << 10;
/// Charged for each piece besides its data, so that a flood of tiny ones is bounded too.
const PIECE_OVERHEAD: usize = 128;

#[derive(Debug, Default)]
pub struct Window {
    limit: usize,
    /// The cost of everything held, sealed or not.
    held: usize,
    gathering: Vec<pb::Piece>,
    gathered: usize,
    /// Oldest first, each with its cost.
    sealed: VecDeque<(pb::Batch, usize)>,
    /// The newest batch's sequence number.
    sequence: u64,
    /// The newest that the present connection has been given.
    sent: u64,
}

impl Window {
    pub fn new(limit: usize) -> Self {
        Self { limit, ..Self::default() }
    }

    /// An empty window takes any one piece, or a line longer than the limit could never be sent.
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
        self.gathering.push(piece);
        self.gathered += cost;
        self.held += cost;
    }

    pub fn next_to_send(&mut self) -> Option<pb::Batch> {
        if self.sent == self.sequence {
            self.seal();
        }
        let unsent = (self.sequence - self.sent) as usize;
        let (batch, _) = self.sealed.get(self.sealed.len() - unsent)?;
        self.sent = batch.sequence;
        Some(batch.clone())
    }

    pub fn delivered(&mut self, sequence: u64) {
        while let Some((batch, cost)) =
            self.sealed.pop_front_if(|(batch, _)| batch.sequence <= sequence)
        {
            self.held -= cost;
            self.sent = self.sent.max(batch.sequence);
        }
    }

    /// The connection is new: send again all that is not delivered.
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

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn pieces_arrive_once_and_in_order_within_the_limit(steps in vec((0..6, 0..900usize), 0..80)) {
            let (mut window, mut received, mut pushed) = (Window::new(LIMIT), Vec::new(), 0);
            for (step, size) in steps {
                match step {
                    0 => window.rewind(),
                    1 => window.delivered((size % (received.len() + 1)) as u64),
                    2 => window.next_to_send().into_iter().for_each(|b| receive(&mut received, b)),
                    _ if window.has_room(size) => {
                        let data = vec![0; size].into();
                        window.push(pb::Piece { offset: pushed, data, ..Default::default() });
                        pushed += 1;
                    }
                    _ => {}
                }
                prop_assert!(window.held <= LIMIT);
            }
            while let Some(batch) = window.next_to_send() {
                receive(&mut received, batch);
            }
            window.delivered(received.len() as u64);
            prop_assert!(window.is_empty());
            prop_assert!(received.iter().flat_map(|b| &b.pieces).map(|p| p.offset).eq(0..pushed));
        }
    }
}
