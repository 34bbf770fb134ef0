//! The options of `mpictl run`, and how they become a checked [`Launch`].

mod limits;
mod locales;
mod node_count;
mod programs;
mod queueing;
mod timing;

use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};
use std::str::FromStr;

use bytes::Bytes;
use clap::builder::{OsStringValueParser, PossibleValuesParser, TypedValueParser};
use clap::{Args, Parser, value_parser};
use mpictl_common::process_settings;
use mpictl_common::spec::{MAX_RANKS, Spec};
use mpictl_proto::v1 as pb;
use mpictl_providers::Submitter;

use self::limits::Limits;
use self::node_count::NodeCount;
use self::programs::NamedHosts;
use self::queueing::Queueing;
use self::timing::Timing;
use super::Launch;
use super::environment::{self, Assignment};
use super::leaving::OnDisconnect;
use super::place::{self, Place};
use super::stdout::{self, Stdout};
use crate::failure::Failure;
use crate::profile::Profiles;
use crate::streams::{Style, terminal};

/// The limit of `--local-agents`. Each is a process with a TLS connection, and they all share one
/// machine.
pub const MAX_LOCAL_AGENTS: i64 = 256;

#[derive(Debug, Args)]
pub struct Options {
    /// The program and its arguments, passed on as they are
    #[arg(value_name = "PROGRAM", required = true, trailing_var_arg = true)]
    command: Vec<OsString>,
    #[command(flatten)]
    layout: Layout,
    #[command(flatten)]
    surroundings: Surroundings,
    #[command(flatten)]
    files: super::files::Options,
    #[command(flatten)]
    timing: Timing,
    #[command(flatten)]
    queueing: Queueing,
    #[command(flatten)]
    limits: Limits,
}

#[derive(Debug, Args)]
#[command(next_help_heading = "Ranks and nodes")]
struct Layout {
    /// How many ranks [default: nodes x ppn, or all the slots of a batch allocation]
    #[arg(short = 'n', value_name = "N", value_parser = rank_count())]
    ranks: Option<u32>,
    /// Ranks on each node
    #[arg(long, value_name = "P", value_parser = rank_count())]
    ppn: Option<u32>,
    /// Spread the ranks evenly over K nodes; or run --ppn ranks on each of as many as can be had
    #[arg(long, value_name = "K|MIN:MAX")]
    nodes: Option<NodeCount>,
    #[command(flatten)]
    hosts: NamedHosts,
    /// Run several programs as one world: PROGRAM [ARGS...] : [-n N] PROGRAM [ARGS...]
    #[arg(long)]
    programs: bool,
    /// Let ranks outnumber a cluster's free cores
    #[arg(long)]
    oversubscribe: bool,
    /// MPI_UNIVERSE_SIZE, from which some programs work out how many ranks to spawn
    #[arg(long, value_name = "N", value_parser = rank_count())]
    universe_size: Option<u32>,
    /// Use only nodes whose attributes pass, as in 'rack=a;gpus>=2'; may be repeated
    #[arg(long, value_name = "EXPR")]
    constraint: Vec<String>,
    /// Use at most one agent on each host
    #[arg(long)]
    distinct_hosts: bool,
    /// Spread the job evenly over the values of this attribute
    #[arg(long, value_name = "ATTR", value_parser = clap::builder::NonEmptyStringValueParser::new())]
    spread: Option<String>,
    /// Keep the job within one value of this attribute, whichever fits
    #[arg(long, value_name = "ATTR", value_parser = clap::builder::NonEmptyStringValueParser::new())]
    pack: Option<String>,
    /// Show where the ranks would go, and start nothing
    #[arg(long)]
    dry_run: bool,
    /// Where to run [default: the batch allocation around us, the cluster of a profile, else local]
    #[arg(long, value_name = "PLACE", ignore_case = true, value_parser = PossibleValuesParser::new(place::names()))]
    on: Option<String>,
    /// Start K agents, n1 to nK, on this machine and run across them
    #[arg(long, value_name = "K", value_parser = value_parser!(u32).range(1..=MAX_LOCAL_AGENTS))]
    local_agents: Option<u32>,
    /// A provider's setting, such as yarn.queue=research; may be repeated
    #[arg(long, value_name = "KEY=VALUE")]
    set: Vec<String>,
}

