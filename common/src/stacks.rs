//! Groups the backtraces of many ranks, and describes them in words.

use std::collections::BTreeMap;

use mpictl_proto::v1::{Process, Stack};

use crate::fold;

/// Joins stacks that are the same. The largest group comes first.
pub fn group(stacks: impl IntoIterator<Item = Stack>) -> Vec<Stack> {
    let mut groups = BTreeMap::<_, Vec<Process>>::new();
    for Stack { processes, frames, error } in stacks {
        groups.entry((frames, error)).or_default().extend(processes);
    }
    let stack = |((frames, error), mut processes): (_, Vec<Process>)| {
        processes.sort_unstable_by_key(|process| (process.world, process.rank));
        Stack { processes, frames, error }
    };
    let mut groups: Vec<Stack> = groups.into_iter().map(stack).collect();
    groups.sort_by_key(|stack| {
        (
            std::cmp::Reverse(stack.processes.len()),
            stack.processes.first().map(|it| (it.world, it.rank)),
        )
    });
    groups
}

/// Describes ranks by their innermost frame, as in "ranks 0-2,4-63 in MPI_Barrier; rank 3 in read".
pub fn summary(stacks: &[Stack]) -> String {
    let innermost = |stack: &Stack| Stack {
        frames: stack.frames.last().cloned().into_iter().collect(),
        ..stack.clone()
    };
    group(stacks.iter().map(innermost)).iter().map(line).collect::<Vec<_>>().join("; ")
}

/// Describes one group with all of its frames, as in "rank 3 in main > load > read".
pub fn line(stack: &Stack) -> String {
    let noun = if stack.processes.len() == 1 { "rank" } else { "ranks" };
    let ranks = fold::ranks(stack.processes.iter().map(|process| (*process).into()));
    match stack.frames.join(" > ") {
        frames if frames.is_empty() => format!("{noun} {ranks} not traced: {}", stack.error),
        frames => format!("{noun} {ranks} in {frames}"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ranks_in_one_call_are_summed_up_together_however_they_got_there() {
        let at = |rank, frames: &str| Stack {
            processes: vec![Process { world: 0, rank }],
            frames: frames.split(' ').map(str::to_owned).collect(),
            error: String::new(),
        };
        let stacks = group([
            at(3, "main read"),
            at(4, "main a MPI_Barrier"),
            at(0, "main MPI_Barrier"),
            at(1, "main MPI_Barrier"),
        ]);
        assert_eq!(summary(&stacks), "ranks 0-1,4 in MPI_Barrier; rank 3 in read");
        assert_eq!(
            stacks.iter().map(line).collect::<Vec<_>>(),
            [
                "ranks 0-1 in main > MPI_Barrier",
                "rank 3 in main > read",
                "rank 4 in main > a > MPI_Barrier"
            ]
        );
    }
}
