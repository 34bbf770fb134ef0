//! The options that name files, and what they mean for where ranks start.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path, PathBuf};

use bytes::Bytes;
use clap::Args;
use mpictl_common::files::{base_name, is_hdfs};
use mpictl_proto::v1::{self as pb, InputKind};
use mpictl_storage::hdfs;

use crate::failure::Failure;
use crate::run::options::absolute;
use crate::run::place::Place;

#[derive(Debug, Default, Args)]
#[group(id = "files")]
#[command(next_help_heading = "Files (a URI is a path on this host, or hdfs:///PATH)")]
pub struct Options {
    /// Put a file or directory in the job directory, where ranks then start; may be repeated
    #[arg(long, value_name = "URI[#NAME]", value_parser = |text: &str| shipped(text, InputKind::File))]
    file: Vec<pb::StagedInput>,
    /// Unpack a tar, tar.gz or zip there, or in its DIR; may be repeated
    #[arg(long, value_name = "URI[#DIR]", value_parser = |text: &str| shipped(text, InputKind::Archive))]
    archive: Vec<pb::StagedInput>,
    /// Give every rank this file or directory, as {NAME} and $MPICTL_PATH_NAME
    #[arg(long, value_name = "NAME=URI", value_parser = named)]
    stage_in: Vec<(String, String)>,
    /// Deal a directory's files out to the ranks, balanced by size
    #[arg(long, value_name = "NAME=URI", value_parser = named)]
    stage_split: Vec<(String, String)>,
    /// Deliver that input's files end to end as one file
    #[arg(long, value_name = "NAME")]
    stage_join: Vec<String>,
    /// Upload what ranks write in the directory {NAME}; the URI may hold {rank}
    #[arg(long, value_name = "NAME=URI", value_parser = named)]
    stage_out: Vec<(String, String)>,
}

impl Options {
    /// As `--file` would. Returns the path by which ranks can run it.
    pub fn ship_program(&mut self, path: &Path) -> Result<String, Failure> {
        let uri = text_of(path)?;
        self.file.push(input(InputKind::File, base_name(uri), uri));
        Ok(format!("./{}", base_name(uri)))
    }

    /// Names the files in a job, and settles where its ranks start. Each working directory must be
    /// as the user wrote it, or empty. In containers, or with `--file` or `--archive`, it is taken
    /// within the job directory, and a relative program goes there too.
    pub fn apply(&self, spec: &mut pb::JobSpec, place: &Place) -> Result<(), Failure> {
        let mut inputs = [&self.file[..], &self.archive].concat();
        let in_job_dir = place.has_containers() || !inputs.is_empty();
        for pb::App { argv, working_dir, .. } in &mut spec.apps {
            match argv.first_mut() {
                Some(program) if in_job_dir && working_dir.is_empty() => {
                    ship(program, &mut inputs)?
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
        spec.files = (inputs.len() + outputs.len() > 0).then_some(pb::JobFiles { inputs, outputs });
        Ok(())
    }
}

/// The program keeps its path, so that it finds what it expects beside it. One that is not here,
/// or that lies in something shipped already, is left for the nodes to find.
fn ship(program: &mut Bytes, inputs: &mut Vec<pb::StagedInput>) -> Result<(), Failure> {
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
        inputs.push(input(InputKind::File, &name, uri));
    }
    Ok(())
}

fn text_of(path: &Path) -> Result<&str, Failure> {
    path.to_str().ok_or_else(|| {
        Failure::usage(format!("cannot ship {path:?}, whose path is not UTF-8: rename it"))
    })
}

fn input(kind: InputKind, name: &str, uri: &str) -> pb::StagedInput {
    let (name, uri) = (name.to_owned().into(), uri.to_owned());
    pb::StagedInput { kind: kind.into(), name, uri, ..Default::default() }
}

fn output((name, uri): &(String, String)) -> Result<pb::StagedOutput, Failure> {
    let unusable =
        |cause: &dyn std::fmt::Display| Failure::usage(format!("--stage-out {uri}: {cause}"));
    let mut uri = uri.clone();
    if !is_hdfs(&uri) {
        let path = std::path::absolute(&uri).map_err(|error| unusable(&error))?;
        uri = path.to_str().ok_or_else(|| unusable(&"the current directory is not UTF-8"))?.into();
    }
    uri.truncate(uri.trim_end_matches('/').len().max(1));
    Ok(pb::StagedOutput { name: name.clone(), uri })
}

fn shipped(text: &str, kind: InputKind) -> Result<pb::StagedInput, String> {
    let (uri, name) = match text.rsplit_once('#').filter(|_| !Path::new(text).exists()) {
        Some((uri, name)) => (uri, tidy(name)),
        None if kind == InputKind::Archive => (text, String::new()),
        None => (text, tidy(base_name(text))),
    };
    Ok(input(kind, &name, &checked(uri)?))
}

fn named(text: &str) -> Result<(String, String), String> {
    let (name, uri) = text.split_once('=').ok_or("write NAME=URI")?;
    Ok((name.to_owned(), checked(uri)?))
}

fn checked(uri: &str) -> Result<String, String> {
    match uri.split_once("://") {
        _ if is_hdfs(uri) => hdfs::parse(uri).map(|_| uri.to_owned()),
        Some(("file", path)) if path.starts_with('/') => Ok(path.to_owned()),
        Some((scheme, _)) if !scheme.contains('/') => {
            Err("a URI is a path on this host, hdfs://... or viewfs://...".to_owned())
        }
        _ if uri.is_empty() => Err("the URI is empty".to_owned()),
        // Shells leave a tilde after NAME= alone.
        _ => Ok(match uri.strip_prefix("~/").zip(std::env::var("HOME").ok()) {
            Some((rest, home)) => format!("{home}/{rest}"),
            None => uri.to_owned(),
        }),
    }
}

/// Without `.` and doubled slashes.
fn tidy(path: &str) -> String {
    let parts = Path::new(path).components().filter(|part| *part != Component::CurDir);
    parts.collect::<PathBuf>().to_string_lossy().into_owned()
}
