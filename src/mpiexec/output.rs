//! Turns the output options of both launchers into one [`Style`].

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;

use crate::run::stdout::Stdout;
use crate::streams::{Field, Pattern, Style};

/// What the options say about the ranks' output.
#[derive(Default)]
pub struct Output {
    /// Holds Hydra's options. Those of Open MPI, below, are laid over it.
    pub style: Style,
    pub tag: Option<Tag>,
    pub timestamp: bool,
    /// Whether labels have the form of Open MPI 5, because `--output` asked for them.
    pub is_version_5: bool,
    pub merge: bool,
    pub files: Option<Files>,
    /// Whether output that goes to [`Self::files`] goes nowhere else.
    pub no_copy: bool,
    /// The value of `--stdout`, if it was given.
    pub stdout: Option<Stdout>,
}

/// What a line's label says about its rank.
#[derive(Clone, Copy)]
pub enum Tag {
    /// `[1,3]`: the world, counted from 1, and the rank.
    Process,
    /// `[3]`
    Rank,
}

/// Where each rank's output is kept.
pub enum Files {
    /// `DIR/1/rank.3/stdout`, or without the world's number `DIR/rank.3/stdout`.
    Directory { path: OsString, by_world: bool },
    /// `NAME.1.3.out`
    Named(OsString),
}

impl Output {
    /// Returns whether the ranks' stdout is written to files, whether or not it is also printed.
    pub fn writes_stdout_to_files(&self) -> bool {
        self.files.is_some() || self.style.stdout_file.is_some()
    }

    /// Returns the style for a job of this many ranks.
    pub fn into_style(self, ranks: u32) -> Style {
        let mut style = Style { merged: self.merge, ..self.style.clone() };
        if self.tag.is_some() || self.timestamp {
            style.label = Some(self.label());
        }
        if let Some(files) = &self.files {
            // Ranks are filled with zeros, so that the files are listed in order.
            let rank = Field::PaddedRank(ranks.to_string().len());
            style.stdout_file = Some(files.pattern(rank, "out"));
            style.stderr_file = Some(files.pattern(rank, "err"));
            style.copy_files = !self.no_copy;
            style.make_directories = true;
        }
        if self.merge {
            style.stderr_file = style.stdout_file.clone();
        }
        style
    }

    fn label(&self) -> Pattern {
        let start = Pattern::default();
        let label = match (self.timestamp, self.is_version_5) {
            (false, _) => start,
            (true, false) => start.field(Field::Now),
            (true, true) => start.text("[").field(Field::Now).text("]"),
        };
        let label = match self.tag {
            None => label,
            Some(Tag::Rank) => label.text("[").field(Field::Rank).text("]"),
            Some(Tag::Process) => {
                label.text("[").field(Field::WorldFromOne).text(",").field(Field::Rank).text("]")
            }
        };
        label.text("<").field(Field::Stream).text(if self.is_version_5 { ">: " } else { ">:" })
    }
}

impl Files {
    /// `stream` is `out` or `err`.
    fn pattern(&self, rank: Field, stream: &str) -> Pattern {
        let start = |path: &OsStr| Pattern::default().text(path.as_bytes());
        let up_to_stream = match self {
            Self::Directory { path, by_world: true } => start(path)
                .text("/")
                .field(Field::WorldFromOne)
                .text("/rank.")
                .field(rank)
                .text("/std"),
            Self::Directory { path, .. } => start(path).text("/rank.").field(rank).text("/std"),
            Self::Named(name) => {
                start(name).text(".").field(Field::WorldFromOne).text(".").field(rank).text(".")
            }
        };
        up_to_stream.text(stream)
    }
}
