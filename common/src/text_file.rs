//! Reads small text files as people save them. A file may be UTF-8 with or without a byte-order
//! mark, or UTF-16 with one, as Windows writes it. It may use any of the three line endings.

use std::fmt::Display;
use std::fs::File;
use std::io::Read;
use std::path::Path;

use crate::units::Size;

/// The largest file that is read. It has room for a line for each of a million ranks.
pub const MAX_BYTES: Size = Size(32 << 20);

/// An error in a file. Its text names the file, and the line if there is one.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct FileError(String);

impl FileError {
    /// Makes an error about the file as a whole.
    pub fn new(path: &Path, cause: impl Display) -> Self {
        Self(format!("{}: {cause}", path.display()))
    }

    /// Makes an error about one line. Lines are numbered from 1.
    pub fn at(path: &Path, line: usize, cause: impl Display) -> Self {
        Self(format!("{}:{line}: {cause}", path.display()))
    }
}

/// Returns the file's text, with every line ending turned into a line feed.
pub fn read(path: &Path) -> Result<String, FileError> {
    let mut bytes = Vec::new();
    File::open(path)
        .and_then(|file| file.take(MAX_BYTES.0 + 1).read_to_end(&mut bytes))
        .map_err(|error| FileError::new(path, format!("cannot be read: {error}")))?;
    if bytes.len() as u64 > MAX_BYTES.0 {
        return Err(FileError::new(path, format!("is larger than the limit of {MAX_BYTES}")));
    }
    // What cannot be decoded becomes U+FFFD, so that a comment in an old code page does no harm.
    let (text, ..) = encoding_rs::UTF_8.decode(&bytes);
    // A file that was joined from several has byte-order marks in the middle too.
    let text = text.replace('\u{feff}', "").replace("\r\n", "\n").replace('\r', "\n");
    match text.split('\n').position(|line| line.contains('\0')) {
        Some(index) => Err(FileError::at(path, index + 1, "this is not text; save it as UTF-8")),
        None => Ok(text),
    }
}