#[derive(Debug, Args)]
#[command(next_help_heading = "Environment, input and output")]
struct Surroundings {
    /// Set a variable for every rank; may be repeated
    #[arg(long, value_name = "K=V", value_parser = OsStringValueParser::new().try_map(Assignment::parse))]
    env: Vec<Assignment>,
    /// Do not forward this shell's environment
    #[arg(long)]
    no_inherit_env: bool,
    /// Set what torchrun sets, for PyTorch's distributed training
    #[arg(long)]
    torch: bool,
    /// Where ranks start [default: the current directory]
    #[arg(long, value_name = "DIR", value_parser = local_path())]
    wdir: Option<PathBuf>,
    /// A name to show in `mpictl status`
    #[arg(long)]
    name: Option<String>,
    /// Start each line of output with its rank
    #[arg(long)]
    label: bool,
    /// Also keep output on each node, as DIR/JOB/ATTEMPT/WORLD.RANK.stdout and .stderr
    #[arg(long, value_name = "DIR", value_parser = local_path())]
    log_dir: Option<PathBuf>,
    /// Write the job's final status there, as JSON
    #[arg(long, value_name = "FILE", conflicts_with = "detach", value_parser = local_path())]
    result_file: Option<PathBuf>,
    /// The rank that reads standard input; the others read end of file [default: 0]
    #[arg(long, value_name = "RANK|none")]
    stdin: Option<Stdin>,
    /// What ranks print to [default: pty if we print to a terminal or the program is Open MPI's]
    #[arg(long, value_name = "KIND", ignore_case = true)]
    stdout: Option<Stdout>,
    /// Print the job's id and leave it running on the cluster
    #[arg(long)]
    detach: bool,
    /// Give the rank that reads standard input a terminal, as ssh -t does
    #[arg(long, conflicts_with_all = ["detach", "label"])]
    pty: bool,
    /// What happens to the job if this command is cut off or hung up
    #[arg(
        long,
        value_name = "ACTION",
        ignore_case = true,
        default_value = "kill",
        conflicts_with = "detach"
    )]
    on_disconnect: OnDisconnect,
}

#[derive(Debug, Clone, Copy)]
struct Stdin(Option<u32>);

impl FromStr for Stdin {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match text.parse() {
            Ok(rank) => Ok(Self(Some(rank))),
            Err(_) if text.eq_ignore_ascii_case("none") => Ok(Self(None)),
            Err(_) => Err("write a rank's number, or none"),
        }
    }
}

/// Returns the parser for a path on a host, which refuses a URI.
pub fn local_path() -> impl TypedValueParser<Value = PathBuf> {
    OsStringValueParser::new().try_map(mpictl_common::local_path::parse)
}

/// Returns the parser for a number of ranks or nodes.
pub fn rank_count() -> impl TypedValueParser<Value = u32> {
    value_parser!(u32).range(1..=i64::from(MAX_RANKS))
}

/// Parses a command line in which `-np` may stand for `-n`, as it does for mpiexec.
pub fn parse_allowing_np<T: Parser>(mut words: Vec<OsString>) -> Result<T, clap::Error> {
    T::try_parse_from(&words).or_else(|error| {
        // As an option, `-np` is an error, since clap reads it as `-n p`. If the first one is a
        // program's argument instead, the same error comes again.
        let at = words.iter().position(|word| word == "-np").ok_or(error)?;
        words[at] = "-n".into();
        T::try_parse_from(words)
    })
}

impl Options {
    pub fn is_dry_run(&self) -> bool {
        self.layout.dry_run
    }

    /// Finds the jobs of `--after`. Call it before [`Self::into_launch`].
    pub async fn resolve_predecessors(&mut self, profiles: &Profiles) -> Result<(), Failure> {
        self.queueing.resolve_predecessors(profiles).await
    }

    fn place(&self, profiles: &Profiles) -> Result<Place, Failure> {
        let variable = std::env::var_os("MPICTL_ON");
        let variable = variable.as_ref().map(|text| text.to_string_lossy());
        let Layout { on, local_agents, set, .. } = &self.layout;
        let (on, variable) = (on.as_deref(), variable.as_deref());
        Place::choose(on, *local_agents, variable, profiles, set, Submitter::default())
    }

