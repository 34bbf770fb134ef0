//! Merges many streams into one without splicing their lines. It does no I/O, and the caller gives
//! it the time.
//!
//! While one source's line is unfinished, the output of the others is held, in order of arrival. It
//! is released when the line ends, grows too long, or has kept the others waiting too long. In the
//! last two cases, labelled output and notices start a new line. Unlabelled output continues on the
//! same line, because no byte may be added to it.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use bytes::Bytes;
use memchr::{memchr_iter, memrchr};
use mpictl_common::ids::ProcessId;
use mpictl_proto::v1::StreamKind;

use super::pattern::{Origin, Pattern};

/// The longest unfinished line that other sources wait for.
const MAX_LINE_BYTES: usize = 64 << 10;
/// The longest time that a chunk is held.
const MAX_HOLD: Duration = Duration::from_millis(500);

/// The most output that is held. Past this, it is released although the line is unfinished.
const MAX_HELD_BYTES: usize = 24 << 20;

/// How much a held chunk counts for beyond its data, which bounds the number of small ones.
const CHUNK_OVERHEAD_BYTES: usize = 256;

/// Names the stdout or the stderr of one rank in one attempt.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct RankStream {
    /// The index of the rank's job, if that is a member of an array.
    pub member: Option<u32>,
    pub attempt: u32,
    pub process: ProcessId,
    pub kind: StreamKind,
}

/// Who wrote a chunk: a rank, or mpictl itself.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Source {
    Rank(RankStream),
    Launcher,
}

/// Consecutive bytes from one source.
#[derive(Clone)]
pub struct Chunk {
    pub source: Source,
    pub origin: Origin,
    pub data: Bytes,
    /// The stream ends here, so an unfinished line at the end of `data` will not be continued.
    pub closed: bool,
}

impl Chunk {
    pub fn new(source: Source, data: Bytes, closed: bool) -> Self {
        Self { source, origin: Origin::default(), data, closed }
    }

    /// Makes a chunk that holds one line of mpictl's own.
    pub fn notice(line: String) -> Self {
        Self::new(Source::Launcher, (line + "\n").into(), false)
    }
}

/// The unfinished line at the end of the merged output.
struct OpenLine {
    source: Source,
    length: usize,
    closed: bool,
}

/// Takes chunks from any source with [`Self::push`], and gives the merged bytes with
/// [`Self::take`].
#[derive(Default)]
pub struct LineMerger {
    label: Option<Pattern>,
    open: Option<OpenLine>,
    /// The held chunks by serial number, each with the time at which it arrived.
    held: BTreeMap<u64, (Duration, Chunk)>,
    held_by_source: BTreeSet<(Source, u64)>,
    held_bytes: usize,
    serial: u64,
    ready: Vec<Bytes>,
}

impl LineMerger {
    pub fn new(label: Option<Pattern>) -> Self {
        Self { label, ..Self::default() }
    }

    /// Adds a chunk. It is held if another source's line is unfinished.
    pub fn push(&mut self, mut chunk: Chunk, now: Duration) {
        if self.held.is_empty() && self.owner().is_none_or(|owner| owner == chunk.source) {
            return self.emit(chunk);
        }
        // The data is copied, because a slice would keep the whole of its message in memory.
        chunk.data = Bytes::copy_from_slice(&chunk.data);
        self.serial += 1;
        self.hold(self.serial, now, chunk);
        self.release(now);
    }

    /// Returns the time at which [`Self::release`] will have something to release.
    pub fn deadline(&self) -> Option<Duration> {
        self.held.first_key_value().map(|(_, (arrival, _))| *arrival + MAX_HOLD)
    }

    /// Releases the held chunks that need wait no longer.
    pub fn release(&mut self, now: Duration) {
        while let Some((&oldest, &(arrival, _))) = self.held.first_key_value() {
            if let Some(owner) = self.owner() {
                let next = self.held_by_source.range((owner, 0)..=(owner, u64::MAX)).next();
                if let Some(&(_, serial)) = next {
                    self.continue_line(serial);
                    continue;
                }
                if now < arrival + MAX_HOLD && self.held_bytes <= MAX_HELD_BYTES {
                    return;
                }
            }
            if let Some((_, chunk)) = self.unhold(oldest) {
                self.emit(chunk);
            }
        }
    }

