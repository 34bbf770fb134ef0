//! Parses mpiexec's command line as Hydra does: options may have any number of dashes and any
//! letter case, `-option=value` works, and `:` separates programs. clap cannot express this
//! grammar.

use std::collections::VecDeque;
use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use mpictl_common::hosts::Hosts;
use mpictl_common::spec::MAX_RANKS;
use mpictl_common::text_file::{self, FileError};
use mpictl_proto::v1::{CpuUnit, Rotation};

use super::variables::{Inherit, Variables};
use crate::run::environment::Assignment;
use crate::streams::{Pattern, Style};

/// What the command line asks for.
pub enum Request {
    Run(Box<Arguments>),
    Help,
    Version,
    /// A program that was started alone wants a launcher, and listens on this port.
    Singleton(u16),
}

/// The programs of a job, and the options that apply to all of them.
#[derive(Default)]
pub struct Arguments {
    pub programs: Vec<Program>,
    pub variables: Variables,
    pub hosts: Option<Hosts>,
    pub ppn: Option<u32>,
    /// Whether `-launcher fork` was given, which starts a local agent for each host.
    pub fork: bool,
    pub oversubscribe: bool,
    pub binding: Option<Rotation>,
    pub interface: Option<String>,
    pub universe: Universe,
    pub style: Style,
    pub list_exit_codes: bool,
    pub profile: Option<PathBuf>,
}

/// One program, with the options that apply only to it.
#[derive(Default)]
pub struct Program {
    pub command: Vec<OsString>,
    pub ranks: Option<u32>,
    pub variables: Variables,
    pub directory: Option<PathBuf>,
    pub search_path: Option<OsString>,
}

/// The value of `-usize`, which sets `MPI_UNIVERSE_SIZE`.
#[derive(Default, Clone, Copy)]
pub enum Universe {
    #[default]
    Infinite,
    /// The universe is as large as the hosts have slots.
    System,
    Of(u32),
}

/// Parses the words that follow `mpiexec`. An error is a message for the user.
pub fn parse(words: Vec<OsString>) -> Result<Request, String> {
    let mut parser = Parser::default();
    if let Some(request) = parser.read(words.into())? {
        return Ok(request);
    }
    if parser.arguments.programs.is_empty() || parser.next_has_options {
        return Err("a program is missing: write mpiexec [OPTIONS] PROGRAM [ARGS...]".into());
    }
    Ok(Request::Run(parser.arguments.into()))
}

#[derive(Default)]
struct Parser {
    arguments: Arguments,
    /// Collects the options of the program that comes next.
    next: Program,
    next_has_options: bool,
    in_config_file: bool,
}

/// Supplies an option's values: first what followed its `=`, and then the next words.
struct Values<'a> {
    joined: Option<OsString>,
    words: &'a mut VecDeque<OsString>,
}

impl Values<'_> {
    fn word(&mut self) -> Result<OsString, String> {
        self.joined.take().or_else(|| self.words.pop_front()).ok_or("a value is missing".into())
    }

    fn text(&mut self) -> Result<String, String> {
        Ok(self.word()?.to_string_lossy().trim().to_owned())
    }

    fn count(&mut self) -> Result<u32, String> {
        count(&self.text()?)
    }

    fn file_name(&mut self) -> Result<Option<Pattern>, String> {
        Pattern::parse_file_name(self.word()?.as_bytes()).map(Some)
    }

    /// Reads `NAME VALUE` or `NAME=VALUE`.
    fn assignment(&mut self) -> Result<Assignment, String> {
        let mut text = self.word()?;
        if !text.as_bytes().contains(&b'=') {
            text.extend(["=".into(), self.word()?]);
        }
        Ok(Assignment::parse(text)?)
    }
}

