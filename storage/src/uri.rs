//! Parses the text that names a file or a directory.

use std::fmt::{self, Display};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::str::FromStr;

use mpictl_common::files::{entry_uri, has_scheme};

use crate::SCHEMES;
use crate::tree::within;

/// A path on this host, or a place in a storage whose scheme is known.
///
/// It is shown as it was written, and that text is what a job's specification holds. A path is
/// taken as written too, as `hadoop fs` takes it: `%20` is not a space.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct Uri {
    text: String,
    /// This is `None` for a local path.
    service: Option<Service>,
    /// With a scheme, this is absolute and has no empty, `.` or `..` parts.
    path: PathBuf,
}

/// The part of a URI before its path.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
struct Service {
    /// The position of its kind of storage in [`SCHEMES`].
    index: usize,
    scheme: &'static str,
    authority: String,
}

/// Says why some text is not a URI, and how to write one.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct UriError(String);

impl Uri {
    /// Makes the URI of a path on this host, whatever the path looks like.
    pub fn local(path: impl Into<PathBuf>) -> Self {
        let path = path.into();
        let text = path.to_string_lossy();
        // A relative path such as `a:/b` must not read as a scheme in a job's specification.
        let text = if has_scheme(&text) { format!("./{text}") } else { text.into_owned() };
        Self { text, service: None, path }
    }

    /// Returns one way to write a URI of each kind of storage but local paths, for the help.
    pub fn forms() -> impl Iterator<Item = &'static str> {
        SCHEMES.iter().filter_map(|scheme| scheme.forms.first().copied())
    }

    /// Tells whether nodes read and write this themselves. If not, it lies on the submitting host,
    /// and its content travels through the client and the coordinator.
    pub fn is_reached_by_nodes(&self) -> bool {
        self.service.is_some()
    }

    /// Returns the path on this host, unless the URI is [reached by nodes](Self::is_reached_by_nodes).
    pub fn local_path(&self) -> Option<&Path> {
        self.service.is_none().then_some(&self.path)
    }

    /// Returns the URI of what lies at `relative` beneath this one. An empty path gives this URI.
    /// The path must have no `..`, which [`mpictl_common::files::relative`] checks.
    pub fn join(&self, relative: &Path) -> Self {
        let text = entry_uri(&self.text, relative.as_os_str().as_bytes());
        Self { text, service: self.service.clone(), path: within(&self.path, relative) }
    }

    pub fn as_str(&self) -> &str {
        &self.text
    }

    pub(crate) fn scheme_index(&self) -> Option<usize> {
        self.service.as_ref().map(|service| service.index)
    }

    /// Returns the scheme in lower case. It is empty for a local path.
    pub fn scheme(&self) -> &'static str {
        self.service.as_ref().map_or("", |service| service.scheme)
    }

    /// Returns what stands between `//` and the path, which may be nothing.
    pub fn authority(&self) -> &str {
        self.service.as_ref().map_or("", |service| &service.authority)
    }

    pub(crate) fn path(&self) -> &Path {
        &self.path
    }

    /// Returns the URI of another path in the same place.
    pub(crate) fn with_path(&self, path: PathBuf) -> Self {
        let Some(Service { scheme, authority, .. }) = &self.service else {
            return Self::local(path);
        };
        let text = format!("{scheme}://{authority}{}", path.display());
        Self { text, service: self.service.clone(), path }
    }

    /// Returns the directory that holds this, or `None` for a root.
    pub(crate) fn parent(&self) -> Option<Self> {
        self.path.parent().map(|parent| self.with_path(parent.to_owned()))
    }

    /// Parses `SCHEME:/PATH` or `SCHEME://AUTHORITY/PATH`. Returns `None` unless the scheme is known.
    fn parse_with_scheme(text: &str) -> Option<Result<Self, UriError>> {
        let (written, rest) = text.split_once(":/")?;
        let (index, scheme) = SCHEMES.iter().enumerate().find_map(|(index, kind)| {
            Some((index, *kind.names.iter().find(|name| name.eq_ignore_ascii_case(written))?))
        })?;
        let (authority, path) = match rest.strip_prefix('/') {
            Some(rest) => rest.split_once('/').unwrap_or((rest, "")),
            None => ("", rest),
        };
        let names: Vec<&str> = path.split('/').filter(|name| !name.is_empty()).collect();
        let refuse = |fault| {
            let forms = SCHEMES[index].forms.join(" or ");
            Some(Err(UriError(format!("write {forms}, with no {fault}"))))
        };
        if names.iter().any(|name| matches!(*name, "." | "..")) {
            return refuse(". or ..");
        }
        // A URI is shown in messages and stored with the job.
        if authority.contains('@') {
            return refuse("user or key in it");
        }
        let service = Some(Service { index, scheme, authority: authority.to_owned() });
        let path = format!("/{}", names.join("/")).into();
        Some(Ok(Self { text: text.to_owned(), service, path }))
    }
}

