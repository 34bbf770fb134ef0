//! The limits on what a rank may send and a world may store. A rank that passes a limit gets an
//! [`Effect::Violation`](crate::Effect::Violation) that names it.

/// The longest PMI-1 line or PMI-2 message. Hydra's buffer has this size.
pub const MAX_MESSAGE_BYTES: usize = 64 << 10;

/// The most that all the lines of one PMI-1 spawn request may hold.
pub const MAX_SPAWN_BYTES: usize = 1 << 20;

/// The longest key or service name. Clients are told 64 for keys, and MPI's keys stay under half of
/// that.
pub const MAX_KEY_BYTES: usize = 1 << 10;

/// The longest value or port name, as announced to PMI-1 clients. MPICH 5 cuts its 4 KiB address
/// into pieces of this size, so a limit of 1 KiB would cost ten gets for each peer in place of one.
pub const MAX_VALUE_BYTES: usize = 16 << 10;

/// The most that one rank may send while it waits for an earlier answer.
pub const MAX_PIPELINED_BYTES: usize = 64 << 10;

/// The most that the ranks of one node may put between two barriers.
pub const MAX_CONTRIBUTION_BYTES: usize = 64 << 20;

/// The most that a world may put in all, overwritten values included. MPICH needs 5 KB for each
/// node or 0.4 KB for each rank.
pub const MAX_STORE_BYTES: usize = 256 << 20;

/// The most puts that a world may make. This bounds the index when pairs are tiny.
pub const MAX_STORE_PAIRS: usize = 4 << 20;

/// The most that the PMI-2 node attributes of one world may hold on one node.
pub const MAX_NODE_ATTRIBUTE_BYTES: usize = 4 << 20;

/// The longest `PMI_process_mapping`. MPICH 4.0 cannot read a longer one.
pub const MAX_MAPPING_BYTES: usize = 673;
