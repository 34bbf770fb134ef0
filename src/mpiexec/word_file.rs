//! Reads files that hold options: those of `-configfile`, `--app` and `--tune`.

use std::path::Path;

use mpictl_common::text_file::{self, FileError};

/// Returns the lines that are neither empty nor comments, each with its number. A final backslash
/// continues a line. A comment starts with `#` or, as in Open MPI, with `//`.
pub fn read(path: &Path) -> Result<Vec<(usize, String)>, FileError> {
    let text = text_file::read(path)?;
    let mut lines = (1..).zip(text.lines().map(str::trim));
    let mut joined = Vec::new();
    while let Some((number, line)) = lines.next() {
        if line.is_empty() || line.starts_with('#') || line == "//" || line.starts_with("// ") {
            continue;
        }
        let mut line = line.to_owned();
        while line.ends_with('\\') {
            line.pop();
            line.extend([" ", lines.next().map_or("", |(_, more)| more)]);
        }
        joined.push((number, line));
    }
    Ok(joined)
}

/// Splits a line into words as a shell does, and leaves out a `#` comment at its end.
pub fn split(line: &str) -> Result<Vec<String>, String> {
    let words = shlex::split(line).ok_or("a quote is not closed")?;
    if words.iter().any(|word| word.contains(char::REPLACEMENT_CHARACTER)) {
        return Err("this is not UTF-8; save it as UTF-8".into());
    }
    Ok(words)
}
