//! Each program's environment. In rising precedence: what it inherits, `-genv` and `-x`, `-env`.

use std::collections::HashSet;
use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;

use mpictl_proto::v1::{App, Variable};

use crate::run::environment::{Assignment, for_ranks, is_host_bound};

/// What the options say, for one program or for all.
#[derive(Default)]
pub struct Variables {
    /// A program's own replaces the global one.
    pub inherit: Option<Inherit>,
    pub assignments: Vec<Assignment>,
    /// Inherited whatever `inherit` says.
    exported: Vec<OsString>,
}

pub enum Inherit {
    All,
    Only(Vec<OsString>),
}

impl Inherit {
    /// From `A,B`.
    pub fn only(list: &OsStr) -> Self {
        let names = list.as_bytes().split(|byte| *byte == b',');
        Self::Only(names.map(|name| OsStr::from_bytes(name.trim_ascii()).into()).collect())
    }
}

impl Variables {
    /// `NAME` or `NAME=VALUE`.
    pub fn export(&mut self, word: OsString) -> Result<(), &'static str> {
        if word.as_bytes().contains(&b'=') {
            self.assignments.push(Assignment::parse(word)?);
        } else {
            self.exported.push(word);
        }
        Ok(())
    }

    /// The whole environment of a program, where `self` is the global options.
    pub fn of_program(&self, own: &Self, same_host: bool) -> Vec<Variable> {
        let (all, listed) = match own.inherit.as_ref().or(self.inherit.as_ref()) {
            Some(Inherit::Only(names)) => (false, &names[..]),
            Some(Inherit::All) | None => (true, &[][..]),
        };
        let inherited = std::env::vars_os().filter(|(name, _)| {
            // What is asked for by name travels even if it is bound to this host.
            listed.contains(name)
                || self.exported.contains(name)
                || (all && (same_host || !is_host_bound(name.as_bytes())))
        });
        for_ranks(inherited, true, &[&self.assignments[..], &own.assignments].concat())
    }
}

/// The job's environment, which is sent once: what the global options give, less anything
/// that some program must not see. Each program keeps only what it lays over that.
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
