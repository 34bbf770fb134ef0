//! Recognises an `MPI_Comm_connect` of Open MPI to another job, which could only wait for ever.
//!
//! Open MPI's two sides meet through published names, and a job sees only its own names. The side that
//! connects publishes `NUMBER.RANK:RANDOM:connect`, where NUMBER is Open MPI's for the world that opened
//! the port. It makes that number from the world's namespace.

use mpictl_common::ids::AttemptId;
use mpictl_common::spec::MAX_WORLDS;

use super::worlds::namespace;

/// Returns whether publishing this key is an attempt to connect to a port of any other job.
pub fn leads_to_another_job(id: AttemptId, key: &[u8]) -> bool {
    let is_ours =
        |number| (0..MAX_WORLDS as u32).any(|world| numbers_of(id, world).contains(&number));
    world_to_connect_to(key).is_some_and(|number| !is_ours(number))
}

fn world_to_connect_to(key: &[u8]) -> Option<u32> {
    let port = str::from_utf8(key).ok()?.strip_suffix(":connect")?;
    let (world, rest) = port.split_once('.')?;
    let (rank, random) = rest.split_once(':')?;
    rank.parse::<u32>().and(random.parse::<u32>()).and(world.parse()).ok()
}

/// Returns the numbers that Open MPI 4 and 5 give a world.
fn numbers_of(id: AttemptId, world: u32) -> [u32; 2] {
    let name = namespace(id, world);
    let family = hash(name.split('@').next().unwrap_or_default());
    [hash(&name) & !0x8000, (family >> 16 ^ family) << 16 | (world + 1)]
}

/// Computes Jenkins's one-at-a-time hash.
fn hash(text: &str) -> u32 {
    let add = |hash: u32, byte: u8| {
        let hash = hash.wrapping_add(byte.into()).wrapping_mul(1 + (1 << 10));
        hash ^ hash >> 6
    };
    let hash = text.bytes().fold(0, add).wrapping_mul(1 + (1 << 3));
    (hash ^ hash >> 11).wrapping_mul(1 + (1 << 15))
}

#[cfg(test)]
mod tests {
    use mpictl_common::ids::JobId;

    use super::*;

    #[test]
    fn only_a_connection_to_a_port_of_another_job_is_recognised() {
        assert_eq!(hash("a"), 0xca2e_9442);
        let [ours, other] =
            [1, 2].map(|bits| AttemptId { job: JobId::from_bits(bits), attempt: 1 });
        for number in numbers_of(ours, 7) {
            let key = format!("{number}.3:123:connect");
            assert!(!leads_to_another_job(ours, key.as_bytes()));
            assert!(leads_to_another_job(other, key.as_bytes()));
            assert!(!leads_to_another_job(other, key.replace("connect", "accept").as_bytes()));
        }
        assert!(!leads_to_another_job(ours, b"1.5:service:connect"));
    }
}
