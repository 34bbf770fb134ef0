//! Parses the options that name files, and decides from them where the ranks start.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path, PathBuf};
use std::sync::LazyLock;

use bytes::Bytes;
use clap::{Args, ValueEnum};
use mpictl_common::files::base_name;
use mpictl_proto::v1::{self as pb, InputKind};
use mpictl_storage::{Uri, UriError};

use crate::failure::Failure;
use crate::run::options::absolute;
use crate::run::place::Place;

static HELP_HEADING: LazyLock<String> = LazyLock::new(|| {
    let forms: Vec<_> = Uri::forms().collect();
    format!("Files (a URI is a path on this host, or {})", forms.join(", or "))
});

// The options of `run` that name inputs and outputs. Clap would show a doc comment here in the help.
#[derive(Debug, Default, Args)]
#[group(id = "files")]
#[command(next_help_heading = HELP_HEADING.as_str())]
pub struct Options {
    /// Put a file or directory in the job directory, where ranks then start; may be repeated
    #[arg(long, value_name = "URI[#NAME]", value_parser = |text: &str| parse_shipped(text, InputKind::File))]
    file: Vec<pb::StagedInput>,
    /// Unpack a tar, tar.gz or zip there, or in its DIR; may be repeated
    #[arg(long, value_name = "URI[#DIR]", value_parser = |text: &str| parse_shipped(text, InputKind::Archive))]
    archive: Vec<pb::StagedInput>,
    /// Give every rank this file or directory, as {NAME} and $MPICTL_PATH_NAME
    #[arg(long, value_name = "NAME=URI", value_parser = parse_named)]
    stage_in: Vec<(String, Uri)>,
    /// Deal a directory's files out to the ranks, balanced by size
    #[arg(long, value_name = "NAME=URI", value_parser = parse_named)]
    stage_split: Vec<(String, Uri)>,
    /// Cut that split input's text at line ends, into equal parts
    #[arg(long, value_name = "NAME")]
    stage_cut: Vec<String>,
    /// Deliver that input's files end to end as one file
    #[arg(long, value_name = "NAME")]
    stage_join: Vec<String>,
    /// Upload what ranks write in the directory {NAME}; the URI may hold {rank}
    #[arg(long, value_name = "NAME=URI", value_parser = parse_named)]
    stage_out: Vec<(String, Uri)>,
    /// With always, a job that fails or times out uploads too, and marks its results as partial
    #[arg(
        long,
        value_name = "WHEN",
        ignore_case = true,
        default_value = "success",
        requires = "stage_out"
    )]
    stage_out_on: StageOutOn,
}

#[derive(Debug, Default, Clone, Copy, PartialEq, Eq, ValueEnum)]
enum StageOutOn {
    #[default]
    Success,
    Always,
}

impl Options {
    /// Returns the names of the inputs that are to be cut at line ends.
    pub fn cut_inputs(&self) -> Vec<String> {
        self.stage_cut.clone()
    }

    /// Adds a program to the inputs, as `--file` would. Returns the path by which ranks can run it.
    pub fn ship_program(&mut self, path: &Path) -> Result<String, Failure> {
        let uri = text_of(path)?;
        self.file.push(input(InputKind::File, base_name(uri), &Uri::local(uri)));
        Ok(format!("./{}", base_name(uri)))
    }

    /// Adds the inputs and outputs to `spec`, and decides where its ranks start.
    ///
    /// Each working directory in `spec` must be as the user wrote it, or empty. In containers, or
    /// with `--file` or `--archive`, it is taken within the job directory, and a program with a
    /// relative path is shipped there.
    pub fn apply(&self, spec: &mut pb::JobSpec, place: &Place) -> Result<(), Failure> {
        let mut inputs = [&self.file[..], &self.archive].concat();
        let in_job_dir = place.has_containers() || !inputs.is_empty();
        for pb::App { argv, working_dir, .. } in &mut spec.apps {
            match argv.first_mut() {
                Some(program) if in_job_dir && working_dir.is_empty() => {
                    ship_relative_program(program, &mut inputs)?
                }
                _ if in_job_dir => {}
                _ if working_dir.is_empty() => *working_dir = absolute(Some(Path::new(".")))?,
                _ => *working_dir = absolute(Some(Path::new(OsStr::from_bytes(working_dir))))?,
            }
        }
        for (kind, all) in
            [(InputKind::Whole, &self.stage_in), (InputKind::Split, &self.stage_split)]
        {
            inputs.extend(all.iter().map(|(name, uri)| pb::StagedInput {
                joined: self.stage_join.contains(name),
                ..input(kind, name, uri)
            }));
        }
        let is_joined = |name: &&String| inputs.iter().any(|it| it.joined && it.name == **name);
        if let Some(name) = self.stage_join.iter().find(|name| !is_joined(name)) {
            return Err(Failure::usage(format!(
                "--stage-join {name} names no --stage-in or --stage-split"
            )));
        }
        let outputs: Vec<_> = self.stage_out.iter().map(output).collect::<Result<_, _>>()?;
        let is_split = |name: &&String| self.stage_split.iter().any(|(split, _)| split == *name);
        if let Some(name) = self.stage_cut.iter().find(|name| !is_split(name)) {
            return Err(Failure::usage(format!("--stage-cut {name} names no --stage-split")));
        }
        if inputs.len() + outputs.len() > 0 {
            let files = spec.files.get_or_insert_default();
            (files.inputs, files.outputs) = (inputs, outputs);
            files.always_stage_out = self.stage_out_on == StageOutOn::Always;
        }
        Ok(())
    }
}

