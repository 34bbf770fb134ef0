//! Tests of stored output: its caps, and how it is read back.

use std::path::Path;

use mpictl_common::units::Size;

use super::*;

fn caps(per_rank: u64, total: u64) -> LogCaps {
    LogCaps { per_rank: Size(per_rank), total: Size(total) }
}

fn on_disk(directory: &Path, caps: LogCaps) -> Streams {
    Streams::new(LogStore::open_with_reserve(directory, caps, Size(0)).unwrap())
}

fn lines(count: usize) -> String {
    (0..count).map(|line| format!("{line:09}\n")).collect()
}

/// The text, and the number of bytes that are gone.
async fn read(streams: &Streams, id: AttemptId, request: pb::LogsRequest) -> (String, u64) {
    let mut responses = streams.logs(id.job, request).unwrap();
    let (mut text, mut gone) = (Vec::new(), 0);
    while let Some(response) = next(&mut responses).await {
        let response = response.unwrap();
        text.extend(response.piece.unwrap().data);
        gone += response.gone_bytes;
    }
    (String::from_utf8(text).unwrap(), gone)
}

async fn read_all(streams: &Streams, id: AttemptId) -> (String, u64) {
    read(streams, id, pb::LogsRequest::default()).await
}

fn of_rank(rank: u32) -> pb::LogsRequest {
    pb::LogsRequest { processes: vec![pb::Process { world: 0, rank }], ..Default::default() }
}

#[tokio::test]
async fn filters_tail_and_resume_choose_what_is_read() {
    let streams = Streams::new(LogStore::in_memory());
    let id = start(&streams, 1, false);
    let error = pb::Piece { stream: pb::StreamKind::Stderr.into(), ..piece(0, 0, "e\n") };
    let pieces = vec![piece(1, 0, "c\nd"), error, piece(0, 0, "a\nb\n")];
    Upload::open(&streams, id, 0).deliver(pieces).await;
    let all = pb::LogsRequest::default;
    let resume = vec![pb::Position { attempt: 1, offset: 2, ..Default::default() }];
    for (request, expected) in [
        (all(), "a\nb\ne\nc\nd"),
        (of_rank(1), "c\nd"),
        (pb::LogsRequest { stream: Some(1), ..all() }, "e\n"),
        (pb::LogsRequest { tail_lines: Some(1), ..all() }, "b\ne\nd"),
        (pb::LogsRequest { tail_lines: Some(0), ..all() }, ""),
        (pb::LogsRequest { tail_lines: Some(9), ..of_rank(0) }, "a\nb\ne\n"),
        (pb::LogsRequest { tail_lines: Some(0), resume, ..of_rank(0) }, "b\ne\n"),
    ] {
        assert_eq!(read(&streams, id, request).await, (expected.into(), 0));
    }
}

#[tokio::test]
async fn a_follower_crosses_attempts_and_ends_with_the_job() {
    let directory = tempfile::tempdir().unwrap();
    let streams = on_disk(directory.path(), caps(1 << 20, 1 << 20));
    let id = start(&streams, 1, false);
    let request = pb::LogsRequest { follow: true, ..Default::default() };
    let mut follower = streams.logs(id.job, request).unwrap();
    for (attempt, text) in [(1, "first\n"), (2, "second\n")] {
        let id = AttemptId { attempt, ..id };
        streams.attempt_placed(id, vec![node(0)]);
        Upload::open(&streams, id, 0).deliver(vec![piece(0, 0, text)]).await;
        let response = next(&mut follower).await.unwrap().unwrap();
        assert_eq!((response.attempt, response.piece.unwrap().data), (attempt, text.into()));
        streams.attempt_over(id);
    }
    streams.job_over(id.job);
    assert!(next(&mut follower).await.is_none());
}

