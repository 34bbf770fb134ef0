//! Cuts one stream of one rank into pieces that end where lines do. It does no I/O.

use std::mem;
use std::time::Duration;

use bytes::Bytes;
use mpictl_common::ids::ProcessId;
use mpictl_proto::v1 as pb;

/// The longest line that is sure to stay whole. A longer one is sent in several pieces.
pub const MAX_LINE_BYTES: usize = 64 << 10;
/// How long an unfinished line, such as a prompt, waits for its end.
const PARTIAL_LINE_DELAY: Duration = Duration::from_millis(50);
/// C's stdio writes to a pipe in blocks of this size, wherever in a line that falls.
pub const STDIO_BLOCK: usize = 4096;
/// How many characters at the start of two lines must agree for them to look alike.
const COMPARED_CHARACTERS: usize = 8;

#[derive(Debug)]
pub struct LineSplitter {
    process: ProcessId,
    stream: pb::StreamKind,
    /// Whether other ranks write too. If so, a line that is sent early could be spliced with
    /// theirs.
    has_other_ranks: bool,
    /// The offset in the stream at which `tail` begins.
    offset: u64,
    /// The unfinished line. It holds no memory when there is none.
    tail: Vec<u8>,
    /// When to send the tail. It is `None` for a tail that stdio cut, which waits for its end.
    due: Option<Duration>,
    /// Whether the last piece ended in the middle of a line.
    mid_line: bool,
    /// When the last read came, if it was of whole blocks and ended in the middle of a line.
    block_read_at: Option<Duration>,
    /// Whether such a read was followed by a pause and then by another, with only blocks since.
    writes_blocks: bool,
    /// Whether a user is typing at this stream, so that no byte may wait for the rest of its line.
    is_screen: bool,
}

impl LineSplitter {
    pub fn new(process: ProcessId, stream: pb::StreamKind, has_other_ranks: bool) -> Self {
        Self {
            process,
            stream,
            has_other_ranks,
            offset: 0,
            tail: Vec::new(),
            due: None,
            mid_line: false,
            block_read_at: None,
            writes_blocks: false,
            is_screen: false,
        }
    }

    /// Makes the splitter for a rank's own terminal, which holds nothing back.
    pub fn for_screen(process: ProcessId) -> Self {
        Self { is_screen: true, ..Self::new(process, pb::StreamKind::Stdout, false) }
    }

    pub fn is_of(&self, process: ProcessId, stream: pb::StreamKind) -> bool {
        (self.process, self.stream) == (process, stream)
    }

    pub fn held_bytes(&self) -> usize {
        self.tail.len()
    }

    /// Returns when to read again, and to call `take_overdue` if that read finds nothing.
    pub fn due(&self) -> Option<Duration> {
        self.due
    }

    /// Takes the result of one read, of at most [`MAX_LINE_BYTES`], and returns the finished lines.
    pub fn push(&mut self, data: &[u8], now: Duration) -> Option<pb::Piece> {
        if self.is_screen {
            return Some(self.piece(data, false));
        }
        let was_cut = !self.tail.is_empty() && self.due.is_none();
        let line_end = memchr::memrchr(b'\n', data).map(|index| index + 1);
        let too_long = self.tail.len() + data.len() > MAX_LINE_BYTES;
        let (whole, rest) =
            data.split_at(line_end.unwrap_or(if too_long { data.len() } else { 0 }));
        let piece = (!whole.is_empty()).then(|| self.piece(whole, false));
        self.tail.extend_from_slice(rest);
        let is_blocks = data.len().is_multiple_of(STDIO_BLOCK);
        let after_pause = self.block_read_at.is_some_and(|at| at + PARTIAL_LINE_DELAY <= now);
        self.writes_blocks = is_blocks && (self.writes_blocks || after_pause);
        self.block_read_at = (is_blocks && !self.tail.is_empty()).then_some(now);
        // A prompt can end a block too, so the size alone does not show that stdio cut the line.
        let cut = self.has_other_ranks
            && is_blocks
            && !ends_like_a_prompt(&self.tail)
            && (self.writes_blocks
                || piece.as_ref().map_or(was_cut, |it| starts_like_one_of(&self.tail, &it.data)));
        self.due = (!self.tail.is_empty() && !cut).then(|| now + PARTIAL_LINE_DELAY);
        piece
    }

    /// Returns the unfinished line if it has waited long enough. Call it after a read that found
    /// nothing.
    pub fn take_overdue(&mut self, now: Duration) -> Option<pb::Piece> {
        self.due.take_if(|due| *due <= now).map(|_| self.piece(&[], false))
    }

    /// Ends the stream. Returns a last piece only if there is a line to finish.
    pub fn close(&mut self) -> Option<pb::Piece> {
        self.due = None;
        (self.mid_line || !self.tail.is_empty()).then(|| self.piece(&[], true))
    }

    /// Makes a piece of the tail followed by `more`.
    fn piece(&mut self, more: &[u8], closed: bool) -> pb::Piece {
        let data = Bytes::from([&mem::take(&mut self.tail), more].concat());
        let offset = self.offset;
        self.offset += data.len() as u64;
        self.mid_line = !closed && !data.ends_with(b"\n");
        let (process, stream) = (Some(self.process.into()), self.stream.into());
        pb::Piece { process, stream, offset, data, closed, lz4_length: None }
    }
}

