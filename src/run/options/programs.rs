//! The programs of `mpictl run` and their hosts: `--programs`, `--hosts` and `--hostfile`.

use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};

use clap::builder::{OsStringValueParser, TypedValueParser};
use clap::{Args, Parser};
use mpictl_common::hosts::{self, Hosts};
use mpictl_proto::v1 as pb;

use super::{NodeCount, Options, parse_allowing_np, rank_count};
use crate::failure::Failure;
use crate::run::environment::{self, Assignment};
use crate::run::named_hosts;
use crate::run::options::local_path;
use crate::run::place::Place;

// The options that name hosts. Clap would show a doc comment here in the help.
#[derive(Debug, Args)]
pub struct NamedHosts {
    /// Fill these hosts' slots in order, and then start again
    #[arg(long, value_name = "A:2,B", value_parser = Hosts::parse_list)]
    hosts: Option<Hosts>,
    /// The same from a file, with a host on each line
    #[arg(long, value_name = "FILE", conflicts_with = "hosts", value_parser = local_path())]
    hostfile: Option<PathBuf>,
}

impl NamedHosts {
    /// Returns the hosts, if any are named. With `ppn`, each has that many slots.
    fn read(&self, ppn: Option<u32>) -> Result<Option<Hosts>, Failure> {
        let from_file = self.hostfile.as_deref().map(Hosts::read).transpose();
        match (from_file.map_err(Failure::usage)?.or_else(|| self.hosts.clone()), ppn) {
            (Some(hosts), Some(slots)) => hosts.with_slots(slots).map(Some).map_err(Failure::usage),
            (hosts, _) => Ok(hosts),
        }
    }
}

// What follows a `:` under `--programs`.
#[derive(Parser)]
#[command(name = ":", no_binary_name = true, disable_help_flag = true)]
struct LaterProgram {
    #[arg(value_name = "PROGRAM", required = true, trailing_var_arg = true)]
    command: Vec<OsString>,
    #[arg(short = 'n', value_name = "N", value_parser = rank_count())]
    ranks: Option<u32>,
    #[arg(long, value_name = "K=V", value_parser = OsStringValueParser::new().try_map(Assignment::parse))]
    env: Vec<Assignment>,
    #[arg(long, value_name = "DIR", value_parser = local_path())]
    wdir: Option<PathBuf>,
    #[command(flatten)]
    hosts: NamedHosts,
}

impl Options {
    /// Returns the job's programs, and how their ranks are dealt to nodes.
    pub(super) fn programs(&self, place: &Place) -> Result<(Vec<pb::App>, pb::Layout), Failure> {
        let Self { command, layout, surroundings, limits, .. } = self;
        let mut commands = command.split(|word| layout.programs && word == ":");
        let first = commands.next().filter(|first| !first.is_empty());
        let first = first.ok_or_else(|| Failure::usage("a program is missing before the :"))?;
        let later: Vec<_> = commands.map(later_program).collect::<Result<_, _>>()?;

        let is_elastic = matches!(layout.nodes, Some(NodeCount::Between(..)));
        if is_elastic && (layout.ranks.is_some() || !later.is_empty()) {
            return Err(Failure::usage(
                "with --nodes MIN:MAX, each node runs --ppn ranks of one program: leave out -n and --programs",
            ));
        }
        let shared = layout.hosts.read(layout.ppn)?;
        let slots = |hosts: &Hosts| hosts.slots().try_into().unwrap_or(u32::MAX);
        let ranks = match (layout.ranks, &shared) {
            (Some(ranks), _) => ranks,
            (None, _) if !later.is_empty() => 1,
            (None, Some(hosts)) => slots(hosts),
            (None, None) => layout.default_ranks(place, limits.cpus_per_rank.unwrap_or(1)),
        };
        let mut apps = vec![app(first, ranks, surroundings.wdir.as_deref(), &[])];
        let mut own_hosts = vec![None];
        for LaterProgram { command, ranks, env, wdir, hosts } in later {
            let wdir = wdir.as_deref().or(surroundings.wdir.as_deref());
            apps.push(app(&command, ranks.unwrap_or(1), wdir, &env));
            own_hosts.push(hosts.read(layout.ppn)?);
        }

        let size = apps.iter().fold(0, |sum, app| app.ranks.saturating_add(sum));
        let mut dealt = layout.message(place, size);
        let has_own_hosts = own_hosts.iter().flatten().any(|own| Some(own) != shared.as_ref());
        let runs = match shared {
            None if !has_own_hosts => return Ok((apps, dealt)),
            None => {
                return Err(Failure::usage("name hosts for the first program too, or for none"));
            }
            Some(_) if layout.nodes.is_some() || dealt.distinct_hosts => return Err(arranged()),
            Some(_) if dealt.spread.is_some() || dealt.pack.is_some() => return Err(arranged()),
            Some(shared) if !has_own_hosts => shared.runs(),
            Some(shared) => {
                let runs = own_hosts.iter().map(|own| own.as_ref().unwrap_or(&shared).runs());
                hosts::in_sequence(runs.zip(apps.iter().map(|app| app.ranks)))
                    .map_err(Failure::usage)?
            }
        };
        dealt.hosts = named_hosts::resolve(runs, place)?;
        (dealt.nodes, dealt.ranks_per_node) = (None, None);
        Ok((apps, dealt))
    }
}

fn arranged() -> Failure {
    Failure::usage(
        "named hosts place the job: leave out --nodes, --distinct-hosts, --spread and --pack",
    )
}

fn later_program(words: &[OsString]) -> Result<LaterProgram, Failure> {
    parse_allowing_np(words.to_vec()).map_err(|error| {
        let text = error.to_string();
        let cause = text.split("\n\n").next().unwrap_or_default().trim_start_matches("error: ");
        Failure::usage(format!(
            "after a `:`, {}; write [-n N] [--env K=V] [--wdir DIR] [--hosts A,B] PROGRAM [ARGS...]",
            cause.split_whitespace().collect::<Vec<_>>().join(" ")
        ))
    })
}

fn app(command: &[OsString], ranks: u32, wdir: Option<&Path>, env: &[Assignment]) -> pb::App {
    pb::App {
        argv: command.iter().map(|word| word.clone().into_vec().into()).collect(),
        ranks,
        working_dir: wdir.map(OsString::from).unwrap_or_default().into_vec().into(),
        env: environment::for_ranks([], environment::Destination::ThisHost, env),
        chosen_env: env.iter().map(Assignment::name).collect(),
    }
}