    /// Releases everything, and puts `final_message` at the very end.
    pub fn finish(&mut self, final_message: Option<String>) {
        self.release(Duration::MAX);
        if let Some(line) = final_message {
            self.emit(Chunk::notice(line));
        } else if self.label.is_some() && self.open.take().is_some() {
            self.ready.push(Bytes::from_static(b"\n"));
        }
    }

    /// Removes and returns the bytes that are ready to be written.
    pub fn take(&mut self) -> Vec<Bytes> {
        std::mem::take(&mut self.ready)
    }

    /// Returns the source whose unfinished line the others wait for.
    fn owner(&self) -> Option<Source> {
        let line = self.open.as_ref()?;
        (!line.closed && line.length <= MAX_LINE_BYTES).then_some(line.source)
    }

    /// Releases a held chunk of the unfinished line's source, up to its last newline. The start of
    /// a further line stays held, or else one source could keep all the others waiting.
    fn continue_line(&mut self, serial: u64) {
        let Some((arrival, mut chunk)) = self.unhold(serial) else { return };
        match memrchr(b'\n', &chunk.data) {
            Some(newline) if newline + 1 < chunk.data.len() => {
                let rest = Bytes::copy_from_slice(&chunk.data.split_off(newline + 1));
                self.hold(
                    serial,
                    arrival,
                    Chunk { data: rest, origin: chunk.origin.clone(), ..chunk },
                );
                self.emit(chunk);
            }
            _ => self.emit(chunk),
        }
    }

    fn hold(&mut self, serial: u64, arrival: Duration, chunk: Chunk) {
        self.held_bytes += chunk.data.len() + CHUNK_OVERHEAD_BYTES;
        self.held_by_source.insert((chunk.source, serial));
        self.held.insert(serial, (arrival, chunk));
    }

    fn unhold(&mut self, serial: u64) -> Option<(Duration, Chunk)> {
        let (arrival, chunk) = self.held.remove(&serial)?;
        self.held_bytes -= chunk.data.len() + CHUNK_OVERHEAD_BYTES;
        self.held_by_source.remove(&(chunk.source, serial));
        Some((arrival, chunk))
    }

    /// Appends a chunk to the output, with labels if they are wanted.
    fn emit(&mut self, Chunk { source, origin, data, closed }: Chunk) {
        let continued = self.open.as_ref().filter(|line| line.source == source);
        let written = continued.map(|line| line.length);
        if data.is_empty() && written.is_none() {
            return;
        }
        if self.open.is_some()
            && written.is_none()
            && (self.label.is_some() || source == Source::Launcher)
        {
            self.ready.push(Bytes::from_static(b"\n"));
        }
        let length = match memrchr(b'\n', &data) {
            Some(newline) => data.len() - newline - 1,
            None => written.unwrap_or(0) + data.len(),
        };
        self.open = (length > 0).then_some(OpenLine { source, length, closed });
        match source {
            _ if data.is_empty() => {}
            Source::Rank(stream) if let Some(label) = &self.label => {
                self.ready.push(labelled(&label.render(stream, &origin), &data, written.is_some()));
            }
            _ => self.ready.push(data),
        }
    }
}

/// Puts `label` before each line of `data`. With `mid_line`, the first line continues one that
/// already has its label.
fn labelled(label: &[u8], data: &[u8], mid_line: bool) -> Bytes {
    let mut out = Vec::with_capacity(data.len() + label.len() * (data.len() / 32 + 1));
    let mut start = 0;
    for end in memchr_iter(b'\n', data).map(|newline| newline + 1).chain([data.len()]) {
        if end > start && (start > 0 || !mid_line) {
            out.extend_from_slice(label);
        }
        out.extend_from_slice(&data[start..end]);
        start = end;
    }
    out.into()
}

#[cfg(test)]
mod tests {
    use super::*;

    const START: Duration = Duration::ZERO;

    fn chunk(rank: usize, data: impl AsRef<[u8]>, closed: bool) -> Chunk {
        let process = ProcessId { world: 0, rank: rank as u32 };
        let source = Source::Rank(RankStream {
            member: None,
            attempt: 1,
            process,
            kind: StreamKind::Stdout,
        });
        Chunk::new(source, Bytes::copy_from_slice(data.as_ref()), closed)
    }

    fn text(merger: &mut LineMerger) -> String {
        String::from_utf8(merger.take().concat()).unwrap()
    }