fn ends_like_a_prompt(tail: &[u8]) -> bool {
    tail.ends_with(b"? ") || tail.ends_with(b"> ")
}

/// Whether `tail` starts as one of `lines` does, apart from numbers and spaces. A program's reports
/// repeat a few forms, and a prompt has a form of its own. Only the last block is searched, which keeps a flood cheap.
fn starts_like_one_of(tail: &[u8], lines: &[u8]) -> bool {
    fn form(text: &[u8]) -> impl Iterator<Item = &u8> {
        text.iter().filter(|byte| !byte.is_ascii_digit() && !b" \t.+-".contains(byte))
    }
    let start: Vec<_> = form(tail).take(COMPARED_CHARACTERS).collect();
    let is_alike = |line| form(line).take(start.len()).eq(start.iter().copied());
    lines[lines.len().saturating_sub(STDIO_BLOCK)..].rsplit(|byte| *byte == b'\n').any(is_alike)
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn lines(has_other_ranks: bool) -> LineSplitter {
        LineSplitter::new(ProcessId::default(), pb::StreamKind::Stdout, has_other_ranks)
    }

    #[test]
    fn a_prompt_goes_out_after_quiet_and_is_closed_later() {
        let mut lines = lines(true);
        assert_eq!(lines.push(b"hello\nname? ", Duration::ZERO).unwrap().data, "hello\n");
        assert_eq!(lines.take_overdue(PARTIAL_LINE_DELAY / 2), None);
        assert_eq!(lines.take_overdue(PARTIAL_LINE_DELAY).unwrap().data, "name? ");
        let last = lines.close().unwrap();
        assert!(last.closed && last.data.is_empty() && last.offset == 12);
    }

    #[test]
    fn a_stream_of_whole_lines_needs_no_closing() {
        let mut lines = lines(true);
        assert!(lines.push(b"hello\n", Duration::ZERO).is_some());
        assert_eq!((lines.due(), lines.close()), (None, None));
    }

    #[test]
    fn a_line_cut_by_stdio_waits_only_if_it_could_be_spliced() {
        let mut block = [b'x'; STDIO_BLOCK];
        block[10] = b'\n';
        for has_other_ranks in [false, true] {
            let mut lines = lines(has_other_ranks);
            lines.push(&block, Duration::ZERO);
            lines.push(&[b'x'; STDIO_BLOCK], Duration::ZERO);
            assert_eq!(lines.take_overdue(100 * PARTIAL_LINE_DELAY).is_none(), has_other_ranks);
        }
    }

    /// Makes `size` bytes of numbered lines that end with `tail`.
    fn report_ending_in(tail: &str, size: usize) -> Vec<u8> {
        let mut text: Vec<u8> =
            (0..size).flat_map(|n| format!("step {n}: ok\n").into_bytes()).collect();
        text.truncate(size - tail.len() - 1);
        [&text, &b"\n"[..], tail.as_bytes()].concat()
    }

    #[test]
    fn a_prompt_goes_out_whatever_the_size_of_the_write_that_it_ends() {
        let sizes = [1, 2, 16, 17, 32].map(|blocks| blocks * STDIO_BLOCK);
        for size in sizes.into_iter().flat_map(|size| [size - 1, size, size + 1]) {
            for prompt in ["name? ", "Password: ", "> ", "press a key", "step 7? "] {
                let mut lines = lines(true);
                for read in report_ending_in(prompt, size).chunks(MAX_LINE_BYTES) {
                    lines.push(read, Duration::ZERO);
                }
                let sent = lines.take_overdue(PARTIAL_LINE_DELAY).map(|piece| piece.data);
                assert_eq!(sent, Some(prompt.into()), "after {size} bytes");
            }
        }
    }

    #[test]
    fn a_slow_writer_of_blocks_keeps_its_lines_whole() {
        let mut lines = lines(true);
        for (second, tail) in (0..).zip(["step 99", "any words", "s"]) {
            let now = Duration::from_secs(second);
            lines.push(&report_ending_in(tail, STDIO_BLOCK), now);
            assert_eq!(lines.take_overdue(now + 10 * PARTIAL_LINE_DELAY), None, "{tail}");
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 64, ..ProptestConfig::default() })]

        #[test]
        fn every_byte_arrives_and_only_long_lines_are_cut(
            lengths in vec(prop_oneof![0..100usize, MAX_LINE_BYTES - 2..MAX_LINE_BYTES + 3], 0..8),
            read in 1000..=MAX_LINE_BYTES,
        ) {
            let text = lengths.iter().map(|n| vec![b'x'; *n]).collect::<Vec<_>>().join(&b'\n');
            let mut lines = lines(true);
            let mut pieces: Vec<_> =
                text.chunks(read).filter_map(|data| lines.push(data, Duration::ZERO)).collect();
            pieces.extend(lines.close());
            let mut received = Vec::new();
            for piece in pieces {
                prop_assert_eq!(piece.offset, received.len() as u64);
                prop_assert!(piece.closed || piece.data.ends_with(b"\n") || piece.data.len() > MAX_LINE_BYTES);
                received.extend_from_slice(&piece.data);
            }
            prop_assert!(received == text);
        }
    }
}
