//! The options of `mpictl run`, as they apply to the locales of a Chapel program.

use std::ffi::OsString;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::Path;

use mpictl_providers::NodeKind;

use super::{Assignment, Launch, MAX_LOCAL_AGENTS, Options};
use crate::failure::Failure;
use crate::profile::Profiles;

/// Chapel's launcher passes its settings to the locales in variables with these prefixes, so
/// `--no-inherit-env` keeps them.
const KEPT: [&str; 3] = ["GASNET_", "AMUDP_", "CHPL_"];

impl Options {
    pub fn command(&self) -> &[OsString] {
        &self.command
    }

    /// Lists what `--env` sets for Chapel and GASNet, whose launcher must see that too.
    pub fn launcher_settings(&self) -> impl Iterator<Item = (OsString, OsString)> {
        self.surroundings.env.iter().map(Assignment::to_pair).filter(|(name, _)| is_kept(name))
    }

    /// Builds a job that runs `command` once for each of `locales`, evenly on `nodes` nodes. `real` is
    /// the absolute path by which the command names the program; it is shipped unless the user chose a
    /// directory.
    pub fn into_locales(
        mut self,
        locales: u32,
        nodes: u32,
        command: Vec<OsString>,
        real: &Path,
        variables: &[(OsString, OsString)],
        profiles: &Profiles,
    ) -> Result<Launch, Failure> {
        if self.layout.ranks.or(self.layout.ppn).is_some() || self.layout.nodes.is_some() {
            return Err(Failure::usage(
                "--locales places the job: leave out -n, --ppn and --nodes",
            ));
        }
        if self.layout.programs {
            return Err(Failure::usage("a Chapel job has one program: leave out --programs"));
        }
        (self.layout.ranks, self.layout.nodes) =
            (Some(locales), Some(super::NodeCount::Exactly(nodes)));
        if self.place(profiles)?.node_kind() == NodeKind::ThisProcess {
            if i64::from(nodes) > MAX_LOCAL_AGENTS {
                return Err(Failure::usage(format!(
                    "one machine runs at most {MAX_LOCAL_AGENTS} locales: choose a cluster"
                )));
            }
            self.layout.local_agents = Some(nodes);
        }

        let inherited = std::env::vars_os().filter(|(name, _)| is_kept(name));
        let ours = variables.iter().cloned();
        let settings = inherited.chain(ours).map(|(name, value)| Assignment::new(name, value));
        self.surroundings.env.splice(..0, settings);

        self.command = command;
        if self.surroundings.wdir.is_none() {
            let shipped = self.files.ship_program(real)?;
            let (from, to) = (real.as_os_str().as_bytes(), shipped.as_bytes());
            if !self.command.iter_mut().any(|word| replace(word, from, to)) {
                return Err(Failure::usage(format!(
                    "cannot ship {real:?}, as its launcher's command does not name it plainly: \
                     move it to a path with no quote in it, or run it in place with --wdir"
                )));
            }
        }
        self.into_launch(profiles)
    }
}

fn is_kept(name: &OsString) -> bool {
    KEPT.iter().any(|it| name.as_bytes().starts_with(it.as_bytes()))
}

/// Replaces the path `from` where it stands as a whole word in `word`, and says whether it did. The
/// UDP conduit has the program's path in the middle of a shell command.
fn replace(word: &mut OsString, from: &[u8], to: &[u8]) -> bool {
    let bytes = word.as_bytes();
    let is_edge = |byte: Option<&u8>| byte.is_none_or(|byte| b" '\"".contains(byte));
    let found = memchr::memmem::find_iter(bytes, from)
        .map(|at| (&bytes[..at], &bytes[at + from.len()..]))
        .find(|(before, after)| is_edge(before.last()) && is_edge(after.first()));
    let replaced = found.map(|(before, after)| OsString::from_vec([before, to, after].concat()));
    replaced.map(|new| *word = new).is_some()
}