impl Parser {
    /// Reads options and programs. Returns a request if an option such as `-help` ends the parsing.
    fn read(&mut self, mut words: VecDeque<OsString>) -> Result<Option<Request>, String> {
        while let Some(word) = words.pop_front() {
            if word == "--" || !word.as_bytes().starts_with(b"-") {
                let rest = std::iter::from_fn(|| words.pop_front());
                let command = (word != "--").then_some(word).into_iter().chain(rest);
                self.next.command = command.take_while(|word| word != ":").collect();
                if self.next.command.is_empty() {
                    return Err("a program is missing before a : or after --".into());
                }
                self.arguments.programs.push(std::mem::take(&mut self.next));
                self.next_has_options = false;
                continue;
            }
            let mut parts = word.as_bytes().splitn(2, |byte| *byte == b'=');
            let written = String::from_utf8_lossy(parts.next().unwrap_or_default());
            let joined = parts.next().map(|value| OsStr::from_bytes(value).into());
            let mut values = Values { joined, words: &mut words };
            match self.option(&written, &mut values) {
                Err(cause) => return Err(format!("{written}: {cause}")),
                Ok(None) if values.joined.is_some() => {
                    return Err(format!("{written} takes no value"));
                }
                Ok(None) => {}
                request => return request,
            }
        }
        Ok(None)
    }

    /// Applies one option. Returns a request if the option ends the parsing.
    fn option(&mut self, written: &str, values: &mut Values) -> Result<Option<Request>, String> {
        let name = match written {
            // These two must be spelt exactly, because Hydra's -h and -profile mean other things.
            "-H" => "hosts".to_owned(),
            "--profile" => written.to_owned(),
            _ => written.trim_start_matches('-').to_ascii_lowercase(),
        };
        if self.program_option(&name, values)? {
            self.next_has_options = true;
            return Ok(None);
        }
        let all = &mut self.arguments;
        match name.as_str() {
            "h" | "help" => return Ok(Some(Request::Help)),
            "version" | "info" => return Ok(Some(Request::Version)),
            "pmi_args" => {
                let port = values.text()?.parse().map_err(|_| "the first value must be a port")?;
                return Ok(Some(Request::Singleton(port)));
            }
            "configfile" => return self.config_file(Path::new(&values.word()?)),
            "f" | "hostfile" | "machinefile" => {
                let hosts = Hosts::read(Path::new(&values.word()?));
                set_once(&mut all.hosts, hosts.map_err(|error| error.to_string())?)?;
            }
            "host" | "hosts" | "hostlist" | "machine" | "machines" | "machinelist" => {
                let hosts = Hosts::parse_list(&values.text()?);
                set_once(&mut all.hosts, hosts.map_err(|error| error.to_string())?)?;
            }
            "ppn" => set_once(&mut all.ppn, values.count()?)?,
            "launcher" | "bootstrap" => {
                all.fork =
                    choose(&values.text()?, &[("fork", true), ("ssh", false), ("rsh", false)])?;
            }
            "--profile" => all.profile = Some(values.word()?.into()),
            "oversubscribe" => all.oversubscribe = true,
            "allow-run-as-root" => {}
            "genv" => all.variables.assignments.push(values.assignment()?),
            "genvlist" => all.variables.inherit = Some(Inherit::only(&values.word()?)),
            "genvnone" => all.variables.inherit = Some(Inherit::Only(Vec::new())),
            "genvall" => all.variables.inherit = Some(Inherit::All),
            "x" => all.variables.export(values.word()?)?,
            "iface" => {
                let name = values.text()?;
                all.variables
                    .export(format!("MPIR_CVAR_NEMESIS_TCP_NETWORK_IFACE={name}").into())?;
                set_once(&mut all.interface, name)?;
            }
            "l" | "prepend-rank" => all.style.label = Some(Pattern::process_label()),
            "tag-output" => all.style.label = Some(Pattern::open_mpi_tag()),
            "prepend-pattern" => all.style.label = Some(Pattern::parse(values.word()?.as_bytes())?),
            "outfile-pattern" | "outfile" => all.style.stdout_file = values.file_name()?,
            "errfile-pattern" | "errfile" => all.style.stderr_file = values.file_name()?,
            "print-all-exitcodes" => all.list_exit_codes = true,
            "bind-to" | "binding" => all.binding = binding(&values.text()?)?,
            "usize" => {
                all.universe = match values.text()?.to_ascii_lowercase().as_str() {
                    "system" => Universe::System,
                    "infinite" => Universe::Infinite,
                    text => {
                        Universe::Of(count(text).map_err(|rule| rule + ", SYSTEM or INFINITE")?)
                    }
                }
            }
            _ => {
                return Err(
                    "this mpiexec has no such option; `mpiexec -help` lists those it has".into()
                );
            }
        }
        Ok(None)
    }

