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
    /// Output that goes to files is printed as well.
    pub copy_files: bool,
    /// The directories of those files are made if they are missing.
    pub make_directories: bool,
    /// The ranks' stderr is printed on stdout.
    pub merged: bool,
    /// The rank of world 0 that has a terminal of its own. Ours is then raw, so all other lines need a
    /// carriage return there.
    pub pty_rank: Option<u32>,
}

impl Style {
    /// Returns the style that `--label` gives if `label` is true, and the default otherwise.
    pub fn labelled(label: bool) -> Self {
        Self { label: label.then(Pattern::process_label), ..Self::default() }
    }

    /// Puts the time before each line, and before its label.
    pub fn with_timestamps(self) -> Self {
        let rest = self.label.into_iter().flat_map(|label| label.0);
        Self {
            label: Some(Pattern([Part::Field(Field::Received)].into_iter().chain(rest).collect())),
            ..self
        }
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
#[derive(Debug, Clone, Default)]
pub struct Pattern(Vec<Part>);

#[derive(Debug, Clone)]
enum Part {
    Text(Vec<u8>),
    Field(Field),
}

/// Something about a stream that a pattern can show.
#[derive(Debug, Clone, Copy)]
pub enum Field {
    /// Gives `RANK`, or `WORLD.RANK` in a spawned world. In an array, `INDEX:` comes first.
    Process,
    Rank,
    /// Gives the rank with zeros before it, up to this many digits.
    PaddedRank(usize),
    /// Gives the world as Open MPI counts its jobs.
    WorldFromOne,
    /// Gives `stdout` or `stderr`.
    Stream,
    /// Gives the time in UTC, as in `Tue Dec 29 03:37:55 2026`.
    Now,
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
                Some(b'r') => Part::Field(Field::Rank),
                Some(b'g') => Part::Field(Field::World),
                Some(b'p') => Part::Field(Field::Share),
                Some(b'h') => Part::Field(Field::Node),
                Some(b't') => Part::Field(Field::SecondsSince(Instant::now())),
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
        if text.is_empty()
            || pattern.0.iter().any(|part| matches!(part, Part::Field(Field::SecondsSince(_))))
        {
            return Err("a file's name cannot be empty or hold %t".into());
        }
        Ok(pattern)
    }

    /// Returns the pattern of `--label`, such as `[3] `.
    pub fn process_label() -> Self {
        Self::default().text("[").field(Field::Process).text("] ")
    }

    /// Adds fixed text to the end.
    pub fn text(mut self, text: impl AsRef<[u8]>) -> Self {
        self.0.push(Part::Text(text.as_ref().into()));
        self
    }

    /// Adds a field to the end.
    pub fn field(mut self, field: Field) -> Self {
        self.0.push(Part::Field(field));
        self
    }

    /// Fills in the pattern for one stream.
    pub(super) fn render(
        &self,
        RankStream { member, process, kind, .. }: RankStream,
        origin: &Origin,
    ) -> Vec<u8> {
        let show = |field: Field| match field {
            Field::Process => {
                member.map_or_else(|| process.to_string(), |it| format!("{it}:{process}"))
            }
            Field::Rank => process.rank.to_string(),
            Field::PaddedRank(width) => format!("{:0width$}", process.rank),
            Field::World => process.world.to_string(),
            Field::WorldFromOne => (u64::from(process.world) + 1).to_string(),
            Field::Stream => if kind == StreamKind::Stdout { "stdout" } else { "stderr" }.into(),
            Field::Share => origin.share.to_string(),
            // A name that came over the network must not lead a file into another directory.
            Field::Node => origin.node.trim_start_matches('.').replace('/', "_"),
            Field::Now => jiff::Timestamp::now().strftime("%a %b %e %H:%M:%S %Y").to_string(),
            Field::Received => origin.received.map_or("- ".into(), |at| format!("{at:.3} ")),
            Field::SecondsSince(start) => start.elapsed().as_secs().to_string(),
        };
        let render = |part: &Part| match part {
            Part::Text(text) => text.clone(),
            Part::Field(field) => show(*field).into(),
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
        let stream = RankStream { member: None, attempt: 1, process, kind: StreamKind::Stderr };
        let render = |pattern: Pattern| {
            pattern.render(stream, &Origin { share: 2, node: "n3".into(), received: None })
        };
        assert_eq!(render(Pattern::parse(b"%g.%r@%h/%p%%r\xff").unwrap()), b"1.7@n3/2%r\xff");
        let fields = [Field::WorldFromOne, Field::Stream, Field::PaddedRank(3)];
        assert_eq!(
            render(fields.into_iter().fold(Pattern::default(), Pattern::field)),
            b"2stderr007"
        );
        let time = String::from_utf8(render(Pattern::parse(b"%t").unwrap())).unwrap();
        assert!(time.parse::<u64>().is_ok(), "{time}");
        for bad in [&b"%"[..], b"a%q", b"%t", b"", &[b'a'; MAX_BYTES + 1]] {
            assert!(Pattern::parse_file_name(bad).is_err());
        }
    }
}
