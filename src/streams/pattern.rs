//! Templates for text that depends on where output came from: the label of a line, or the name of a
//! file.

use std::sync::Arc;
use std::time::Instant;

use mpictl_proto::v1::StreamKind;

use super::merge::RankStream;

/// The longest pattern. It is limited because a label is added to every line held in memory.
const MAX_BYTES: usize = 1024;

/// Says how the ranks' output is labelled and where it goes. By default it goes unchanged to this
/// process's stdout and stderr.
#[derive(Debug, Clone, Default)]
pub struct Style {
    pub label: Option<Pattern>,
    pub stdout_file: Option<Pattern>,
    pub stderr_file: Option<Pattern>,
}

impl Style {
    /// Returns the style that `--label` gives if `label` is true, and the default otherwise.
    pub fn labelled(label: bool) -> Self {
        Self { label: label.then(Pattern::process_label), ..Self::default() }
    }

    /// Puts the time before each line, and before its label.
    pub fn with_timestamps(self) -> Self {
        let rest = self.label.into_iter().flat_map(|label| label.0);
        Self { label: Some(Pattern([Part::Received].into_iter().chain(rest).collect())), ..self }
    }

    /// Returns the pattern that names this stream's files, or `None` if it does not go to files.
    pub(super) fn file(&self, kind: StreamKind) -> Option<&Pattern> {
        if kind == StreamKind::Stdout { &self.stdout_file } else { &self.stderr_file }.as_ref()
    }
}

/// The share that a piece of output came from. Stored output does not record it, so there `share`
/// and `node` have their default values.
#[derive(Debug, Clone, Default)]
pub struct Origin {
    pub share: u32,
    pub node: Arc<str>,
    /// When the coordinator received the output. It is known only for stored output.
    pub received: Option<jiff::Timestamp>,
}

/// A template, which is filled in for each stream.
#[derive(Debug, Clone)]
pub struct Pattern(Vec<Part>);

#[derive(Debug, Clone)]
enum Part {
    Text(Vec<u8>),
    /// Gives `RANK`, or `WORLD.RANK` in a spawned world.
    Process,
    /// Gives Open MPI's `[JOB,RANK]<STREAM>:`, which counts worlds from 1.
    Tag,
    Rank,
    World,
    Share,
    Node,
    SecondsSince(Instant),
    /// Gives the time at which the coordinator received the line, and a space.
    Received,
}

impl Pattern {
    /// Parses a pattern as Hydra writes it, with `%r`, `%g`, `%p`, `%h`, `%t` and `%%`.
    pub fn parse(text: &[u8]) -> Result<Self, String> {
        if text.len() > MAX_BYTES {
            return Err(format!("a pattern takes at most {MAX_BYTES} bytes"));
        }
        let (mut parts, mut rest) = (Vec::new(), text);
        while let Some(at) = memchr::memchr(b'%', rest) {
            parts.push(Part::Text(rest[..at].into()));
            parts.push(match rest.get(at + 1) {
                Some(b'r') => Part::Rank,
                Some(b'g') => Part::World,
                Some(b'p') => Part::Share,
                Some(b'h') => Part::Node,
                Some(b't') => Part::SecondsSince(Instant::now()),
                Some(b'%') => Part::Text(b"%".into()),
                _ => return Err("a pattern knows only %r, %g, %p, %h, %t and %%".into()),
            });
            rest = &rest[at + 2..];
        }
        parts.push(Part::Text(rest.into()));
        Ok(Self(parts))
    }

    /// Parses a pattern that names files. It refuses `%t`, which would keep making new files.
    pub fn parse_file_name(text: &[u8]) -> Result<Self, String> {
        let pattern = Self::parse(text)?;
        if text.is_empty() || pattern.0.iter().any(|part| matches!(part, Part::SecondsSince(_))) {
            return Err("a file's name cannot be empty or hold %t".into());
        }
        Ok(pattern)
    }

    /// Returns the pattern of `--label`, such as `[3] `.
    pub fn process_label() -> Self {
        Self(vec![Part::Text(b"[".into()), Part::Process, Part::Text(b"] ".into())])
    }

    /// Returns the pattern of `--tag-output`, such as `[1,3]<stdout>:`.
    pub fn open_mpi_tag() -> Self {
        Self(vec![Part::Tag])
    }

    /// Fills in the pattern for one stream.
    pub(super) fn render(
        &self,
        RankStream { process, kind, .. }: RankStream,
        origin: &Origin,
    ) -> Vec<u8> {
        let render = |part: &Part| match part {
            Part::Text(text) => text.clone(),
            Part::Process => process.to_string().into(),
            Part::Tag => {
                let stream = if kind == StreamKind::Stdout { "stdout" } else { "stderr" };
                format!("[{},{}]<{stream}>:", u64::from(process.world) + 1, process.rank).into()
            }
            Part::Rank => process.rank.to_string().into(),
            Part::World => process.world.to_string().into(),
            Part::Share => origin.share.to_string().into(),
            // A name that came over the network must not lead a file into another directory.
            Part::Node => origin.node.trim_start_matches('.').replace('/', "_").into(),
            Part::Received => origin.received.map_or("- ".into(), |at| format!("{at:.3} ").into()),
            Part::SecondsSince(start) => start.elapsed().as_secs().to_string().into(),
        };
        self.0.iter().flat_map(render).collect()
    }
}

#[cfg(test)]
mod tests {
    use mpictl_common::ids::ProcessId;

    use super::*;

    #[test]
    fn every_field_is_filled_in_and_others_are_refused() {
        let process = ProcessId { world: 1, rank: 7 };
        let stream = RankStream { attempt: 1, process, kind: StreamKind::Stderr };
        let render = |pattern: Pattern| {
            pattern.render(stream, &Origin { share: 2, node: "n3".into(), received: None })
        };
        assert_eq!(render(Pattern::parse(b"%g.%r@%h/%p%%r\xff").unwrap()), b"1.7@n3/2%r\xff");
        assert_eq!(render(Pattern::open_mpi_tag()), b"[2,7]<stderr>:");
        let time = String::from_utf8(render(Pattern::parse(b"%t").unwrap())).unwrap();
        assert!(time.parse::<u64>().is_ok(), "{time}");
        for bad in [&b"%"[..], b"a%q", b"%t", b"", &[b'a'; MAX_BYTES + 1]] {
            assert!(Pattern::parse_file_name(bad).is_err());
        }
    }
}
