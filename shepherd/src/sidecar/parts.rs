//! Wraps the library's data for its way between nodes. The wrapping lets the receiver refuse data
//! that its own library cannot read, and gives each group the same context id on every node.

use std::sync::atomic::{AtomicU64, Ordering};

use bytes::Bytes;
use mpictl_proto::v1 as pb;
use prost::Message;

/// The major version of PMIx that changed the format of posted data. Reading across the change can
/// crash a server.
const NEW_FORMAT: u32 = 6;

#[derive(Debug, PartialEq, thiserror::Error)]
pub enum PartsError {
    #[error(
        "this node's PMIx {ours} cannot read the data of another node's PMIx {theirs}; install one version on all nodes, or choose one with MPICTL_PMIX_LIBRARY"
    )]
    Mixed { ours: u32, theirs: u32 },
    #[error("another node sent damaged PMIx data")]
    Damaged(#[from] prost::DecodeError),
}

/// The data of all nodes, end to end, with the context id that the first of them proposed.
pub struct Joined {
    pub data: Vec<u8>,
    pub context_id: u64,
}

/// Wraps this node's data, and unwraps that of all nodes.
pub struct PartCodec {
    major: u32,
    next_context_id: AtomicU64,
}

impl PartCodec {
    pub fn new(setup: &pb::SidecarSetup, major: u32) -> Self {
        // The bits leave room for a million shares, more sidecars than there can be worlds, and a
        // billion groups.
        let first = u64::from(setup.share) << 44 | u64::from(setup.predecessors) << 30 | 1;
        Self { major, next_context_id: first.into() }
    }

    /// Wraps this node's part. For a new group, it also proposes a context id.
    pub fn wrap(&self, data: Bytes, new_group: bool) -> Bytes {
        let context_id =
            if new_group { self.next_context_id.fetch_add(1, Ordering::Relaxed) } else { 0 };
        pb::PmixParts { parts: vec![pb::PmixPart { data, major: self.major, context_id }] }
            .encode_to_vec()
            .into()
    }

    /// Unwraps parts that were put end to end.
    pub fn join(&self, wrapped: Bytes) -> Result<Joined, PartsError> {
        let pb::PmixParts { parts } = Message::decode(wrapped)?;
        let mut data = Vec::new();
        for part in &parts {
            if (part.major >= NEW_FORMAT) != (self.major >= NEW_FORMAT) {
                return Err(PartsError::Mixed { ours: self.major, theirs: part.major });
            }
            data.extend_from_slice(&part.data);
        }
        Ok(Joined { data, context_id: parts.first().map_or(0, |part| part.context_id) })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn parts_join_unless_their_versions_cannot_mix() {
        let [four, five, six] = [4, 5, 6]
            .map(|n| PartCodec::new(&pb::SidecarSetup { share: n, ..Default::default() }, n));
        let both = Bytes::from([four.wrap("a".into(), true), five.wrap("b".into(), true)].concat());
        let [first, second] = [&four, &five].map(|codec| codec.join(both.clone()).unwrap());
        assert_eq!((&first.data[..], first.context_id), (&b"ab"[..], second.context_id));
        for codec in [&four, &five] {
            assert_ne!(
                codec.join(codec.wrap(Bytes::new(), true)).unwrap().context_id,
                first.context_id
            );
        }
        assert_eq!(six.join(both).err(), Some(PartsError::Mixed { ours: 6, theirs: 4 }));
    }
}
