//! Cutting a collective's data into chunks and joining them again, the same way in both directions.

use bytes::{Bytes, BytesMut};
use mpictl_proto::v1 as pb;

/// Small, because a coordinator holds an encoded chunk for every node that it is sending to.
const CHUNK_BYTES: usize = 64 << 10;

/// The most that one contribution, or one release, may hold.
pub const MAX_BYTES: usize = 256 << 20;

/// At least one chunk, each sharing `data`'s memory.
pub fn chunks(id: &pb::CollectiveId, data: &Bytes) -> impl Iterator<Item = pb::CollectiveChunk> {
    (0..data.len().max(1)).step_by(CHUNK_BYTES).map(|start| {
        let end = data.len().min(start + CHUNK_BYTES);
        pb::CollectiveChunk {
            id: Some(id.clone()),
            offset: start as u64,
            data: data.slice(start..end),
            last: end == data.len(),
            has_release: false,
        }
    })
}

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
    /// Returns the whole after its last chunk. A chunk that does not continue the last is dropped,
    /// since its sender starts again on the next link.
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
        Ok(chunk.last.then(|| std::mem::take(self).data.freeze()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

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
