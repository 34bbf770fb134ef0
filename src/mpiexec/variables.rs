//! Builds each program's environment. `-env` overrides `-genv` and `-x`, and those override what is
//! inherited. `-x` and `--mca` apply to every program, but a program's own win over another's.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;

use bytes::Bytes;
use mpictl_proto::v1::{App, Variable};

use super::values::split_at_equals;
use crate::run::environment::{Assignment, Destination, for_ranks};

/// What the options say about the environment, either of one program or of all.
#[derive(Default)]
pub struct Variables {
    /// Which variables are inherited. A program's own choice replaces the global one.
    pub inherit: Option<Inherit>,
    /// In the order in which they apply.
    settings: Vec<Setting>,
}

/// What one option does to one variable.
struct Setting {
    name: OsString,
    change: Change,
    /// The program before which an `-x` or an `--mca` was written.
    program: Option<usize>,
}

pub enum Change {
    Set(OsString),
    /// Inherits the variable, whatever `inherit` says. A name that ends in `*` is a prefix.
    Export,
    /// Removes the variable. A name that ends in `*` is a prefix.
    Unset,
    /// Adds a part to a list such as `PATH`, which is inherited whatever `inherit` says.
    Extend {
        part: OsString,
        separator: char,
        in_front: bool,
    },
}

/// Which of mpiexec's own variables the ranks inherit.
pub enum Inherit {
    All,
    Only(Vec<OsString>),
}

impl Inherit {
    /// Parses a list of names, such as `A,B`.
    pub fn only(list: &OsStr) -> Self {
        let names = list.as_bytes().split(|byte| *byte == b',');
        Self::Only(names.map(|name| OsStr::from_bytes(name.trim_ascii()).into()).collect())
    }
}

impl Setting {
    fn inherits(&self) -> bool {
        matches!(self.change, Change::Export | Change::Extend { .. })
    }

    fn covers(&self, name: &OsStr) -> bool {
        match self.name.as_bytes().strip_suffix(b"*") {
            Some(prefix) => name.as_bytes().starts_with(prefix),
            None => self.name == name,
        }
    }
}

impl Variables {
    pub fn change(&mut self, name: impl Into<OsString>, change: Change, program: Option<usize>) {
        self.settings.push(Setting { name: name.into(), change, program });
    }

    pub fn assign(&mut self, name: impl Into<OsString>, value: impl Into<OsString>) {
        self.change(name, Change::Set(value.into()), None);
    }

    /// Applies `-x NAME` or `-x NAME=VALUE`.
    pub fn export(&mut self, word: &OsStr, program: Option<usize>) -> Result<(), String> {
        let (name, value) = split_at_equals(word);
        if name.is_empty() && value.is_some() {
            return Err("write NAME=VALUE".into());
        }
        self.change(name, value.map_or(Change::Export, Change::Set), program);
        Ok(())
    }

    /// Adds settings that all others override.
    pub fn put_first(&mut self, defaults: Self) {
        self.settings.splice(..0, defaults.settings);
    }

    /// Returns whether an option names this variable.
    pub fn mentions(&self, name: impl AsRef<OsStr>) -> bool {
        self.settings.iter().any(|setting| setting.name == name.as_ref())
    }

    /// Returns the settings that apply to the program with this number, in order. `self` holds the
    /// global options, and `own` the program's.
    fn settings_of<'a>(&'a self, number: usize, own: &'a Self) -> Vec<&'a Setting> {
        let is_own = |setting: &&Setting| setting.program == Some(number);
        let own_names: HashSet<_> =
            self.settings.iter().filter(is_own).map(|it| &it.name).collect();
        let applies =
            |it: &&Setting| it.program.is_none() || is_own(it) || !own_names.contains(&it.name);
        self.settings.iter().filter(applies).chain(&own.settings).collect()
    }

    /// Says whether a program inherits every variable, and else lists those that it does.
    fn inherited_by<'a>(&'a self, own: &'a Self) -> (bool, &'a [OsString]) {
        match own.inherit.as_ref().or(self.inherit.as_ref()) {
            Some(Inherit::Only(names)) => (false, names),
            Some(Inherit::All) | None => (true, &[]),
        }
    }

    /// Returns the names of the variables that options set, forward or remove for one program.
    pub fn chosen(&self, number: usize, own: &Self) -> Vec<Bytes> {
        let settings = self.settings_of(number, own);
        let is_covered = |name: &OsString| settings.iter().any(|it| it.covers(name));
        let matched = std::env::vars_os().map(|(name, _)| name).filter(is_covered);
        let named = settings.iter().map(|it| &it.name).chain(self.inherited_by(own).1).cloned();
        let names: BTreeSet<_> = named.chain(matched).collect();
        names.iter().map(|name| Bytes::copy_from_slice(name.as_bytes())).collect()
    }

    /// Returns the whole environment of the program with this number. `self` holds the global
    /// options, and `own` the program's.
    pub fn of_program(&self, number: usize, own: &Self, destination: Destination) -> Vec<Variable> {
        let settings = self.settings_of(number, own);
        let (all, listed) = self.inherited_by(own);
        let mut inherited: BTreeMap<_, _> = std::env::vars_os().collect();
        inherited.retain(|name, _| {
            // A variable that is asked for by name is forwarded even if it is bound to this host.
            listed.contains(name)
                || settings.iter().any(|it| it.inherits() && it.covers(name))
                || (all && destination.shares(name.as_bytes()))
        });
        let mut assigned: BTreeMap<OsString, OsString> = BTreeMap::new();
        for setting @ Setting { name, change, .. } in settings {
            match change {
                Change::Export => {}
                Change::Set(value) => drop(assigned.insert(name.clone(), value.clone())),
                Change::Unset => {
                    inherited.retain(|name, _| !setting.covers(name));
                    assigned.retain(|name, _| !setting.covers(name));
                }
                Change::Extend { part, separator, in_front } => {
                    let old = assigned.get(name).or(inherited.get(name));
                    let mut parts: Vec<&OsStr> =
                        old.iter().map(|old| old.as_os_str()).filter(|it| !it.is_empty()).collect();
                    parts.insert(if *in_front { 0 } else { parts.len() }, part);
                    let value = parts.join(OsStr::new(&separator.to_string()));
                    assigned.insert(name.clone(), value);
                }
            }
        }
        let assigned = assigned.into_iter().map(|(name, value)| Assignment::new(name, value));
        for_ranks(inherited, Destination::ThisHost, &assigned.collect::<Vec<_>>())
    }
}

/// Returns the job's common environment, which is sent only once, and removes it from each app.
///
/// It is `global` without the variables that some program must not see. Each app keeps only the
/// variables that it adds or overrides.
pub fn take_common(mut global: Vec<Variable>, apps: &mut [App]) -> Vec<Variable> {
    for app in apps.iter() {
        let names: HashSet<_> = app.env.iter().map(|variable| &variable.name[..]).collect();
        global.retain(|variable| names.contains(&variable.name[..]));
    }
    let common: HashSet<_> = global.iter().map(|each| (&each.name[..], &each.value[..])).collect();
    for app in apps {
        app.env.retain(|each| !common.contains(&(&each.name[..], &each.value[..])));
    }
    global
}
