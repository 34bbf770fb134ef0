//! Bounds the summary of a job. Lists, watchers and attached clients get summaries, and only a
//! request for one job's status gets all of its text.

use bytes::Bytes;
use mpictl_proto::v1 as pb;

/// The most of a command that a summary holds. Each word counts as one byte more than its length.
const MAX_COMMAND_BYTES: usize = 4 << 10;
/// The most of a job's notices that a list holds.
const MAX_LISTED_NOTICE_BYTES: usize = 8 << 10;

/// Returns the start of a command, and whether anything was left out.
pub fn start_of_command(command: &[Bytes]) -> (Vec<Bytes>, bool) {
    let (mut start, mut room) = (Vec::new(), MAX_COMMAND_BYTES);
    for word in command {
        let Some(left) = room.checked_sub(word.len() + 1) else {
            // This is a copy, so that it does not keep the whole word in memory.
            start.extend((room > 1).then(|| Bytes::copy_from_slice(&word[..room - 1])));
            return (start, true);
        };
        start.push(word.clone());
        room = left;
    }
    (start, false)
}

/// Makes the summary of a status.
pub fn of(status: pb::JobStatus) -> pb::JobStatus {
    let (command, is_cut) = start_of_command(&status.command);
    let array =
        status.array.map(|it| pb::ArrayStatus { live: Vec::new(), failures: Vec::new(), ..it });
    pb::JobStatus {
        command,
        array,
        truncated: status.truncated || is_cut,
        shares: Vec::new(),
        ..status
    }
}

/// Makes the summary for a list, which also leaves out the later notices of a job that has many.
pub fn for_list(status: pb::JobStatus) -> pb::JobStatus {
    let (mut summary, mut bytes) = (of(status), 0);
    summary.notices.retain(|notice| {
        bytes += notice.len();
        bytes <= MAX_LISTED_NOTICE_BYTES
    });
    summary.truncated |= bytes > MAX_LISTED_NOTICE_BYTES;
    summary
}

#[cfg(test)]
mod tests {
    use prost::Message;

    use super::*;

    #[test]
    fn a_listed_job_is_small_whatever_it_holds_and_says_when_it_is_cut() {
        let job = |words: usize, length: usize, notices: usize| pb::JobStatus {
            command: vec![vec![b'x'; length].into(); words],
            notices: vec!["n".repeat(2000); notices],
            ..Default::default()
        };
        for whole in [job(1, 4095, 4), job(2048, 1, 0)] {
            assert_eq!(for_list(whole.clone()), whole);
        }
        for large in [job(1, 4096, 0), job(500_000, 0, 0), job(10, 100_000, 0), job(1, 1, 64)] {
            let listed = for_list(large);
            assert!(listed.truncated && listed.encoded_len() < 10 << 10);
            assert_eq!(for_list(listed.clone()), listed);
        }
    }
}
