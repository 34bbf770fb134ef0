//! What a coordinator leaves in the cluster: the job's last status and the end of its output, in the
//! Secret `mpictl-ID-result`.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use k8s_openapi::api::core::v1::Secret;
use mpictl_common::backoff::{Backoff, LONGEST_PAUSE};
use mpictl_common::verdict;
use mpictl_proto::v1::{LogsResponse, Remains, Verdict};
use prost::Message;
use serde_json::json;

use super::api::{Api, ApiError, Cause, Kind};
use super::manifests::{JobName, Owner, Role};
use super::pod_state::{Pod, PodState};

const SUFFIX: &str = "-result";
const KEY: &str = "remains";
/// The most that is saved. A Secret holds up to 1 MiB.
const MAX_BYTES: usize = 1000 << 10;
/// What one piece takes besides its own message.
const FRAMING_BYTES: usize = 4;
/// How long the coordinator keeps trying to save while the API is away.
const SAVE_TIMEOUT: Duration = Duration::from_secs(600);

pub async fn save(
    api: &Api,
    name: JobName,
    owner: &Owner,
    remains: Remains,
) -> Result<(), ApiError> {
    let mut secret = owner.adopt(name.object(Kind::Secret, SUFFIX));
    secret["data"] =
        json!({ KEY: BASE64_STANDARD.encode(shrink(remains, MAX_BYTES).encode_to_vec()) });
    let (start, mut backoff) = (Instant::now(), Backoff::default());
    loop {
        match api.create(Kind::Secret, &secret).await {
            Err(error) if error.cause == Cause::Exists => return Ok(()),
            Err(error) if error.cause == Cause::Passing && start.elapsed() < SAVE_TIMEOUT => {}
            other => return other.map(drop),
        }
        backoff.pause(LONGEST_PAUSE).await;
    }
}

/// Returns the job's result, if its coordinator has saved one.
pub async fn read(api: &Api, name: JobName) -> Result<Option<Remains>, ApiError> {
    let saved = read_secret(api, &format!("{name}{SUFFIX}"), KEY).await?;
    Ok(saved.and_then(|bytes| Remains::decode(&bytes[..]).ok()))
}

/// Returns one value of a Secret.
pub async fn read_secret(api: &Api, name: &str, key: &str) -> Result<Option<Vec<u8>>, ApiError> {
    let secret: Option<Secret> = api.get(Kind::Secret, name).await?;
    Ok(secret.and_then(|it| Some(it.data?.remove(key)?.0)))
}

/// Returns the verdict of a job whose coordinator has ended and left none. `pod` is what was last seen of
/// its pod.
pub fn coordinator_lost(pod: Option<&Pod>) -> Verdict {
    let cause = match pod.map(|pod| pod.state(Role::Coordinator)) {
        Some(PodState::Ended(end)) => end.cause,
        Some(PodState::Leaving(cause)) => cause,
        _ => "its pod was deleted".to_owned(),
    };
    verdict::internal(format!("the job's coordinator was lost: {cause}"))
}

/// Cuts a result down to `limit` bytes. Each stream keeps its newest part, and no stream loses any while
/// another keeps more. The rows of ranks go first, if they take more than half.
fn shrink(mut remains: Remains, limit: usize) -> Remains {
    let logs = std::mem::take(&mut remains.logs);
    if let Some(status) = remains.status.as_mut().filter(|it| it.encoded_len() > limit / 2) {
        status.shares.clear();
    }
    let stream_of = |it: &LogsResponse| {
        let piece = it.piece.as_ref();
        (
            it.attempt,
            piece.and_then(|it| it.process).map(|it| (it.world, it.rank)),
            piece.map(|it| it.stream),
        )
    };
    let mut sizes = HashMap::<_, usize>::new();
    for entry in &logs {
        *sizes.entry(stream_of(entry)).or_default() += entry.encoded_len() + FRAMING_BYTES;
    }
    let mut smallest_first: Vec<_> = sizes.values_mut().collect();
    smallest_first.sort();
    let (mut room, streams) = (limit.saturating_sub(remains.encoded_len()), smallest_first.len());
    for (index, size) in smallest_first.into_iter().enumerate() {
        *size = (*size).min(room / (streams - index));
        room -= *size;
    }
    let newest_first = logs.into_iter().rev();
    remains.logs =
        newest_first.filter_map(|it| keep_end(sizes.get_mut(&stream_of(&it))?, it)).collect();
    remains.logs.reverse();
    remains
}

/// Takes an entry out of its stream's `room`. One that does not fit keeps only its last whole lines.
fn keep_end(room: &mut usize, mut entry: LogsResponse) -> Option<LogsResponse> {
    /// The most by which a number in a message can grow.
    const VARINT_BYTES: usize = 11;
    let size = entry.encoded_len() + FRAMING_BYTES;
    if size <= *room {
        *room -= size;
        return Some(entry);
    }
    let (excess, piece) = (size - std::mem::take(room) + VARINT_BYTES, entry.piece.as_mut()?);
    let line_end = piece.data.get(excess..)?.iter().position(|byte| *byte == b'\n');
    let cut =
        line_end.map(|at| excess + at + 1).filter(|cut| *cut < piece.data.len()).unwrap_or(excess);
    (piece.data, piece.offset) = (piece.data.slice(cut..), piece.offset + cut as u64);
    Some(entry)
}

#[cfg(test)]
mod tests {
    use mpictl_proto::v1::{Piece, Process};

    use super::*;

    #[test]
    fn a_result_fits_and_each_stream_keeps_an_unbroken_end() {
        for seed in 0..200 {
            let mut random = fastrand::Rng::with_seed(seed);
            let (mut streams, mut logs) = (vec![Vec::<u8>::new(); 4], Vec::new());
            for _ in 0..random.usize(..60) {
                let rank = random.usize(..4);
                // Rank 0 says little.
                let data = b"a line\n".repeat(if rank == 0 { 1 } else { random.usize(1..200) });
                let process = Some(Process { world: 0, rank: rank as u32 });
                let offset = streams[rank].len() as u64;
                streams[rank].extend(&data);
                let piece =
                    Some(Piece { process, offset, data: data.into(), ..Default::default() });
                logs.push(LogsResponse { attempt: 1, piece, ..Default::default() });
            }
            let kept = shrink(Remains { status: None, logs }, 4000);
            assert!(kept.encoded_len() <= 4000, "seed {seed}");
            for (rank, whole) in streams.iter().enumerate() {
                let pieces = kept.logs.iter().filter_map(|it| it.piece.as_ref());
                let own: Vec<_> =
                    pieces.filter(|it| it.process.unwrap().rank == rank as u32).collect();
                let start = own.first().map_or(0, |it| it.offset as usize);
                assert_eq!(
                    own.iter().flat_map(|it| it.data.clone()).collect::<Vec<_>>(),
                    whole[start..],
                    "seed {seed}"
                );
                assert!(rank > 0 || start == 0, "seed {seed}");
            }
        }
    }
}