    /// Applies an option that concerns only the next program. Returns false if `name` is not one.
    fn program_option(&mut self, name: &str, values: &mut Values) -> Result<bool, String> {
        let next = &mut self.next;
        match name {
            "n" | "np" => set_once(&mut next.ranks, values.count()?)?,
            "wdir" => set_once(&mut next.directory, values.word()?.into())?,
            "path" => set_once(&mut next.search_path, values.word()?)?,
            "env" => next.variables.assignments.push(values.assignment()?),
            "envlist" => next.variables.inherit = Some(Inherit::only(&values.word()?)),
            "envnone" => next.variables.inherit = Some(Inherit::Only(Vec::new())),
            "envall" => next.variables.inherit = Some(Inherit::All),
            _ => return Ok(false),
        }
        Ok(true)
    }

    /// Reads a `-configfile`. Each line is read as if it stood between colons, and a final
    /// backslash continues a line.
    fn config_file(&mut self, path: &Path) -> Result<Option<Request>, String> {
        if std::mem::replace(&mut self.in_config_file, true) {
            return Err("one configuration file cannot name another".into());
        }
        let text = text_file::read(path).map_err(|error| error.to_string())?;
        let mut lines = (1..).zip(text.lines().map(str::trim));
        while let Some((number, line)) = lines.next() {
            let mut line = line.to_owned();
            while !line.starts_with('#') && line.ends_with('\\') {
                line.pop();
                line.extend([" ", lines.next().map_or("", |(_, more)| more)]);
            }
            let words = match shlex::split(&line) {
                None => Err("a quote is not closed".to_owned()),
                Some(words) if words.concat().contains(char::REPLACEMENT_CHARACTER) => {
                    Err("this is not UTF-8; save it as UTF-8".to_owned())
                }
                Some(words) => Ok(words),
            };
            let read =
                words.and_then(|words| self.read(words.into_iter().map(Into::into).collect()));
            if let Some(request) =
                read.map_err(|cause| FileError::at(path, number, cause).to_string())?
            {
                return Ok(Some(request));
            }
        }
        self.in_config_file = false;
        Ok(None)
    }
}

/// Parses a number from 1 to [`MAX_RANKS`].
fn count(text: &str) -> Result<u32, String> {
    let number = text.parse().ok().filter(|number| (1..=MAX_RANKS).contains(number));
    number.ok_or_else(|| format!("{text:?} is not a number from 1 to {MAX_RANKS}"))
}

/// Stores an option's value, and fails if the option was already given.
fn set_once<T>(slot: &mut Option<T>, value: T) -> Result<(), String> {
    slot.replace(value).map_or(Ok(()), |_| Err("an earlier option has already set this".into()))
}

/// Parses the value of `-bind-to`, which is `UNIT` or `UNIT:COUNT`.
fn binding(text: &str) -> Result<Option<Rotation>, String> {
    let (name, each) = text.split_once(':').unwrap_or((text, "1"));
    let units = [
        ("none", None),
        ("machine", None),
        ("rr", Some(CpuUnit::Numbered)),
        ("hwthread", Some(CpuUnit::Thread)),
        ("core", Some(CpuUnit::Core)),
        ("numa", Some(CpuUnit::Numa)),
        ("socket", Some(CpuUnit::Socket)),
    ];
    let (unit, each) = (choose(name, &units)?, count(each)?);
    Ok(unit.map(|unit| Rotation { unit: unit.into(), each }))
}