#[tokio::test]
async fn repeats_and_restarts_leave_the_newest_whole_lines_within_the_cap() {
    let text = lines(5000);
    for seed in 0..12 {
        let mut random = fastrand::Rng::with_seed(seed);
        let directory = tempfile::tempdir().unwrap();
        let cap = random.u64(5_000..80_000);
        let (mut end, mut streams) = (0, on_disk(directory.path(), caps(cap, 1 << 20)));
        let id = start(&streams, 1, false);
        while end < text.len() {
            if random.u8(..5) == 0 {
                streams = on_disk(directory.path(), caps(cap, 1 << 20));
                start(&streams, 1, false);
            }
            let from = end.saturating_sub(10 * random.usize(..100));
            let to = text.len().min(from + 10 * random.usize(1..600));
            let pieces = vec![piece(0, from as u64, &text[from..to])];
            Upload::open(&streams, id, 0).deliver(pieces).await;
            end = end.max(to);
            let (kept, gone) = read_all(&streams, id).await;
            assert_eq!(kept, text[gone as usize..end], "seed {seed}");
            assert!(kept.len() as u64 <= cap && gone % 10 == 0, "seed {seed}");
            assert!(gone == 0 || kept.len() as u64 > cap * 3 / 4, "seed {seed}");
        }
        let tail = pb::LogsRequest { tail_lines: Some(300), ..Default::default() };
        assert_eq!(read(&streams, id, tail).await, (text[47_000..].into(), 0));
    }
}

#[tokio::test]
async fn the_total_cap_takes_the_oldest_ended_job_first_even_after_a_restart() {
    let directory = tempfile::tempdir().unwrap();
    let (text, mut jobs) = (lines(1000), Vec::new());
    for job in [3, 2, 1] {
        let streams = on_disk(directory.path(), caps(20_000, 25_000));
        let id = start(&streams, job, false);
        Upload::open(&streams, id, 0).deliver(vec![piece(0, 0, &text)]).await;
        streams.job_over(id.job);
        assert_eq!(read_all(&streams, id).await, (text.clone(), 0));
        jobs.push(id);
    }
    let streams = on_disk(directory.path(), caps(20_000, 25_000));
    assert_eq!(read_all(&streams, jobs[0]).await, (String::new(), 10_000));
    assert_eq!(read_all(&streams, jobs[1]).await, (text, 0));

    jobs.iter().for_each(|id| streams.expire(id.job));
    let silent = start(&streams, 4, false);
    Upload::open(&streams, silent, 0).deliver(vec![piece(0, 0, "")]).await;
    streams.job_over(silent.job);
    assert_eq!(read_all(&streams, silent).await, (String::new(), 0));
    assert_eq!(directory.path().read_dir().unwrap().count(), 0);
}

#[tokio::test]
async fn a_flood_stays_within_memory_and_spares_a_quiet_rank() {
    let streams = Streams::new(LogStore::in_memory());
    let id = start(&streams, 1, false);
    let (mut upload, text) = (Upload::open(&streams, id, 0), lines(40_000));
    upload.deliver(vec![piece(0, 0, "keep me\n")]).await;
    for (round, rank) in (0..3).flat_map(|round| (1..=12).map(move |rank| (round, rank))) {
        upload.deliver(vec![piece(rank, round * 400_000, &text)]).await;
    }
    let (kept, gone) = read_all(&streams, id).await;
    assert!((7 << 20..=8 << 20).contains(&kept.len()));
    assert_eq!(kept.len() as u64 + gone, 8 + 36 * 400_000);
    assert_eq!(read(&streams, id, of_rank(0)).await, ("keep me\n".into(), 0));
}

#[tokio::test]
async fn without_room_output_is_acknowledged_and_reported_gone() {
    let directory = tempfile::tempdir().unwrap();
    let store = LogStore::open_with_reserve(directory.path(), caps(999, 999), Size(u64::MAX));
    let streams = Streams::new(store.unwrap());
    let id = start(&streams, 1, false);
    Upload::open(&streams, id, 0).deliver(vec![piece(0, 0, "lost\n")]).await;
    assert_eq!(read_all(&streams, id).await, (String::new(), 5));
    streams.job_over(id.job);
    assert_eq!(read_all(&streams, id).await, (String::new(), 5));
}

#[tokio::test]
async fn storing_resumes_after_a_failed_write() {
    let directory = tempfile::tempdir().unwrap();
    let streams = on_disk(directory.path(), caps(999, 999));
    let id = start(&streams, 1, false);
    let obstacle = directory.path().join(id.job.to_string());
    std::fs::write(&obstacle, "").unwrap();
    let mut upload = Upload::open(&streams, id, 0);
    upload.deliver(vec![piece(0, 0, "lost\n")]).await;
    std::fs::remove_file(&obstacle).unwrap();
    upload.deliver(vec![piece(0, 5, "kept\n")]).await;
    assert_eq!(read_all(&streams, id).await, ("kept\n".into(), 5));
}