/// Adds a program that has a relative path to the inputs.
///
/// The program keeps its path, so that it finds what it expects beside it. If it is not on this
/// host, or lies in something that is shipped already, it is left for the nodes to find.
fn ship_relative_program(
    program: &mut Bytes,
    inputs: &mut Vec<pb::StagedInput>,
) -> Result<(), Failure> {
    let path = PathBuf::from(OsStr::from_bytes(program));
    if !program.contains(&b'/') || path.is_absolute() || !path.is_file() {
        return Ok(());
    }
    let uri = text_of(&path)?;
    let mut name = tidy(uri);
    if path.components().any(|part| part == Component::ParentDir) {
        name = base_name(uri).to_owned();
        *program = format!("./{name}").into();
    }
    let holds = |input: &pb::StagedInput| {
        !input.name.is_empty() && Path::new(&name).starts_with(OsStr::from_bytes(&input.name))
    };
    if !inputs.iter().any(holds) {
        inputs.push(input(InputKind::File, &name, &Uri::local(uri)));
    }
    Ok(())
}

fn text_of(path: &Path) -> Result<&str, Failure> {
    path.to_str().ok_or_else(|| {
        Failure::usage(format!("cannot ship {path:?}, whose path is not UTF-8: rename it"))
    })
}

fn input(kind: InputKind, name: &str, uri: &Uri) -> pb::StagedInput {
    let (name, uri) = (name.to_owned().into(), uri.to_string());
    pb::StagedInput { kind: kind.into(), name, uri, ..Default::default() }
}

/// Makes an output whose URI has no trailing slash, and is absolute if it is a local path.
fn output((name, uri): &(String, Uri)) -> Result<pb::StagedOutput, Failure> {
    let unusable =
        |cause: &dyn std::fmt::Display| Failure::usage(format!("--stage-out {uri}: {cause}"));
    let mut text = uri.to_string();
    if let Some(path) = uri.local_path() {
        let path = std::path::absolute(path).map_err(|error| unusable(&error))?;
        text = path.to_str().ok_or_else(|| unusable(&"the current directory is not UTF-8"))?.into();
    }
    // The slash of a root stays, because the text would mean something else without it.
    let trimmed = text.trim_end_matches('/');
    let is_same_kind = |it: Uri| it.is_reached_by_nodes() == uri.is_reached_by_nodes();
    let length = trimmed.len() + usize::from(!trimmed.parse().is_ok_and(is_same_kind));
    text.truncate(length);
    Ok(pb::StagedOutput { name: name.clone(), uri: text })
}

/// Parses the `URI[#NAME]` of `--file` or `--archive`. The `#` of a path that exists is part of it.
fn parse_shipped(text: &str, kind: InputKind) -> Result<pb::StagedInput, String> {
    let (uri, name) = match text.rsplit_once('#').filter(|_| !Path::new(text).exists()) {
        Some((uri, name)) => (uri, tidy(name)),
        None if kind == InputKind::Archive => (text, String::new()),
        None => (text, tidy(base_name(text))),
    };
    Ok(input(kind, &name, &parse_uri(uri)?))
}

/// Parses the `NAME=URI` of a `--stage` option.
fn parse_named(text: &str) -> Result<(String, Uri), String> {
    let (name, uri) = text.split_once('=').ok_or("write NAME=URI")?;
    Ok((name.to_owned(), parse_uri(uri)?))
}

/// Parses a URI of the command line. It expands a leading `~/`, which shells leave alone in NAME=URI.
pub fn parse_uri(text: &str) -> Result<Uri, String> {
    match text.strip_prefix("~/").zip(std::env::var("HOME").ok()) {
        Some((rest, home)) => Ok(Uri::local(format!("{home}/{rest}"))),
        None => text.parse().map_err(|error: UriError| error.to_string()),
    }
}

/// Removes `.` parts and doubled slashes from a path.
fn tidy(path: &str) -> String {
    let parts = Path::new(path).components().filter(|part| *part != Component::CurDir);
    parts.collect::<PathBuf>().to_string_lossy().into_owned()
}
