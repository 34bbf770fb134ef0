//! What the ranks of one world are told about it.

use std::collections::HashMap;

use crate::limits::MAX_MAPPING_BYTES;

/// One `MPI_COMM_WORLD`, as one node sees it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct World {
    /// The name of the world's key-value store. It must be unique to the job, attempt and world,
    /// because MPICH hashes it into its world id. It must be under 256 bytes, with no space,
    /// backslash or semicolon.
    pub kvs_name: String,
    /// The number of ranks on all nodes.
    pub size: u32,
    /// The value of `MPI_UNIVERSE_SIZE`. `None` leaves it unset.
    pub universe_size: Option<u32>,
    /// The `kvs_name` of the world that spawned this one.
    pub spawned_by: Option<String>,
    /// The ranks on this node.
    pub local: Vec<LocalRank>,
    /// The result of [`process_mapping`]. Without it, ranks find their neighbours by host name.
    pub mapping: Option<String>,
}

/// One rank of the world that runs on this node.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LocalRank {
    pub rank: u32,
    /// Which of the world's programs this rank runs, from 0.
    pub appnum: u32,
}

/// Writes the value of `PMI_process_mapping`, from `(node, ranks)` runs in rank order.
///
/// Intel MPI neither repeats a short pattern nor survives a gap in node numbers, and it and MPICH
/// 4.0 know only triples. So every rank is spelled out, and nodes are renumbered in order of
/// appearance. Returns `None` if there are no ranks or the result would pass [`MAX_MAPPING_BYTES`].
pub fn process_mapping(runs: impl IntoIterator<Item = (u32, u32)>) -> Option<String> {
    let mut numbers = HashMap::new();
    let mut runs = runs.into_iter().filter(|&(_, ranks)| ranks > 0).peekable();
    let mut blocks: Vec<(usize, usize, u64)> = Vec::new();
    while let Some((node, ranks)) = runs.next() {
        let mut ranks = u64::from(ranks);
        while let Some((_, more)) = runs.next_if(|&(next, _)| next == node) {
            ranks += u64::from(more);
        }
        let unused = numbers.len();
        let number = *numbers.entry(node).or_insert(unused);
        match blocks.last_mut() {
            Some((first, nodes, each)) if *first + *nodes == number && *each == ranks => {
                *nodes += 1
            }
            _ => blocks.push((number, 1, ranks)),
        }
    }
    let mut text = String::from("(vector");
    for (first, nodes, each) in &blocks {
        text += &format!(",({first},{nodes},{each})");
        if text.len() >= MAX_MAPPING_BYTES {
            return None;
        }
    }
    (!blocks.is_empty()).then(|| text + ")")
}
