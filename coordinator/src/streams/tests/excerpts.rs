//! Reads stored output in windows and in scans.

use std::collections::BTreeMap;

use mpictl_common::units::Size;

use super::*;
use crate::streams::excerpt::{Bookmark, Excerpt, Reach, Selection};

/// Each byte of each stream, or `None` for one that is gone.
type Output = BTreeMap<StreamKey, Vec<Option<u8>>>;

const JOB: u64 = 1;

fn everything() -> Selection {
    Selection { job: JobId::from_bits(JOB), process: None, kind: None }
}

async fn write(streams: &Streams, attempt: u32, piece: pb::Piece, at_ms: u64) {
    let id = AttemptId { job: JobId::from_bits(JOB), attempt };
    streams.restore(id, vec![piece], at_ms).await.unwrap();
}

/// Joins excerpts, and checks that those of each stream follow each other with nothing left out or repeated.
fn join<'a>(excerpts: impl IntoIterator<Item = &'a Excerpt>) -> Output {
    let mut output = Output::new();
    for Excerpt { stream, range, data } in excerpts {
        let bytes = output.entry(*stream).or_default();
        assert_eq!(bytes.len() as u64, range.start);
        bytes.extend(data.iter().flatten().copied().map(Some));
        bytes.resize(range.end as usize, None);
    }
    output
}

fn text(excerpts: &[Excerpt]) -> String {
    let bytes = excerpts.iter().flat_map(|it| it.data.clone().unwrap());
    String::from_utf8(bytes.collect()).unwrap()
}

/// Writes lines that are split between pieces, with gaps, in several attempts.
async fn write_at_random(streams: &Streams, random: &mut fastrand::Rng) -> Output {
    let (mut output, mut at_ms) = (Output::new(), 1);
    for attempt in [1, 3] {
        for _ in 0..random.usize(..40) {
            let (rank, kind) =
                (random.u32(..3), pb::StreamKind::try_from(random.i32(0..2)).unwrap());
            let process = pb::Process { world: 0, rank }.into();
            let bytes = output.entry(StreamKey { attempt, process, kind }).or_default();
            if random.u8(..10) == 0 {
                bytes.resize(bytes.len() + random.usize(1..50), None);
            }
            let data: Vec<_> =
                (0..random.usize(1..200)).map(|_| b"ab\nxyz"[random.usize(..6)]).collect();
            at_ms += random.u64(..300);
            let piece = pb::Piece { stream: kind.into(), ..piece(rank, bytes.len() as u64, &data) };
            write(streams, attempt, piece, at_ms).await;
            bytes.extend(data.into_iter().map(Some));
        }
    }
    output
}

#[tokio::test]
async fn every_way_of_reading_gives_each_byte_once() {
    for seed in 0..100 {
        let (streams, random) =
            (Streams::new(LogStore::in_memory()), &mut fastrand::Rng::with_seed(seed));
        start(&streams, JOB, false);
        let (written, budget) = (write_at_random(&streams, random).await, random.u64(1..400));
        let read = async |reach| streams.store().window(everything(), reach, budget).await.unwrap();

        let mut windows = vec![read(Reach::Newest).await];
        assert!(!windows[0].has_later, "seed {seed}");
        while windows[0].has_earlier {
            windows.insert(0, read(Reach::Before(windows[0].start.clone())).await);
        }
        assert_eq!(join(windows.iter().flat_map(|it| &it.excerpts)), written, "seed {seed}");
        for start in windows.iter().map(|it| &it.start) {
            for (&(process, kind), &offset) in &start.offsets {
                let bytes = &written[&StreamKey { attempt: start.attempt, process, kind }];
                let last = bytes[offset as usize - 1];
                assert!(last.is_none_or(|last| last == b'\n'), "seed {seed}: a line is cut");
            }
        }

        let mut windows = vec![read(Reach::After(Bookmark::default())).await];
        while let Some(last) = windows.last().filter(|last| last.has_later) {
            windows.push(read(Reach::After(last.end.clone())).await);
        }
        assert_eq!(join(windows.iter().flat_map(|it| &it.excerpts)), written, "seed {seed}");

        let scan = async |from| streams.store().scan(everything(), from, budget).await.unwrap();
        let mut parts = vec![scan(None).await];
        while let Some(next) = parts.last().unwrap().next.clone() {
            parts.push(scan(Some(next)).await);
        }
        assert_eq!(join(parts.iter().flat_map(|it| &it.excerpts)), written, "seed {seed}");
    }
}

#[tokio::test]
async fn a_window_holds_the_newest_lines_of_all_ranks_in_order_of_arrival() {
    let dir = tempfile::tempdir().unwrap();
    let caps = LogCaps { per_rank: Size(1 << 20), total: Size(1 << 20) };
    let streams = Streams::new(LogStore::open(dir.path(), caps).unwrap());
    start(&streams, JOB, false);
    let lines = [(1, 0, "a\n"), (0, 0, "b\n"), (1, 2, "c\n"), (0, 2, "d\n")];
    for (second, (rank, offset, line)) in (1..).zip(lines) {
        write(&streams, 1, piece(rank, offset, line), second * 1000).await;
    }
    let read = async |reach| streams.store().window(everything(), reach, 5).await.unwrap();
    let newest = read(Reach::Newest).await;
    assert_eq!((text(&newest.excerpts).as_str(), newest.is_complete), ("b\nc\nd\n", false));
    assert_eq!(text(&read(Reach::Before(newest.start)).await.excerpts), "a\n");

    write(&streams, 1, piece(2, 0, "e"), 5000).await;
    streams.job_over(everything().job);
    let later = read(Reach::After(newest.end)).await;
    assert_eq!((text(&later.excerpts).as_str(), later.is_complete), ("e", true));
}

#[tokio::test]
async fn a_window_says_how_many_streams_it_leaves_out_and_a_scan_has_them_all() {
    let streams = Streams::new(LogStore::in_memory());
    start(&streams, JOB, false);
    for rank in 0..200 {
        write(&streams, 1, piece(rank, 0, "x\n"), 1).await;
    }
    let window = streams.store().window(everything(), Reach::Newest, 1 << 20).await.unwrap();
    assert_eq!((window.excerpts.len(), window.streams_left_out), (128, 72));
    assert_eq!(
        streams.store().scan(everything(), None, 1 << 20).await.unwrap().excerpts.len(),
        200
    );
}
