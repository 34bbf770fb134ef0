//! Builds each program's environment. `-env` overrides `-genv` and `-x`, and those override what is
//! inherited.

use std::collections::HashSet;
use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;

use mpictl_proto::v1::{App, Variable};

use crate::run::environment::{Assignment, for_ranks, is_host_bound};

/// What the options say about the environment, either of one program or of all.
#[derive(Default)]
pub struct Variables {
    /// Which variables are inherited. A program's own choice replaces the global one.
    pub inherit: Option<Inherit>,
    pub assignments: Vec<Assignment>,
    /// The names given to `-x`, which are inherited whatever `inherit` says.
    exported: Vec<OsString>,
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

impl Variables {
    /// Applies `-x NAME` or `-x NAME=VALUE`.
    pub fn export(&mut self, word: OsString) -> Result<(), &'static str> {
        if word.as_bytes().contains(&b'=') {
            self.assignments.push(Assignment::parse(word)?);
        } else {
            self.exported.push(word);
        }
        Ok(())
    }

    /// Returns the whole environment of a program. `self` holds the global options, and `own` the
    /// program's.
    pub fn of_program(&self, own: &Self, same_host: bool) -> Vec<Variable> {
        let (all, listed) = match own.inherit.as_ref().or(self.inherit.as_ref()) {
            Some(Inherit::Only(names)) => (false, &names[..]),
            Some(Inherit::All) | None => (true, &[][..]),
        };
        let inherited = std::env::vars_os().filter(|(name, _)| {
            // A variable that is asked for by name is forwarded even if it is bound to this host.
            listed.contains(name)
                || self.exported.contains(name)
                || (all && (same_host || !is_host_bound(name.as_bytes())))
        });
        for_ranks(inherited, true, &[&self.assignments[..], &own.assignments].concat())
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
