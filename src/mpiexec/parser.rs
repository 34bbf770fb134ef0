//! Reads mpiexec's command line against the table of [`options`]. As in Hydra, an option may have
//! any number of dashes and any letter case, `-option=value` works, and `:` separates programs.
//! clap cannot express this grammar.
//!
//! Reading goes on after a bad option, so that one refusal names them all.

use std::collections::{BTreeMap, VecDeque};
use std::ffi::{OsStr, OsString};
use std::fmt::Display;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use mpictl_common::host_names::{is_this_machine, same_host};
use mpictl_common::hosts::{Host, Hosts};
use mpictl_common::text_file::FileError;

use super::arguments::{Arguments, Program, Request};
use super::dialect::Dialect;
use super::options::{self, ASSIGNMENT, Effect, Owner, Row};
use super::values::{Values, split_at_equals};
use super::{mca, word_file};

/// The most faults that one refusal lists. Reading stops there, since the input is then probably
/// not a command line at all.
const MAX_FAULTS: usize = 50;

/// Parses the words that follow `mpiexec`. `dialect` overrides the one that the options suggest.
/// The error has a message for each fault.
pub fn parse(words: Vec<OsString>, dialect: Option<Dialect>) -> Result<Request, Vec<String>> {
    let mut line = Line::default();
    line.read(words.into());
    if line.request.is_none() {
        line.finish(dialect);
    }
    if !line.faults.is_empty() {
        return Err(line.faults);
    }
    Ok(line.request.unwrap_or_else(|| Request::Run(line.all.into())))
}

/// A command line that is being read. The rows of the table write to it.
#[derive(Default)]
pub struct Line {
    pub all: Arguments,
    /// Set by an option such as `-help`, which ends the reading.
    pub request: Option<Request>,
    /// The file of hosts to use if no other option names any.
    pub default_host_file: Option<PathBuf>,
    /// Options that MCA parameters stand for, each with its value. The line's own options win.
    pub implied: Vec<mca::Implied>,
    /// Collects the options of the program that comes next.
    next: Program,
    next_has_options: bool,
    /// The hosts that were named before each program, by its number.
    hosts: BTreeMap<usize, NamedHosts>,
    /// The names of the rows that have been applied.
    given: Vec<&'static str>,
    in_file: bool,
    faults: Vec<String>,
}

/// The hosts that the options before one program name.
#[derive(Default)]
pub struct NamedHosts {
    pub listed: Vec<Host>,
    pub file: Option<Hosts>,
}

impl Line {
    /// Returns the program that comes next, for an option that applies only to it.
    pub fn program(&mut self) -> &mut Program {
        self.next_has_options = true;
        &mut self.next
    }

    /// Returns the number of the program that comes next, counted from 0.
    pub fn program_number(&self) -> usize {
        self.all.programs.len()
    }

    /// Returns the hosts that are named for the program that comes next.
    pub fn own_hosts(&mut self) -> &mut NamedHosts {
        self.hosts.entry(self.program_number()).or_default()
    }

    /// Reads a `-configfile` or an `--app` file. Each line is read as if it stood between colons.
    pub fn read_file(&mut self, path: &Path) -> Result<(), String> {
        if self.in_file {
            return Err("one file of programs cannot name another".into());
        }
        let lines = word_file::read(path).map_err(|error| error.to_string())?;
        self.in_file = true;
        for (number, text) in lines {
            let known = self.faults.len();
            match word_file::split(&text) {
                _ if self.has_ended() => break,
                Ok(words) => self.read(words.into_iter().map(Into::into).collect()),
                Err(cause) => self.faults.push(cause),
            }
            for fault in &mut self.faults[known..] {
                *fault = FileError::at(path, number, &fault).to_string();
            }
        }
        self.in_file = false;
        Ok(())
    }

    fn has_ended(&self) -> bool {
        self.request.is_some() || self.faults.len() >= MAX_FAULTS
    }

    fn read(&mut self, mut words: VecDeque<OsString>) {
        while let Some(word) = words.pop_front().filter(|_| !self.has_ended()) {
            if word == "--" || !is_option(&word) {
                let rest = std::iter::from_fn(|| words.pop_front());
                let command = (word != "--").then_some(word).into_iter().chain(rest);
                self.add_program(command.take_while(|word| word != ":").collect());
            } else if let Err(fault) = self.read_option(&word, &mut words) {
                self.faults.push(fault);
            }
        }
    }

    fn add_program(&mut self, command: Vec<OsString>) {
        if command.is_empty() {
            self.faults.push("a program is missing before a : or after --".into());
        }
        self.all.programs.push(Program { command, ..std::mem::take(&mut self.next) });
        self.next_has_options = false;
    }