impl FromStr for Uri {
    type Err = UriError;

    fn from_str(text: &str) -> Result<Self, UriError> {
        Self::parse_with_scheme(text).unwrap_or_else(|| match text.split_once("://") {
            Some(("file", path)) if path.starts_with('/') => Ok(Self::local(path)),
            Some((scheme, _)) if !scheme.contains('/') => Err(unknown_scheme()),
            _ if text.is_empty() => Err(UriError("the URI is empty".to_owned())),
            _ => Ok(Self::local(text)),
        })
    }
}

impl Display for Uri {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.text)
    }
}

fn unknown_scheme() -> UriError {
    let mut message = "a URI is a path on this host".to_owned();
    let mut names = SCHEMES.iter().flat_map(|scheme| scheme.names).peekable();
    while let Some(name) = names.next() {
        let separator = if names.peek().is_some() { "," } else { " or" };
        message += &format!("{separator} {name}://...");
    }
    UriError(message)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parts(text: &str) -> (&'static str, String, PathBuf) {
        let uri: Uri = text.parse().unwrap();
        (uri.scheme(), uri.authority().to_owned(), uri.path)
    }

    #[test]
    fn every_spelling_of_a_uri_names_the_same_file() {
        for text in ["hdfs:///a/b c", "HDFS:/a//b c/"] {
            assert_eq!(parts(text), ("hdfs", "".into(), "/a/b c".into()));
        }
        assert_eq!(parts("viewfs://all"), ("viewfs", "all".into(), "/".into()));
        for (text, path) in [("hdfs:a", "hdfs:a"), ("/local", "/local"), ("file:///a", "/a")] {
            assert_eq!(parts(text), ("", "".into(), path.into()));
        }
    }

    #[test]
    fn what_is_no_uri_is_refused_with_the_way_to_write_one() {
        for (text, message) in [
            ("hdfs:///a/../b", "write hdfs:///PATH or hdfs://NAMESERVICE/PATH, with no . or .."),
            (
                "ftp://host/a",
                "a URI is a path on this host, hdfs://..., viewfs://..., s3://... or s3a://...",
            ),
            ("s3a://key:secret@bucket/a", "write s3://BUCKET/PATH, with no user or key in it"),
            ("", "the URI is empty"),
        ] {
            assert_eq!(text.parse::<Uri>().unwrap_err().to_string(), message);
        }
    }

    #[test]
    fn the_text_of_a_uri_tells_every_reader_whether_nodes_reach_it() {
        let parsed =
            ["hdfs:/a", "viewfs://t/a", "a", "a:/b", "/a://b"].map(|it| it.parse().unwrap());
        for uri in parsed.into_iter().chain(["hdfs:/a", "a://b"].map(Uri::local)) {
            assert_eq!(has_scheme(uri.as_str()), uri.is_reached_by_nodes(), "{uri}");
            assert_eq!(uri.as_str().parse::<Uri>().unwrap().service, uri.service, "{uri}");
        }
    }
}
