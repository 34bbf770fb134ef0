//! Recognises MPICH 4.0's hang in `MPI_Finalize`, so that the user is told what it is.
//!
//! In `MPI_Finalize`, each rank sends its peers a flush request through UCX and waits for their
//! acknowledgements. It then waits in a PMI barrier, where it no longer reads its sockets. Over TCP,
//! a request that arrives after that is never acknowledged, so its sender never reaches the barrier.
//! No setting of MPICH or UCX prevents this.
//!
//! The sign of the hang is therefore a rank of that library which has waited long in a barrier, with
//! unread bytes on a TCP connection. A rank that only waits for a slower one has none.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::time::Duration;

use procfs::net::TcpState;
use procfs::process::{FDTarget, Process};

use crate::memory_maps::mapped_files;
use crate::process_tree;
use crate::rank_set::{Event, RankEvent};

/// How long ranks wait in a barrier before they are inspected, and the time between inspections.
const INSPECTION_INTERVAL: Duration = Duration::from_secs(10);

/// This names no node, so that the user sees it once however many nodes send it.
const NOTICE: &str = "warning: the job seems to hang in MPI_Finalize, which is a known fault of \
                      MPICH 4.0 with UCX over TCP; end it with `mpictl kill`, and build the \
                      program with Open MPI or MPICH 5";

/// Tells whether a program with these libraries can meet the hang. The paths must be those of the
/// files themselves and not of links to them, since only a file's name has the full version.
pub fn can_hang_in_finalize(libraries: &[impl AsRef<Path>]) -> bool {
    let has = |prefix| {
        let mut names = libraries.iter().filter_map(|path| path.as_ref().file_name()?.to_str());
        names.any(|name| name.starts_with(prefix))
    };
    // MPICH 4.0 has the library version 12.2.
    (has("libmpich.so.12.2.") || has("libmpi.so.12.2.")) && has("libucp.so.")
}

/// Follows which local ranks are in a PMI barrier, and inspects those that stay there.
#[derive(Default)]
pub struct FinalizeWatch {
    /// The pid of each live rank, by slot.
    pids: BTreeMap<usize, u32>,
    /// The slots of the ranks that are in a barrier.
    waiting: BTreeSet<usize>,
    next_inspection: Option<Duration>,
}

impl FinalizeWatch {
    /// Takes note of an event on its way to the rank set.
    pub fn observe(&mut self, event: &Event, now: Duration) {
        match event {
            Event::Rank(slot, RankEvent::Started { pid }) => _ = self.pids.insert(*slot, *pid),
            Event::Rank(slot, RankEvent::Exited(_)) => _ = self.pids.remove(slot),
            Event::Rank(slot, RankEvent::EnteredBarrier) => {
                self.waiting.insert(*slot);
                self.next_inspection = Some(now + INSPECTION_INTERVAL);
            }
            _ => {}
        }
    }

    /// Call this before ranks are let out of a barrier.
    pub fn barrier_released(&mut self) {
        self.waiting.clear();
        self.next_inspection = None;
    }

    /// Returns when [`Self::inspect`] should next be called.
    pub fn deadline(&self) -> Option<Duration> {
        self.next_inspection
    }

    /// Inspects the waiting ranks if that is due. Returns a notice for the user if they hang.
    pub fn inspect(&mut self, now: Duration) -> Option<String> {
        self.next_inspection.take_if(|due| *due <= now)?;
        let mut pids: Vec<_> =
            self.waiting.iter().filter_map(|slot| self.pids.get(slot).copied()).collect();
        // A rank may be a script that has started the MPI program.
        let children = process_tree::descendants_in(&process_tree::table(), pids.clone());
        pids.extend(children.iter().map(|child| child.pid));
        pids.retain(|pid| {
            let files: Vec<_> = mapped_files(*pid).into_iter().map(|file| file.path).collect();
            can_hang_in_finalize(&files)
        });
        if pids.iter().any(|pid| has_unread_tcp_data(*pid).unwrap_or(false)) {
            return Some(NOTICE.to_owned());
        }
        // Ranks of any other library need no second inspection.
        self.next_inspection = (!pids.is_empty()).then_some(now + INSPECTION_INTERVAL);
        None
    }
}

/// Tells whether any of a process's TCP connections holds bytes that it has not read.
fn has_unread_tcp_data(pid: u32) -> Option<bool> {
    let process = Process::new(pid.try_into().ok()?).ok()?;
    let sockets = process.fd().ok()?.flatten().filter_map(|fd| match fd.target {
        FDTarget::Socket(inode) => Some(inode),
        _ => None,
    });
    let sockets: BTreeSet<_> = sockets.collect();
    let mut connections = [process.tcp(), process.tcp6()].into_iter().flatten().flatten();
    Some(connections.any(|connection| {
        connection.state == TcpState::Established
            && connection.rx_queue > 0
            && sockets.contains(&connection.inode)
    }))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_mpich_4_0_with_ucx_can_hang() {
        let ucx = "/usr/lib/libucp.so.0.0.0";
        assert!(can_hang_in_finalize(&["/usr/lib/libmpich.so.12.2.2", ucx]));
        assert!(!can_hang_in_finalize(&["/usr/lib/libmpich.so.12.2.2", "/usr/lib/libfabric.so.1"]));
        assert!(!can_hang_in_finalize(&["/opt/lib/libmpi.so.12.6.2", ucx]));
        assert!(!can_hang_in_finalize(&["/usr/lib/libmpi.so.40.30.4", ucx]));
    }
}
