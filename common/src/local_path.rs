//! Reads the value of an option that takes a path on a host, and no other kind of URI.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

/// Returns the path that `text` is or that its `file://` URI names. Any other URI is refused, since
/// it would be taken for a directory with a name like `hdfs:`.
pub fn parse(text: OsString) -> Result<PathBuf, String> {
    let bytes = text.as_bytes();
    if let Some(path) = bytes.strip_prefix(b"file://").filter(|path| path.starts_with(b"/")) {
        return Ok(OsStr::from_bytes(path).into());
    }
    let shown = text.to_string_lossy();
    let is_name = |it: &str| it.bytes().all(|byte| byte.is_ascii_alphanumeric());
    match shown.split_once(":/") {
        _ if text.is_empty() => Err("the path is empty".to_owned()),
        Some((scheme, _)) if is_name(scheme) => Err(format!(
            "it takes a path and no URI; for a directory that is named {scheme}:, start with ./"
        )),
        _ => Ok(text.into()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_uri_is_refused_unless_it_names_a_file() {
        for (text, path) in
            [("a", "a"), ("file:///a", "/a"), ("./hdfs:/a", "./hdfs:/a"), ("a:b", "a:b")]
        {
            assert_eq!(parse(text.into()), Ok(path.into()));
        }
        for text in ["hdfs:///a", "HDFS:/a", "s3a://b/a", "gs://b", "file://host/a", ""] {
            assert!(parse(text.into()).is_err(), "{text}");
        }
    }
}
