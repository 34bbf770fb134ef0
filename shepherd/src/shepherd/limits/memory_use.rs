//! Measures the memory of a tree of processes through `/proc`.
//!
//! It counts what the kernel could not simply drop: anonymous and shared memory, resident or
//! swapped. Mapped files do not count.
//!
//! The few fields are picked out by hand. Every process of every rank is read up to ten times a
//! second, and `procfs` was measured at 31 µs for a `status` file against 9 µs for this. It also
//! refuses the file of a process whose name is not UTF-8.

use std::fs;

use crate::process_tree::Entry;

/// The kernel counts resident pages in batches, so two readings of one size can differ.
const COUNTING_SLACK_BYTES: u64 = 1 << 20;

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct MemoryUse {
    /// The bytes that the processes hold now.
    pub held: u64,
    /// The most that any one of the processes has had resident, even between two samples.
    pub high_water: u64,
}

impl MemoryUse {
    /// Measures these processes. A page that they share counts once for each of them, unless the
    /// sum passes `limit`. Only then are such pages divided, since that makes the kernel walk every
    /// page table.
    pub fn of(tree: &[Entry], limit: Option<u64>) -> Self {
        let read = |entry: &Entry, file| {
            let bytes = fs::read(format!("/proc/{}/{file}", entry.process.pid));
            String::from_utf8_lossy(&bytes.unwrap_or_default()).into_owned()
        };
        let statuses: Vec<_> = tree.iter().map(|entry| read(entry, "status")).collect();
        let mut held = statuses.iter().map(|status| whole(status)).sum();
        if limit.is_some_and(|limit| held > limit) {
            // A process that has made itself undumpable shows no proportions.
            let divided = |entry| {
                sum(&read(entry, "smaps_rollup"), &["Pss_Anon:", "Pss_Shmem:", "SwapPss:"])
                    .unwrap_or_else(|| whole(&read(entry, "status")))
            };
            held = tree.iter().map(divided).sum();
        }
        let high_water = statuses.iter().filter_map(|status| sum(status, &["VmHWM:"])).max();
        Self { held, high_water: high_water.unwrap_or(0) }
    }
}

/// Returns what one process holds, from its `status` file. Before Linux 4.5 that file does not tell
/// mapped files from other memory, so they count too.
fn whole(status: &str) -> u64 {
    sum(status, &["RssAnon:", "RssShmem:", "VmSwap:"])
        .or_else(|| sum(status, &["VmRSS:", "VmSwap:"]))
        .unwrap_or(0)
}

/// Whether the shepherd itself has had as much as `peak` resident.
pub fn could_be_ours(peak: u64) -> bool {
    let status = fs::read_to_string("/proc/self/status").unwrap_or_default();
    sum(&status, &["VmHWM:"]).is_some_and(|ours| peak <= ours + COUNTING_SLACK_BYTES)
}

/// Adds up lines such as `VmSwap:  12 kB`, in bytes. Returns `None` if a key is missing.
fn sum(text: &str, keys: &[&str]) -> Option<u64> {
    let bytes = |key: &&str| {
        let value = text.lines().find_map(|line| line.strip_prefix(key))?;
        value.strip_suffix("kB")?.trim().parse::<u64>().ok()?.checked_mul(1024)
    };
    keys.iter().map(bytes).sum()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn fields_are_summed_in_bytes() {
        let status = "Name:\tVmSwap: 9 kB\nRssAnon:\t     3 kB\nVmSwap:\t 4 kB\n";
        assert_eq!(sum(status, &["RssAnon:", "VmSwap:"]), Some(7 << 10));
        assert_eq!(sum(status, &["RssAnon:", "RssShmem:"]), None);
    }

    #[test]
    fn an_old_kernels_status_gives_the_resident_size() {
        assert_eq!(whole("VmRSS:\t 9 kB\nVmSwap:\t 1 kB\n"), 10 << 10);
    }

    #[test]
    fn memory_that_we_touch_is_seen_by_both_measures() {
        let block = std::hint::black_box(vec![1u8; 16 << 20]);
        let us = [Entry::read(std::process::id()).unwrap()];
        for limit in [None, Some(1)] {
            assert!(MemoryUse::of(&us, limit).held >= block.len() as u64);
        }
    }
}
