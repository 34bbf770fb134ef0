//! Holds the data of barriers without copying it, so that the engine's task never works on a large one.

use std::sync::{Arc, Mutex, PoisonError};

use bytes::Bytes;
use mpictl_common::collective::{MAX_BYTES, Packed, TooLarge};
use mpictl_common::ids::{AttemptId, NodeName};
use mpictl_proto::v1::{self as pb, order::Kind};

use crate::cluster::event::order_message;

/// The most that is copied, and the most that is compressed, while the cluster decides. Each takes
/// about a millisecond at most.
const QUICK_COPY_BYTES: usize = 1 << 20;
const QUICK_DEFLATE_BYTES: usize = 64 << 10;
/// A smaller chunk is copied. It would otherwise keep the whole buffer that it arrived in.
const SHARED_CHUNK_BYTES: usize = 32 << 10;
/// What a chunk costs in memory besides its data.
const CHUNK_OVERHEAD: usize = 64;

/// One share's contribution to a collective, whole or as far as it has come.
#[derive(Default)]
pub struct Contribution {
    id: Option<pb::CollectiveId>,
    chunks: Vec<Bytes>,
    pub bytes: usize,
}

impl Contribution {
    /// Adds a chunk, and takes the whole contribution after the last one. A chunk that does not
    /// continue the previous one is dropped, because its sender starts again on the next link.
    pub fn push(&mut self, chunk: &pb::CollectiveChunk) -> Result<Option<Self>, TooLarge> {
        if chunk.offset == 0 {
            *self = Self { id: chunk.id.clone(), ..Self::default() };
        }
        if chunk.id != self.id || chunk.offset != self.bytes as u64 {
            return Ok(None);
        }
        if self.bytes + chunk.data.len() > MAX_BYTES {
            return Err(TooLarge);
        }
        self.bytes += chunk.data.len();
        self.chunks.push(match chunk.data.len() {
            ..SHARED_CHUNK_BYTES => Bytes::copy_from_slice(&chunk.data),
            _ => chunk.data.clone(),
        });
        Ok(chunk.last.then(|| Self { id: None, ..std::mem::take(self) }))
    }

    /// The memory that it holds.
    pub fn memory(&self) -> usize {
        self.bytes + self.chunks.len() * CHUNK_OVERHEAD
    }
}

/// All contributions to one collective. They are joined and compressed once, on first use. Clones
/// share them.
#[derive(Debug, Clone, Default)]
pub struct BarrierData {
    pub(super) bytes: usize,
    nodes: usize,
    form: Arc<Mutex<Form>>,
}

#[derive(Debug, Default)]
struct Form {
    chunks: Vec<Bytes>,
    packed: Option<Packed>,
}

impl BarrierData {
    /// Gathers the contributions of all of a collective's shares, in order.
    pub(super) fn new(contributions: impl Iterator<Item = Contribution>) -> Self {
        let (mut bytes, mut nodes, mut chunks) = (0, 0, Vec::new());
        for contribution in contributions {
            (bytes, nodes) = (bytes + contribution.bytes, nodes + 1);
            chunks.extend(contribution.chunks);
        }
        Self { bytes, nodes, form: Arc::new(Mutex::new(Form { chunks, packed: None })) }
    }

    /// Whether [`Self::pack`] takes so little time that the cluster may call it.
    pub(super) fn is_quick_to_pack(&self) -> bool {
        match Packed::is_worth_deflating(self.bytes, self.nodes) {
            true => self.bytes <= QUICK_DEFLATE_BYTES,
            false => self.bytes <= QUICK_COPY_BYTES,
        }
    }

    /// Returns the data as it is sent. For large data this can take a second.
    pub fn pack(&self) -> Packed {
        let Form { chunks, packed } =
            &mut *self.form.lock().unwrap_or_else(PoisonError::into_inner);
        let join = || {
            let whole = std::mem::take(chunks).concat();
            Packed::new(whole.into(), self.nodes)
        };
        packed.get_or_insert_with(join).clone()
    }
}

/// The result of a collective that is too large for the cluster to prepare.
#[derive(Debug, Clone)]
pub struct LargeResult {
    pub attempt: AttemptId,
    pub id: pb::CollectiveId,
    pub data: BarrierData,
    /// The nodes that must be sent it.
    pub nodes: Vec<NodeName>,
}

impl LargeResult {
    /// Makes the messages for one node, from what [`BarrierData::pack`] returned.
    pub fn messages(&self, packed: Packed) -> impl Iterator<Item = pb::to_node::Message> + use<> {
        let attempt = self.attempt;
        let chunks = packed.into_chunks(self.id.clone());
        chunks.map(move |chunk| order_message(attempt, Kind::ReleaseChunk(chunk)))
    }
}