    /// Applies one option. It takes the option's values from `words`, even if it fails.
    fn read_option(&mut self, word: &OsStr, words: &mut VecDeque<OsString>) -> Result<(), String> {
        let (written, joined) = split_at_equals(word);
        let written = written.to_string_lossy();
        let Some(row) = options::find(&written) else {
            // A plain word between this option and a known or long one is more likely its value than a
            // program.
            let is_known = |word: &OsString| {
                word.as_bytes().starts_with(b"--")
                    || is_option(word) && options::find(&word.to_string_lossy()).is_some()
            };
            let is_plain = |word: &OsString| !is_option(word) && !word.as_bytes().contains(&b'/');
            if joined.is_none()
                && words.front().is_some_and(is_plain)
                && words.get(1).is_some_and(is_known)
            {
                words.pop_front();
            }
            return Err(format!(
                "{written}: this mpiexec has no such option; `mpiexec -help` lists those it has"
            ));
        };
        let mut values: VecDeque<_> = joined.into_iter().collect();
        let wanted = match (row.values, values.front().or(words.front())) {
            (ASSIGNMENT, Some(first)) if first.as_bytes().contains(&b'=') => 1,
            (ASSIGNMENT, _) => 2,
            (count, _) => count,
        };
        let Some(missing) = wanted.checked_sub(values.len()) else {
            return Err(format!("{written} takes no value"));
        };
        values.extend(words.drain(..missing.min(words.len())));
        self.apply(row, Values(values)).map_err(|cause| format!("{written}: {cause}"))
    }

    fn apply(&mut self, row: &Row, mut values: Values) -> Result<(), String> {
        if row.owner == Owner::OpenMpi {
            self.all.dialect = Dialect::OpenMpi;
        }
        self.given.push(row.names);
        match row.effect {
            Effect::Apply(apply) => apply(self, &mut values),
            Effect::Accept => (0..row.values).try_for_each(|_| values.word().map(drop)),
            Effect::Refuse(advice) => Err(format!("not supported: {advice}")),
        }
    }

    /// Makes the decisions that need the whole line.
    fn finish(&mut self, dialect: Option<Dialect>) {
        // A bad option may have taken the program for its value.
        if self.faults.is_empty() && (self.all.programs.is_empty() || self.next_has_options) {
            let usage = "a program is missing: write mpiexec [OPTIONS] PROGRAM [ARGS...]";
            self.faults.push(usage.into());
        }
        if self.all.placement.suggests_open_mpi() {
            self.all.dialect = Dialect::OpenMpi;
        }
        if dialect.unwrap_or(self.all.dialect) == Dialect::OpenMpi
            && let Err(fault) = mca::read_environment(self)
        {
            self.faults.push(fault);
        }
        let decided = self.all.placement.decided_options();
        for mca::Implied { parameter, option, value } in std::mem::take(&mut self.implied) {
            if let Some(row) = options::find(option).filter(|row| !self.given.contains(&row.names))
                && !decided.contains(&option)
                && let Err(cause) = self.apply(row, Values([value].into()))
            {
                self.faults.push(format!("the MCA parameter {parameter}: {cause}"));
            }
        }
        self.all.dialect = dialect.unwrap_or(self.all.dialect);
        self.faults.extend(self.all.placement.check().err());
        if let Err(fault) = self.assign_hosts() {
            self.faults.push(fault);
        }
    }

    /// Gives the job and its programs their hosts. Hosts that are named only once, or alike wherever they
    /// are named, are for all.
    fn assign_hosts(&mut self) -> Result<(), String> {
        let named = std::mem::take(&mut self.hosts).into_iter();
        let chosen = named.map(|(number, named)| Ok((number, named.chosen()?)));
        let mut chosen: Vec<(usize, Hosts)> = chosen.collect::<Result<_, String>>()?;
        if chosen.iter().all(|(_, hosts)| *hosts == chosen[0].1) {
            chosen.truncate(1);
        }
        let (several, mut all) = (chosen.len() > 1, Vec::new());
        for (number, hosts) in chosen {
            all.extend_from_slice(hosts.as_slice());
            if let Some(program) = self.all.programs.get_mut(number).filter(|_| several) {
                program.hosts = Some(hosts);
            }
        }
        self.all.hosts = match all[..] {
            [] => self.read_default_hosts()?,
            _ => Some(Hosts::new(all).map_err(|error| error.to_string())?),
        };
        Ok(())
    }

    /// Reads the default host file. As in Open MPI, it may be `none` or name no host.
    fn read_default_hosts(&mut self) -> Result<Option<Hosts>, String> {
        let Some(path) = self.default_host_file.take().filter(|path| path != Path::new("none"))
        else {
            return Ok(None);
        };
        let named = |cause: &dyn Display| format!("the default host file: {cause}");
        if word_file::read(&path).map_err(|error| named(&error))?.is_empty() {
            return Ok(None);
        }
        self.all.placement.read_host_file(&path).map(Some).map_err(|cause| named(&cause))
    }
}

impl NamedHosts {
    /// Returns the hosts. As in Open MPI, a list beside a file chooses among the file's hosts, and
    /// a host that the list gives no count has the file's slots.
    fn chosen(mut self) -> Result<Hosts, String> {
        match self.file {
            Some(file) if self.listed.is_empty() => return Ok(file),
            Some(file) => {
                for host in &mut self.listed {
                    let (name, lines) = (host.name.as_str(), || file.as_slice().iter());
                    let found = lines().find(|line| same_host(line.name.as_str(), name));
                    let here = || lines().find(|line| is_this_machine(line.name.as_str()));
                    let Some(found) = found.or_else(|| here().filter(|_| is_this_machine(name)))
                    else {
                        return Err(format!("host {} is not in the host file", host.name));
                    };
                    if host.slots == 1 {
                        *host = found.clone();
                    }
                }
            }
            None => {}
        }
        Hosts::new(self.listed).map_err(|error| error.to_string())
    }
}

fn is_option(word: &OsStr) -> bool {
    word.as_bytes().starts_with(b"-")
}

#[cfg(test)]
mod tests;