    #[test]
    fn a_prompt_shows_at_once_and_keeps_others_waiting_only_briefly() {
        for (label, prompt, rest) in [(false, "? ", "b\na"), (true, "[0] ? ", "\n[1] b\n[0] a\n")] {
            let mut merger = LineMerger::new(label.then(Pattern::process_label));
            merger.push(chunk(0, "? ", false), START);
            merger.push(chunk(1, "b\n", false), START);
            assert_eq!((text(&mut merger), merger.deadline()), (prompt.into(), Some(MAX_HOLD)));
            merger.release(MAX_HOLD);
            merger.push(chunk(0, "a", false), MAX_HOLD);
            merger.finish(None);
            assert_eq!(text(&mut merger), rest);
        }
    }

    #[test]
    fn nobody_waits_for_a_closed_or_overlong_line_or_beyond_the_memory_bound() {
        let (long, flood) = (vec![b'a'; MAX_LINE_BYTES + 1], vec![b'\n'; MAX_HELD_BYTES]);
        for chunks in [
            vec![chunk(0, "a", false), chunk(1, "b\n", false), chunk(0, "", true)],
            vec![chunk(0, long, false), chunk(1, "b\n", false)],
            vec![chunk(0, "a", false), chunk(1, flood, false)],
        ] {
            let mut merger = LineMerger::new(None);
            chunks.into_iter().for_each(|chunk| merger.push(chunk, START));
            assert_eq!(merger.deadline(), None);
        }
    }

    #[test]
    fn the_launcher_speaks_on_lines_of_its_own() {
        let mut merger = LineMerger::new(None);
        merger.push(chunk(0, "a", false), START);
        merger.push(Chunk::notice("note".into()), START);
        merger.push(chunk(0, "b\nc", false), START);
        merger.finish(Some("verdict".into()));
        assert_eq!(text(&mut merger), "ab\nnote\nc\nverdict\n");
    }

    /// Merges four ranks that each write lines of their own letter, cut anywhere and up to `step`
    /// milliseconds apart. Returns what each wrote, and the merged text.
    fn merge_at_random(seed: u64, label: bool, step: u64) -> (Vec<String>, String) {
        let mut random = fastrand::Rng::with_seed(seed);
        let mut line = |letter: &str| letter.repeat(random.usize(1..20)) + "\n";
        let texts = ["a", "b", "c", "d"].map(|c| (0..20).map(|_| line(c)).collect::<String>());
        let mut left = texts.each_ref().map(String::as_str);
        let (mut merger, mut now) = (LineMerger::new(label.then(Pattern::process_label)), START);
        while left.iter().any(|text| !text.is_empty()) {
            let rank = random.usize(..4);
            let data;
            (data, left[rank]) = left[rank].split_at(random.usize(..30).min(left[rank].len()));
            now += Duration::from_millis(random.u64(..=step));
            merger.push(chunk(rank, data, left[rank].is_empty()), now);
            assert!(merger.deadline().is_none_or(|deadline| deadline > now), "seed {seed}");
        }
        assert_eq!(merger.held_bytes, 0, "seed {seed}");
        (texts.into(), text(&mut merger))
    }

    #[test]
    fn lines_that_end_in_time_come_out_whole_and_in_order() {
        for seed in 0..200 {
            let (texts, merged) = merge_at_random(seed, false, 2);
            for text in texts {
                let own = merged.split_inclusive('\n').filter(|line| line.starts_with(&text[..1]));
                assert_eq!(own.collect::<String>(), text, "seed {seed}");
            }
        }
    }

    #[test]
    fn late_lines_gain_no_byte_unlabelled_and_keep_their_label_otherwise() {
        let sorted = |text: String| {
            let mut bytes = text.into_bytes();
            bytes.sort_unstable();
            bytes
        };
        for seed in 0..200 {
            let (texts, merged) = merge_at_random(seed, false, 400);
            assert_eq!(sorted(merged), sorted(texts.concat()), "seed {seed}");
            let (texts, merged) = merge_at_random(seed, true, 400);
            for (rank, text) in texts.iter().enumerate() {
                let own =
                    merged.lines().filter_map(|line| line.strip_prefix(&format!("[{rank}] ")));
                assert_eq!(own.collect::<String>(), text.replace('\n', ""), "seed {seed}");
            }
        }
    }
}
