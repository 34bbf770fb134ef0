//! Finds the files and directories that a pattern such as `logs/2026-*/part-?` names, in any storage.
//!
//! `*`, `?`, `[a-z]` and `{a,b}` match within one name, and a part that is `**` matches any depth.

use std::ffi::OsStr;
use std::path::{Path, PathBuf};

use globset::{GlobBuilder, GlobMatcher};

use crate::tree::{Names, within};
use crate::{Entry, Error, ErrorKind, ListError, Storage, Uri};

const SPECIAL: [u8; 4] = *b"*?[{";
const ANY_DEPTH: &str = "**";

/// A pattern, split into the directory before its first wildcard and the parts that follow.
pub struct Glob {
    pub root: Uri,
    parts: Vec<String>,
}

impl Glob {
    /// Returns `None` if the URI holds no wildcard.
    pub fn of(uri: &Uri) -> Option<Self> {
        let is_plain =
            |part: &&OsStr| !part.as_encoded_bytes().iter().any(|it| SPECIAL.contains(it));
        let root: PathBuf = uri.path().iter().take_while(is_plain).collect();
        let parts = uri.path().iter().skip_while(is_plain);
        let parts: Vec<_> = parts.map(|part| part.to_string_lossy().into_owned()).collect();
        let root = uri.with_path(if root.as_os_str().is_empty() { ".".into() } else { root });
        (!parts.is_empty()).then_some(Self { root, parts })
    }

    /// Lists the matches in order, by their paths within the root. No match lies within another. It
    /// fails if more than `limit` names match at one depth.
    ///
    /// A wildcard does not match a first `.`, nor with [`Names::Data`] a first `_`.
    pub fn matches(
        &self,
        storage: &dyn Storage,
        limit: usize,
        names: Names,
    ) -> Result<Vec<Entry>, ListError> {
        let is_visible =
            |name: &OsStr| names.hold(name) && !name.as_encoded_bytes().starts_with(b".");
        let children = |dir: &Path, wanted: &dyn Fn(&OsStr) -> bool| match storage.list(
            &self.root.join(dir),
            limit + 1,
            wanted,
        ) {
            Err(error) if error.cause.kind() == ErrorKind::NotFound => Ok(Vec::new()),
            Err(error) => Err(ListError { path: within(dir, &error.path), ..error }),
            Ok(all) => {
                Ok(all.into_iter().map(|it| Entry { path: dir.join(&it.path), ..it }).collect())
            }
        };
        let mut found = vec![Entry { directory: true, ..Entry::default() }];
        // A pattern that ends in `**` names all that its directory holds.
        let last = self.parts.last().filter(|part| *part == ANY_DEPTH).map(|_| "*");
        for part in self.parts.iter().map(String::as_str).chain(last) {
            let mut dirs: Vec<_> = found.drain(..).filter(|it| it.directory).collect();
            let matcher = compile(part)?;
            let is_spelled_out = part.starts_with(['.', '_']);
            let wanted =
                |name: &OsStr| (is_spelled_out || is_visible(name)) && matcher.is_match(name);
            while let Some(dir) = dirs.pop() {
                let inner = children(&dir.path, &wanted)?;
                if part == ANY_DEPTH {
                    dirs.extend(inner.into_iter().filter(|it| it.directory));
                    found.push(dir);
                } else {
                    found.extend(inner);
                }
                if found.len() > limit {
                    return Err(Error::other(format!("more than {limit} names match it")).into());
                }
            }
        }
        found.sort_by(|a, b| a.path.cmp(&b.path));
        found.dedup_by(|later, kept| later.path.starts_with(&kept.path));
        Ok(found)
    }
}

fn compile(part: &str) -> Result<GlobMatcher, Error> {
    let glob = GlobBuilder::new(part).backslash_escape(true).empty_alternates(true).build();
    let glob = glob.map_err(|error| Error::other(format!("it is no pattern: {}", error.kind())))?;
    Ok(glob.compile_matcher())
}
