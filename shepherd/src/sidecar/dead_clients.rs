//! Has the library forget each local rank that has died, so that no later collective waits for it.
//!
//! The library takes a rank out of the open collectives only when it notices that the rank's connection is
//! gone, and never does so for one that it has forgotten. So this waits for that, and for the shepherd's word.

use std::collections::BTreeSet;
use std::sync::{Mutex, PoisonError};

use mpictl_common::ids::{AttemptId, ProcessId};

use super::ffi::Library;
use super::worlds;

/// Both of the sidecar's threads use it.
pub struct DeadClients {
    id: AttemptId,
    library: Library,
    signs: Mutex<Signs>,
}

#[derive(Default)]
struct Signs {
    dead: BTreeSet<ProcessId>,
    disconnected: BTreeSet<ProcessId>,
}

impl DeadClients {
    pub fn new(id: AttemptId, library: Library) -> Self {
        Self { id, library, signs: Mutex::default() }
    }

    /// Notes the shepherd's word that a rank is dead.
    pub fn died(&self, process: ProcessId) {
        self.note(process, |signs| signs.dead.insert(process));
    }

    /// Notes whether a rank has a connection. One that is a script may lose several, and live on.
    pub fn set_connected(&self, process: ProcessId, is_connected: bool) {
        self.note(process, |signs| match is_connected {
            true => signs.disconnected.remove(&process),
            false => signs.disconnected.insert(process),
        });
    }

    fn note(&self, process: ProcessId, change: impl FnOnce(&mut Signs) -> bool) {
        let mut signs = self.signs.lock().unwrap_or_else(PoisonError::into_inner);
        change(&mut signs);
        if signs.dead.contains(&process) && signs.disconnected.remove(&process) {
            drop(signs);
            self.library.forget(worlds::proc(self.id, process));
        }
    }
}
