//! Implements `mpictl mpiexec`, which also runs when the binary is called `mpiexec` or `mpirun`. It
//! turns a command line of Hydra or Open MPI into the same [`Launch`] that `mpictl run` makes.

mod arguments;
mod dialect;
mod hosts;
mod lookup;
mod mca;
mod options;
mod output;
mod parser;
mod placement;
pub mod singleton;
mod values;
mod variables;
mod word_file;

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::Path;
use std::time::Duration;

use mpictl_common::hosts::Hosts;
use mpictl_common::process_settings;
use mpictl_common::spec::Spec;
use mpictl_common::units::millis;
use mpictl_proto::v1 as pb;

use self::arguments::{Arguments, Program, Request, Universe};
use self::dialect::Dialect;
use self::variables::Variables;
use crate::console;
use crate::failure::Failure;
use crate::profile::{Profiles, path_variable};
use crate::run::place::Place;
use crate::run::{Launch, files, stdout};

/// The text of `mpiexec -help`.
pub const HELP: &str = include_str!("help.txt");
/// The default `--grace` of `mpictl run`. mpiexec has no option for it.
const GRACE: Duration = Duration::from_secs(10);
/// The default `--start-timeout` of `mpictl run`.
const START_TIMEOUT: Duration = Duration::from_secs(300);

/// Returns whether a binary that was started under this name should act as mpiexec. The name may
/// have a suffix after a dot, as distributions add one.
pub fn is_called(argv0: &OsStr) -> bool {
    Path::new(argv0).file_prefix().is_some_and(|name| name == "mpiexec" || name == "mpirun")
}

/// Runs mpiexec with these arguments, and returns the exit code.
pub async fn execute(words: Vec<OsString>, profiles: Profiles) -> Result<u8, Failure> {
    let dialect = Dialect::from_environment().map_err(Failure::usage)?;
    let (mut arguments, place, stdin_rank) = match parser::parse(words, dialect).map_err(refusal)? {
        Request::Help => return console::print(HELP.trim_end()).map(|()| 0),
        Request::Version => return console::print(&Dialect::version(dialect)).map(|()| 0),
        // A program that was started alone keeps its own input, and only this machine can reach it.
        Request::Singleton(port) => (singleton::job(port), Place::local(), None),
        Request::Run(mut arguments) => {
            placement::name_hosts(&mut arguments)?;
            if let (None, Some(file)) = (&arguments.hosts, path_variable("HYDRA_HOST_FILE")) {
                let named = |error| Failure::usage(format!("HYDRA_HOST_FILE: {error}"));
                arguments.hosts = Some(Hosts::read(&file).map_err(named)?);
            }
            let place = hosts::place(&arguments, profiles)?;
            if let Some(name) = arguments.interface.as_ref().filter(|_| place.is_this_machine()) {
                hosts::require_interface(name)?;
            }
            let stdin_rank = arguments.stdin_rank.unwrap_or(Some(0));
            (*arguments, place, stdin_rank)
        }
    };
    let placed = placement::resolve(&mut arguments, &place).await?;
    let mut spec = pb::JobSpec {
        stdin_rank,
        stdout: stdout::choice(arguments.output.stdout).into(),
        submitter_terminal: stdout::own_terminal()
            .filter(|_| !arguments.output.writes_stdout_to_files()),
        submitter: Some(process_settings::own()),
        ..spec(&arguments, &place)?
    };
    placed.apply(&mut spec);
    files::Options::default().apply(&mut spec, &place)?;
    let spec = Spec::try_from(spec).map_err(Failure::usage)?;
    let Arguments { output, list_exit_codes, .. } = arguments;
    let style = output.into_style(spec.size());
    Launch { cut_inputs: Vec::new(), place, spec, style, list_exit_codes, result_file: None }
        .run()
        .await
}

/// Says each fault of a command line on a line of its own. The last becomes the command's failure.
fn refusal(mut faults: Vec<String>) -> Failure {
    let last = faults.pop().unwrap_or_default();
    faults.iter().for_each(|fault| console::say(fault));
    Failure::usage(last)
}

/// Builds the job's specification from the command line.
fn spec(arguments: &Arguments, place: &Place) -> Result<pb::JobSpec, Failure> {
    let (layout, slots) = hosts::layout(arguments, place)?;
    let app = |(number, program)| app(number, program, arguments, slots, place);
    let mut apps: Vec<_> = arguments.programs.iter().enumerate().map(app).collect();
    apps.iter_mut().for_each(|app| lookup::try_working_directory(app, arguments.dialect));
    let global = arguments.variables.of_program(0, &Variables::default(), place.destination());
    let timeout = arguments.timeout.map_or_else(timeout_variable, Ok)?;
    Ok(pb::JobSpec {
        env: variables::take_common(global, &mut apps),
        apps,
        layout: Some(layout),
        limits: Some(pb::RankLimits { gpus: arguments.gpus, ..Default::default() }),
        timing: Some(pb::Timing {
            timeout_ms: timeout.map(millis),
            grace_ms: millis(GRACE),
            queue_timeout_ms: None,
            start_timeout_ms: millis(arguments.start_timeout.unwrap_or(START_TIMEOUT)),
            stacks_on_timeout: arguments.stacks_on_timeout && timeout.is_some(),
            stall_timeout_ms: None,
        }),
        min_ranks: arguments.outlives_ranks.then_some(1),
        universe_size: match (arguments.universe, arguments.dialect) {
            (Some(Universe::Infinite), _) | (None, Dialect::Hydra) => None,
            (Some(Universe::System), _) | (None, Dialect::OpenMpi) => Some(slots),
            (Some(Universe::Of(size)), _) => Some(size),
        },
        ..Default::default()
    })
}

/// Builds the specification of one program. Without `-n` it has `slots` ranks.
fn app(number: usize, program: &Program, all: &Arguments, slots: u32, place: &Place) -> pb::App {
    let mut env = all.variables.of_program(number, &program.variables, place.destination());
    let mut chosen_env = all.variables.chosen(number, &program.variables);
    // Programs are looked up on the nodes, so `-path` goes at the front of the ranks' PATH.
    if let Some(first) = &program.search_path {
        let rest = env.extract_if(.., |variable| variable.name == "PATH").next();
        let parts =
            std::iter::once(first.as_bytes()).chain(rest.iter().map(|path| &path.value[..]));
        let value = parts.collect::<Vec<_>>().join(&b':').into();
        env.push(pb::Variable { name: "PATH".into(), value });
        chosen_env.push("PATH".into());
    }
    pb::App {
        argv: program.command.iter().map(|word| word.clone().into_vec().into()).collect(),
        ranks: program.ranks.or(program.slots(all.ppn)).unwrap_or(slots),
        working_dir: program
            .directory
            .clone()
            .unwrap_or_default()
            .into_os_string()
            .into_vec()
            .into(),
        env,
        chosen_env,
    }
}

/// Reads `MPIEXEC_TIMEOUT`.
fn timeout_variable() -> Result<Option<Duration>, Failure> {
    let text = std::env::var_os("MPIEXEC_TIMEOUT").unwrap_or_default();
    values::time_limit(text.to_string_lossy().trim())
        .map_err(|cause| Failure::usage(format!("MPIEXEC_TIMEOUT: {cause}")))
}