/// Returns the value of the choice that `text` names, in any letter case.
fn choose<T: Copy>(text: &str, choices: &[(&str, T)]) -> Result<T, String> {
    let chosen = choices.iter().find(|(name, _)| name.eq_ignore_ascii_case(text));
    chosen.map(|(_, value)| *value).ok_or_else(|| {
        let names: Vec<_> = choices.iter().map(|(name, _)| *name).collect();
        format!("{text:?} is not one of {}", names.join(", "))
    })
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn programs(line: &str) -> Result<String, String> {
        let Request::Run(arguments) = parse(line.split(' ').map(Into::into).collect())? else {
            return Ok(String::new());
        };
        let show = |one: &Program| format!("{}{:?}", one.ranks.unwrap_or(0), one.command);
        Ok(arguments.programs.iter().map(show).collect())
    }

    #[test]
    fn a_programs_words_run_to_the_next_colon() {
        let read = programs("---NP=2 -env A : a -n 3  -- : -l -- -b");
        assert_eq!(read.unwrap(), r#"2["a", "-n", "3", "", "--"]0["-b"]"#);
    }

    #[test]
    fn a_refusal_names_the_option() {
        for (line, start) in [
            ("--map-by core a", "--map-by: this mpiexec has no such option"),
            ("-profile a", "-profile: this mpiexec has no such option"),
            ("-n 0 a", "-n: \"0\" is not a number"),
            ("-n 1 -np 2 a", "-np: an earlier option"),
            ("-H a a : -host b a", "-host: an earlier option"),
            ("-genv A", "-genv: a value is missing"),
            ("-l=1 a", "-l takes no value"),
            ("-bind-to l3cache a", "-bind-to: \"l3cache\" is not one of none, "),
            ("-bind-to core:0 a", "-bind-to: \"0\" is not a number"),
            ("-l", "a program is missing"),
            ("a : : b", "a program is missing"),
            ("a : -n 2", "a program is missing"),
        ] {
            let error = programs(line).unwrap_err();
            assert!(error.starts_with(start), "{line}: {error}");
        }
    }

    #[test]
    fn a_configuration_file_has_a_program_on_each_line() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let line = format!("-configfile {}", file.path().display());
        let read = |text: &str| std::fs::write(&file, text).map(|()| programs(&line)).unwrap();
        let saved = "\u{feff}# note \\\r\n-l\r\n-n 2 \\\r\n a 'b c' # note\r\n\r\nd";
        assert_eq!(read(saved).unwrap(), r#"2["a", "b c"]0["d"]"#);
        assert!(read("a\n-q b").unwrap_err().contains(":2: -q: this mpiexec"));
        assert!(read("a 'b").unwrap_err().contains(":1: a quote"));
        assert!(read(&line).unwrap_err().contains("cannot name another"));
    }

    #[test]
    fn the_help_and_the_docs_agree_on_options_that_exist() {
        let options = |text: &'static str| -> Vec<&str> {
            let words = text.split([' ', ',', ';', '`', '\n']);
            words.filter(|word| word.starts_with('-') && word.len() > 1).collect()
        };
        let rows = include_str!("../../docs/mpiexec.md").lines();
        let first_cells =
            rows.filter_map(|row| row.strip_prefix("| `-").and(row.split('|').nth(1)));
        let documented: Vec<&str> = first_cells.flat_map(options).collect();
        for option in options(include_str!("help.txt")) {
            assert!(documented.contains(&option), "{option}");
        }
        for option in documented {
            assert!(!programs(option).is_err_and(|error| error.contains("no such")), "{option}");
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn whatever_is_accepted_has_whole_programs(line in "((-n|-env|-x|-H|--|-|:|=|2|a|-l=|) ){0,8}a") {
            if let Ok(shown) = programs(&line) {
                prop_assert!(shown.contains('[') && !shown.contains("[]") && !shown.contains("\":\""));
            }
        }
    }
}
