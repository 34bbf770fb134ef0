//! Lists the files that an input names, by a URI or by a pattern.

use std::os::unix::ffi::OsStringExt;

use mpictl_common::files::{self, base_name};
use mpictl_proto::v1::{self as pb, InputKind};
use mpictl_storage::glob::Glob;
use mpictl_storage::tree::{self, Names, within};
use mpictl_storage::{Entry, ErrorKind, Storage, Storages, Uri};

use super::survey::input_error;

/// Returns the input with its entries, and fails if it has more than `limit`. The pattern of a `--file`
/// or an `--archive` gives an input for each match.
pub fn list(
    storages: &Storages,
    input: pb::StagedInput,
    limit: usize,
) -> Result<Vec<pb::StagedInput>, String> {
    let uri: Uri = input.uri.parse().map_err(|error| input_error(&input.uri, error))?;
    let storage = storages.of(&uri);
    let only_data = input.joined || input.kind() == InputKind::Split;
    let names = if only_data { Names::Data } else { Names::All };
    // A name that exists means itself, whatever characters it holds.
    let is_missing =
        |_: &Glob| storage.stat(&uri).is_err_and(|it| it.kind() == ErrorKind::NotFound);
    let Some(glob) = Glob::of(&uri).filter(is_missing) else {
        return Ok(vec![with_entries(
            input,
            &uri,
            list_tree(storage, &uri, limit, names)?,
            names,
        )?]);
    };
    let matches = glob.matches(storage, files::MAX_ENTRIES, names);
    let matches = matches.map_err(|error| input_error(&uri, error.cause))?;
    if matches.is_empty() {
        return Err(input_error(&uri, "nothing matches it"));
    }
    let (mut room, mut inputs, mut together) = (limit, Vec::new(), Vec::new());
    for found in matches {
        let (path, own) = (found.path.clone(), glob.root.join(&found.path));
        let tree = match found.directory {
            true => list_tree(storage, &own, room, names)?,
            false => vec![Entry { path: Default::default(), ..found }],
        };
        room = room.checked_sub(tree.len()).ok_or_else(|| input_error(&uri, files::too_many()))?;
        let name = match input.kind() {
            InputKind::Whole | InputKind::Split => {
                together.extend(
                    tree.into_iter().map(|it| Entry { path: within(&path, &it.path), ..it }),
                );
                continue;
            }
            InputKind::Archive => input.name.clone(),
            InputKind::File if input.name == base_name(&input.uri) => {
                base_name(own.as_str()).to_owned().into()
            }
            // The NAME after `#` is the directory for the matches.
            InputKind::File => {
                [&input.name[..], b"/", base_name(own.as_str()).as_bytes()].concat().into()
            }
        };
        inputs.push(with_entries(pb::StagedInput { name, ..input.clone() }, &own, tree, names)?);
    }
    if !together.is_empty() {
        inputs.push(with_entries(input, &glob.root, together, names)?);
    }
    Ok(inputs)
}

fn list_tree(
    storage: &dyn Storage,
    uri: &Uri,
    limit: usize,
    names: Names,
) -> Result<Vec<Entry>, String> {
    let all = tree::list(storage, uri, limit, names)
        .map_err(|error| input_error(uri.join(&error.path), error.cause))?;
    if all.len() > limit { Err(input_error(uri, files::too_many())) } else { Ok(all) }
}

/// Returns an input of `uri` that has these entries.
fn with_entries(
    input: pb::StagedInput,
    uri: &Uri,
    mut all: Vec<Entry>,
    names: Names,
) -> Result<pb::StagedInput, String> {
    if input.kind() == InputKind::Archive && all.iter().any(|entry| entry.directory) {
        return Err(input_error(uri, "it is a directory; use --file"));
    }
    all.retain(|entry| !(names == Names::Data && entry.directory));
    // A `--file` may be the program, and remote storage seldom marks a file as executable.
    let extra =
        if uri.is_reached_by_nodes() && input.kind() == InputKind::File { 0o100 } else { 0 };
    let entry = |Entry { path, directory, size, mode, .. }| {
        let path = path.into_os_string().into_vec().into();
        pb::FileEntry { path, directory, size, mode: mode | extra, ..Default::default() }
    };
    Ok(pb::StagedInput {
        uri: uri.to_string(),
        entries: all.into_iter().map(entry).collect(),
        ..input
    })
}
