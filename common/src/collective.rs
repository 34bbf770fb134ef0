//! Cuts a collective's data into chunks, and joins them again. The same code serves a node's
//! *contribution* and the *release*, which is all contributions joined and sent back to every node.

use std::io::Read;

use bytes::{Bytes, BytesMut};
use flate2::Compression;
use flate2::bufread::{DeflateDecoder, DeflateEncoder};
use mpictl_proto::v1 as pb;

/// The size of a chunk. It is small, because a coordinator holds an encoded chunk for every node
/// that it is sending to.
const CHUNK_BYTES: usize = 64 << 10;

/// The most that one contribution, or one release, may hold.
pub const MAX_BYTES: usize = 256 << 20;

/// Cuts `data` into chunks that share its memory. Empty data gives one empty chunk.
pub fn chunks(id: &pb::CollectiveId, data: &Bytes) -> impl Iterator<Item = pb::CollectiveChunk> {
    Packed { data: data.clone(), deflated: false }.into_chunks(id.clone())
}

/// The fewest nodes for which a release is compressed. Compressing costs as much as sending to this
/// many.
const DEFLATED_FROM_NODES: usize = 32;
/// From this many nodes, the bytes that a slower search saves cost more to send than the search does.
const THOROUGH_FROM_NODES: usize = 512;
/// The sizes of release that are compressed. Shepherds refuse to decompress a larger one.
const DEFLATED_SIZES: std::ops::Range<usize> = 4 << 10..32 << 20;

/// A release as it is sent, which is the same for every node.
#[derive(Debug, Clone, Default)]
pub struct Packed {
    data: Bytes,
    deflated: bool,
}

impl Packed {
    /// Prepares a release for `nodes` nodes, and compresses it if that is worth the time.
    pub fn new(data: Bytes, nodes: usize) -> Self {
        let (mut smaller, level) = (Vec::new(), if nodes < THOROUGH_FROM_NODES { 2 } else { 7 });
        let deflated = Self::is_worth_deflating(data.len(), nodes)
            && DeflateEncoder::new(&data[..], Compression::new(level))
                .read_to_end(&mut smaller)
                .is_ok_and(|length| length < data.len());
        Self { data: if deflated { smaller.into() } else { data }, deflated }
    }

    /// Whether [`Self::new`] tries to compress a release of this size for this many nodes.
    pub fn is_worth_deflating(bytes: usize, nodes: usize) -> bool {
        nodes >= DEFLATED_FROM_NODES && DEFLATED_SIZES.contains(&bytes)
    }

    /// Cuts the release into the chunks to send.
    pub fn chunks(&self, id: &pb::CollectiveId) -> impl Iterator<Item = pb::CollectiveChunk> {
        self.clone().into_chunks(id.clone())
    }

    /// Does what [`Self::chunks`] does, with an iterator that borrows nothing.
    pub fn into_chunks(self, id: pb::CollectiveId) -> impl Iterator<Item = pb::CollectiveChunk> {
        let Self { data, deflated } = self;
        (0..data.len().max(1)).step_by(CHUNK_BYTES).map(move |start| {
            let end = data.len().min(start + CHUNK_BYTES);
            pb::CollectiveChunk {
                id: Some(id.clone()),
                offset: start as u64,
                data: data.slice(start..end),
                last: end == data.len(),
                has_release: false,
                deflated,
            }
        })
    }
}

/// A collective's data is over the limit.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("the data of one barrier passed the limit of {} MiB", MAX_BYTES >> 20)]
pub struct TooLarge;

/// Joins the chunks that one sender sends, one collective at a time.
#[derive(Debug, Default)]
pub struct Joiner {
    id: Option<pb::CollectiveId>,
    data: BytesMut,
}

impl Joiner {
    /// Adds a chunk, and returns the whole data after the last one. A chunk that does not continue
    /// the previous one is dropped, because its sender starts again on the next link.
    pub fn push(&mut self, chunk: &pb::CollectiveChunk) -> Result<Option<Bytes>, TooLarge> {
        if chunk.offset == 0 {
            self.id.clone_from(&chunk.id);
            self.data.clear();
        }
        if chunk.id != self.id || chunk.offset != self.data.len() as u64 {
            return Ok(None);
        }
        if self.data.len() + chunk.data.len() > MAX_BYTES {
            return Err(TooLarge);
        }
        self.data.extend_from_slice(&chunk.data);
        let whole = chunk.last.then(|| std::mem::take(self).data.freeze());
        if chunk.deflated { whole.map(|data| inflate(&data)).transpose() } else { Ok(whole) }
    }
}

/// Decompresses a release. Damaged data gives the same error as data that is over the limit.
fn inflate(data: &[u8]) -> Result<Bytes, TooLarge> {
    let (mut whole, limit) = (Vec::new(), DEFLATED_SIZES.end);
    let length = DeflateDecoder::new(data).take(limit as u64).read_to_end(&mut whole);
    length.ok().filter(|length| *length < limit).map(|_| whole.into()).ok_or(TooLarge)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_release_for_many_nodes_is_sent_smaller_and_arrives_the_same() {
        let mut random = fastrand::Rng::with_seed(1);
        let data: Bytes = (0..500_000).map(|_| random.digit(16) as u8).collect();
        for (nodes, most) in [(2, data.len()), (100, data.len() * 6 / 10)] {
            let (packed, mut joiner) = (Packed::new(data.clone(), nodes), Joiner::default());
            let whole = packed
                .chunks(&pb::CollectiveId::default())
                .filter_map(|chunk| joiner.push(&chunk).unwrap())
                .next();
            assert!(whole.as_ref() == Some(&data) && packed.data.len() <= most);
        }
    }

    #[test]
    fn data_survives_a_restart_in_the_middle() {
        let id = pb::CollectiveId::default();
        for length in [0, 5, CHUNK_BYTES, 2 * CHUNK_BYTES + 1] {
            let data: Bytes = (0..length).map(|n| n as u8).collect();
            let cut_short = chunks(&id, &data).filter(|chunk| !chunk.last);
            let mut joiner = Joiner::default();
            let wholes: Vec<Bytes> = cut_short
                .chain(chunks(&id, &data))
                .filter_map(|chunk| joiner.push(&chunk).unwrap())
                .collect();
            assert_eq!(wholes, [data]);
        }
    }
}