    /// Chooses the place, and builds and checks the job.
    pub fn into_launch(self, profiles: &Profiles) -> Result<Launch, Failure> {
        let place = self.place(profiles)?;
        let mut spec = self.spec(&place)?;
        self.files.apply(&mut spec, &place)?;
        let spec = Spec::try_from(spec).map_err(Failure::usage)?;
        let Surroundings { label, result_file, .. } = self.surroundings;
        Ok(Launch {
            place,
            spec,
            cut_inputs: self.files.cut_inputs(),
            style: Style::labelled(label),
            list_exit_codes: false,
            result_file,
        })
    }

    fn spec(&self, place: &Place) -> Result<pb::JobSpec, Failure> {
        let Self { surroundings, timing, limits, .. } = self;
        let (mut apps, layout) = self.programs(place)?;
        for app in &mut apps {
            app.chosen_env.extend(surroundings.env.iter().map(Assignment::name));
        }
        let inherited =
            (!surroundings.no_inherit_env).then(std::env::vars_os).into_iter().flatten();
        let mut env = environment::for_ranks(inherited, place.destination(), &surroundings.env);
        if let Some(cpus) = limits.cpus_per_rank {
            environment::set_default(&mut env, "OMP_NUM_THREADS", cpus.to_string());
        }
        if let Some(term) = std::env::var("TERM").ok().filter(|_| surroundings.pty) {
            environment::set_default(&mut env, "TERM", term);
        }
        let ranks: u64 = apps.iter().map(|app| u64::from(app.ranks)).sum();
        Ok(pb::JobSpec {
            queueing: self
                .queueing
                .message(place, ranks * u64::from(limits.cpus_per_rank.unwrap_or(1)))?,
            cpu_map: None,
            needs: Vec::new(),
            torch: surroundings.torch,
            submitter: Some(process_settings::own()),
            universe_size: self.layout.universe_size,
            name: surroundings.name.clone().unwrap_or_default(),
            apps,
            env,
            layout: Some(layout),
            limits: Some(limits.message()),
            timing: Some(timing.message(place)),
            restart: Some(timing.restart_policy()?),
            min_ranks: timing.min_ranks()?,
            stdin_rank: surroundings.stdin_rank(self.queueing.is_array())?,
            stdout: stdout::choice(surroundings.stdout).into(),
            submitter_terminal: stdout::own_terminal(),
            log_dir: absolute(surroundings.log_dir.as_deref())?,
            detached: surroundings.detach,
            detach_on_disconnect: surroundings.on_disconnect == OnDisconnect::Detach,
            pty: surroundings.pty.then(terminal::size),
            files: timing
                .checkpoint_storage()
                .map(|uri| pb::JobFiles { checkpoints: uri.to_string(), ..Default::default() }),
            storage_env: Vec::new(),
        })
    }
}

impl Layout {
    /// Returns the number of ranks of a job that gives neither `-n` nor hosts.
    fn default_ranks(&self, place: &Place, cpus_per_rank: u32) -> u32 {
        let nodes = self.nodes.map(NodeCount::most).or_else(|| place.deployer()?.agent_count());
        let of_provider =
            || place.deployer().filter(|_| nodes.is_none())?.default_ranks(self.ppn, cpus_per_rank);
        of_provider().unwrap_or(nodes.unwrap_or(1).saturating_mul(self.ppn.unwrap_or(1)))
    }

    /// Says how this many ranks are dealt to nodes, if no hosts are named.
    fn message(&self, place: &Place, ranks: u32) -> pb::Layout {
        let agents = place.deployer().and_then(|deployer| deployer.agent_count());
        let all_agents = agents.filter(|_| self.ppn.is_none() && self.constraint.is_empty());
        let min_nodes = self.nodes.and_then(NodeCount::elastic_minimum);
        pb::Layout {
            min_nodes,
            ranks_per_turn: 0,
            reserved_cpus: None,
            ranks_per_node: self.ppn.or(min_nodes.map(|_| 1)),
            hosts: Vec::new(),
            constraints: self.constraint.clone(),
            distinct_hosts: self.distinct_hosts,
            spread: self.spread.clone(),
            pack: self.pack.clone(),
            nodes: self.nodes.map(NodeCount::most).or(all_agents.map(|agents| agents.min(ranks))),
            oversubscribe: (self.oversubscribe && !place.has_containers())
                || place.is_this_machine(),
        }
    }
}

