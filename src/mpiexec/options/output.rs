//! The options for the ranks' input and output.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;

use clap::ValueEnum;

use super::Owner::{Both, Hydra, OpenMpi};
use super::{Row, applied, refused};
use crate::mpiexec::output::{Files, Output, Tag};
use crate::mpiexec::parser::Line;
use crate::mpiexec::values::{Values, set, split_at_equals};
use crate::run::stdout::Stdout;
use crate::streams::Pattern;

const NO_XML: &str = "write --tag-output, or `mpictl run --result-file FILE` for a result in JSON";

pub const ROWS: &[Row] = &[
    applied("l prepend-rank", 0, Hydra, |line, _| label(line, Pattern::process_label())),
    applied("prepend-pattern", 1, Hydra, |line, values| {
        label(line, Pattern::parse(values.word()?.as_bytes())?)
    }),
    applied("outfile-pattern outfile", 1, Hydra, |line, values| {
        set(&mut line.all.output.style.stdout_file, file_name(values)?)
    }),
    applied("errfile-pattern errfile", 1, Hydra, |line, values| {
        set(&mut line.all.output.style.stderr_file, file_name(values)?)
    }),
    applied("print-all-exitcodes", 0, Hydra, |line, _| set(&mut line.all.list_exit_codes, true)),
    refused("output-from", 1, Hydra, "write -outfile-pattern out.%r, and read that rank's file"),
    applied("tag-output", 0, OpenMpi, |line, _| set(&mut line.all.output.tag, Some(Tag::Process))),
    applied("timestamp-output", 0, OpenMpi, |line, _| set(&mut line.all.output.timestamp, true)),
    applied("merge-stderr-to-stdout", 0, OpenMpi, |line, _| set(&mut line.all.output.merge, true)),
    applied("output-filename output-directory", 1, OpenMpi, |line, values| {
        let word = values.path()?.into_os_string();
        let (path, qualifiers) = split_qualifiers(&word);
        line.all.output.files = Some(Files::Directory { path: not_empty(path)?, by_world: true });
        qualify(&mut line.all.output, &qualifiers)
    }),
    applied("output", 1, OpenMpi, |line, values| {
        let word = values.word()?;
        let (directives, qualifiers) = split_qualifiers(&word);
        for directive in directives.as_bytes().split(|byte| *byte == b',') {
            direct(&mut line.all.output, OsStr::from_bytes(directive))?;
        }
        qualify(&mut line.all.output, &qualifiers)
    }),
    applied("stdin", 1, OpenMpi, |line, values| {
        let rank = match values.text()? {
            text if text.eq_ignore_ascii_case("none") => None,
            text => Some(text.parse().map_err(|_| {
                format!("{text:?} is not one rank or none; let several ranks read a file instead")
            })?),
        };
        set(&mut line.all.stdin_rank, Some(rank))
    }),
    applied("stdout", 1, Both, |line, values| {
        let text = values.text()?;
        let kind =
            Stdout::from_str(&text, true).map_err(|_| format!("{text:?} is not pipe or pty"));
        set(&mut line.all.output.stdout, Some(kind?))
    }),
    refused("xml", 0, OpenMpi, NO_XML),
    refused("xml-file", 1, OpenMpi, NO_XML),
    refused(
        "xterm",
        1,
        OpenMpi,
        "write `xterm -e PROGRAM` as the program, or --output-filename DIR",
    ),
];

fn label(line: &mut Line, pattern: Pattern) -> Result<(), String> {
    line.all.output.tag = None;
    set(&mut line.all.output.style.label, Some(pattern))
}

fn file_name(values: &mut Values) -> Result<Option<Pattern>, String> {
    Pattern::parse_file_name(values.path()?.as_os_str().as_bytes()).map(Some)
}

fn not_empty(path: &OsStr) -> Result<OsString, String> {
    if path.is_empty() { Err("a path is missing".into()) } else { Ok(path.into()) }
}

/// Splits a value at its first colon.
fn split_qualifiers(word: &OsStr) -> (&OsStr, String) {
    let mut parts = word.as_bytes().splitn(2, |byte| *byte == b':');
    let first = OsStr::from_bytes(parts.next().unwrap_or_default());
    (first, String::from_utf8_lossy(parts.next().unwrap_or_default()).to_ascii_lowercase())
}

/// Applies one directive of `--output`. As in Open MPI, its name may be cut short.
fn direct(output: &mut Output, directive: &OsStr) -> Result<(), String> {
    let (name, path) = split_at_equals(directive);
    let name = name.to_string_lossy().to_ascii_lowercase();
    let is = |whole: &str, least: usize| name.len() >= least && whole.starts_with(&name);
    output.is_version_5 = true;
    match path {
        None if name.is_empty() => {}
        None if is("tag", 2) => output.tag = Some(Tag::Process),
        None if is("rank", 1) => output.tag = Some(Tag::Rank),
        None if is("timestamp", 2) => output.timestamp = true,
        None if is("merge-stderr-to-stdout", 1) => output.merge = true,
        Some(path) if is("directory", 1) => {
            output.files = Some(Files::Directory { path: not_empty(&path)?, by_world: true });
        }
        Some(path) if is("filename", 1) => output.files = Some(Files::Named(not_empty(&path)?)),
        _ => {
            return Err(format!(
                "{directive:?} is not one of tag, rank, timestamp, merge, dir=DIR, file=NAME; for \
                 the node's name, write -prepend-pattern '%h %r: '"
            ));
        }
    }
    Ok(())
}

fn qualify(output: &mut Output, qualifiers: &str) -> Result<(), String> {
    for qualifier in qualifiers.split([':', ',']) {
        match (qualifier, &mut output.files) {
            ("nocopy", _) => output.no_copy = true,
            ("copy", _) => output.no_copy = false,
            ("nojobid", Some(Files::Directory { by_world, .. })) => *by_world = false,
            // An unfinished line is never held for long.
            ("" | "raw", _) => {}
            _ => return Err(format!("{qualifier:?} is not one of nocopy, nojobid, raw")),
        }
    }
    Ok(())
}