impl Surroundings {
    fn stdin_rank(&self, is_array: bool) -> Result<Option<u32>, Failure> {
        match (self.stdin, self.detach) {
            (Some(Stdin(Some(_))), true) => {
                Err(Failure::usage("a detached job has no input: leave out --stdin or --detach"))
            }
            (Some(Stdin(rank)), _) => Ok(rank),
            (None, detach) => Ok((!detach && !is_array).then_some(0)),
        }
    }
}

/// Makes a path absolute for the nodes. `None` gives an empty path. It may exist only on the nodes,
/// so it is not looked at.
pub fn absolute(path: Option<&Path>) -> Result<Bytes, Failure> {
    let Some(path) = path else { return Ok(Bytes::new()) };
    let path = std::path::absolute(path).map_err(|error| {
        Failure::usage(format!("cannot read the current directory: {error}; change to another"))
    })?;
    Ok(path.into_os_string().into_vec().into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[derive(Parser)]
    struct Run {
        #[command(flatten)]
        options: Options,
    }

    fn launch(line: &str) -> Result<Launch, String> {
        let run = Run::try_parse_from(line.split(' ')).map_err(|error| error.to_string())?;
        run.options.into_launch(&Profiles::default()).map_err(|failure| failure.message)
    }

    #[test]
    fn everything_after_the_program_is_the_programs() {
        let launch = launch("run --on local -n 2 echo -- -n 3  --help :").unwrap();
        assert_eq!(
            launch.spec.message().apps[0].argv,
            ["echo", "--", "-n", "3", "", "--help", ":"]
        );
        assert_eq!(launch.spec.size(), 2);
    }

    #[test]
    fn ranks_default_to_nodes_times_ppn() {
        for (options, ranks, nodes) in [
            ("--on local", 1, None),
            ("--on local --ppn 3", 3, None),
            ("--on local --nodes 2 --ppn 3", 6, Some(2)),
            ("--local-agents 3", 3, Some(3)),
            ("--local-agents 3 -n 2", 2, Some(2)),
            ("--local-agents 3 --ppn 2", 6, None),
            ("--local-agents 3 --nodes 2", 2, Some(2)),
            ("--local-agents 3 --nodes 2:4 --ppn 2", 8, Some(4)),
        ] {
            let spec = launch(&format!("run {options} true")).unwrap().spec;
            assert_eq!((spec.size(), spec.layout().nodes), (ranks, nodes), "{options}");
        }
    }

    #[test]
    fn bad_input_names_what_is_wrong() {
        for (options, complaint) in [
            ("-n 0", "-n"),
            ("--lable", "--lable"),
            ("--mem-per-rank 512", "binary unit"),
            ("--stdin 1", "--stdin"),
            ("--stdin 0 --detach", "no input"),
            ("--pty --stdin none", "--pty needs a rank"),
            ("--nodes 0", "--nodes"),
            ("--nodes 3:2", "MIN"),
            ("--nodes 2:", "MIN:MAX"),
            ("--nodes 1:2 -n 2", "leave out -n"),
            ("--nodes 1:2 --stdin 1", "the last is 0"),
            ("--nodes 1:2 --stage-split A=a", "--stage-in"),
            ("--grow-after 1m", "--nodes 2:4"),
            ("--nodes 1:2 --grow-after 10ms", "at least 1s"),
            ("--min-ranks 1", "--on-rank-failure continue"),
            ("-n 2 --on-rank-failure continue --min-ranks 3", "from 1 to the 2"),
            ("--array 3-1", "below its start"),
            ("--array 1-3 --stdin 0", "no input"),
            ("--array 1-3 --stage-out A=a", "MPICTL_INDEX"),
            ("--after 7k2m9x4bq0ta", "standing cluster"),
            ("--priority -1001", "-1000"),
            ("--env A", "NAME=VALUE"),
            ("--local-agents 257", "256"),
            ("--nodes 1048576 --ppn 1048576", "1048576 ranks"),
        ] {
            let error = launch(&format!("run --on local {options} true")).err().unwrap();
            assert!(error.contains(complaint), "{options}: {error}");
        }
    }
}
