//! Slurm's notations: node lists such as `n[08-11,20],gpu7`, counts such as `4(x2),2`, and the lines
//! in which `srun` says that a task has ended.

use std::ops::RangeInclusive;

use mpictl_common::hosts::MAX_HOSTS;
use mpictl_common::ids::{NameError, NodeName};
use mpictl_common::spec::MAX_RANKS;

/// No node name is longer. With [`MAX_HOSTS`], this bounds what a short list can expand to.
const MAX_NAME_BYTES: usize = 253;

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum ListError {
    #[error("its brackets do not pair up")]
    Brackets,
    #[error("{0:?} is neither a number nor a rising range")]
    Range(String),
    #[error("{0:?} is not COUNT or COUNT(xREPEAT), with a count of at most {MAX_RANKS}")]
    Count(String),
    #[error("the limit is {MAX_HOSTS} nodes, with names of {MAX_NAME_BYTES} bytes")]
    TooLarge,
    #[error(transparent)]
    Name(#[from] NameError),
}

/// Expands a node list into its names, in the order of `scontrol show hostnames`.
pub fn expand(list: &str) -> Result<Vec<NodeName>, ListError> {
    let mut inside = false;
    let separates = |c: char| {
        inside = c == '[' || (inside && c != ']');
        !inside && (c == ',' || c.is_whitespace())
    };
    let mut names = Vec::new();
    for item in list.split(separates).filter(|item| !item.is_empty()) {
        for name in expand_item(item, MAX_HOSTS - names.len())? {
            names.push(name.parse()?);
        }
    }
    Ok(names)
}

fn expand_item(item: &str, room: usize) -> Result<Vec<String>, ListError> {
    let (mut names, mut rest) = (vec![String::new()], item);
    while let Some((text, after)) = rest.split_once('[') {
        let (ranges, after) = after.split_once(']').ok_or(ListError::Brackets)?;
        append(&mut names, text)?;
        let numbers = numbers(ranges, room / names.len())?;
        let join = |name: &String, number: &String| format!("{name}{number}");
        // In Slurm's order the last bracket turns fastest, then the first, then the second.
        names = match after.contains('[') {
            true => numbers.iter().flat_map(|n| names.iter().map(|name| join(name, n))).collect(),
            false => names.iter().flat_map(|name| numbers.iter().map(|n| join(name, n))).collect(),
        };
        rest = after;
    }
    append(&mut names, rest)?;
    if names.len() > room { Err(ListError::TooLarge) } else { Ok(names) }
}

fn append(names: &mut [String], text: &str) -> Result<(), ListError> {
    if text.contains(']') {
        return Err(ListError::Brackets);
    }
    if names.iter().any(|name| name.len() + text.len() > MAX_NAME_BYTES) {
        return Err(ListError::TooLarge);
    }
    names.iter_mut().for_each(|name| name.push_str(text));
    Ok(())
}

/// Expands what stands between brackets, which gives at least one number. A range's numbers are
/// padded with zeros to the width of its first.
fn numbers(ranges: &str, room: usize) -> Result<Vec<String>, ListError> {
    let mut numbers = Vec::new();
    for text in ranges.split(',') {
        let (range, width) = range(text).ok_or_else(|| ListError::Range(excerpt(text)))?;
        if range.end() - range.start() >= (room - numbers.len()) as u64 || width > MAX_NAME_BYTES {
            return Err(ListError::TooLarge);
        }
        numbers.extend(range.map(|number| format!("{number:0width$}")));
    }
    Ok(numbers)
}

fn range(text: &str) -> Option<(RangeInclusive<u64>, usize)> {
    let (first, last) = text.split_once('-').unwrap_or((text, text));
    let range = digits(first)?..=digits(last)?;
    (!range.is_empty()).then_some((range, first.len()))
}

/// Expands a list of counts, such as `4(x2),2`, into one count for each node.
pub fn counts(text: &str) -> Result<Vec<u32>, ListError> {
    let mut counts = Vec::new();
    for item in text.split(',').map(str::trim) {
        let repeated = item.strip_suffix(')').and_then(|item| item.split_once("(x"));
        let (count, repeat) = repeated.unwrap_or((item, "1"));
        let parsed = digits(count).filter(|count| *count <= MAX_RANKS.into()).zip(digits(repeat));
        let (count, repeat) = parsed.ok_or_else(|| ListError::Count(excerpt(item)))?;
        if repeat > (MAX_HOSTS - counts.len()) as u64 {
            return Err(ListError::TooLarge);
        }
        counts.extend(std::iter::repeat_n(count as u32, repeat as usize));
    }
    Ok(counts)
}

/// Reads `srun: error: n[1-2]: tasks 0-1: Killed` as the nodes and how their tasks ended.
pub fn ended_tasks(line: &str) -> Option<(Vec<NodeName>, &str)> {
    let (nodes, rest) = line.strip_prefix("srun: error: ")?.split_once(": task")?;
    Some((expand(nodes).ok()?, rest.split_once(": ")?.1))
}

fn digits(text: &str) -> Option<u64> {
    text.parse().ok().filter(|_| !text.starts_with('+'))
}

fn excerpt(text: &str) -> String {
    text.chars().take(80).collect()
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn shown(list: &str) -> String {
        expand(list).unwrap().iter().map(NodeName::as_str).collect::<Vec<_>>().join(" ")
    }

    #[test]
    fn padding_is_kept_and_brackets_multiply() {
        assert_eq!(shown("n[08-11,20],gpu7"), "n08 n09 n10 n11 n20 gpu7");
        assert_eq!(shown("r[1-2]n[01-02]"), "r1n01 r1n02 r2n01 r2n02");
        assert_eq!(shown(" a[9-10]-ib,,b c\n"), "a9-ib a10-ib b c");
        assert_eq!(counts("4(x2),2"), Ok(vec![4, 4, 2]));
    }

    #[test]
    fn what_is_malformed_or_vast_is_refused() {
        for list in ["n[1-2", "n1]", "n[]", "n[1,]", "n[3-1]", "n[+1]", "n[[1]]", "-n1", "a/b"] {
            assert!(expand(list).is_err_and(|error| error != ListError::TooLarge), "{list}");
        }
        assert_eq!(expand("n[1-65536]").unwrap().len(), MAX_HOSTS);
        let long = format!("n[1-9999]{}", "[1]".repeat(9999));
        for list in ["n[1-65536],a", "n[0-18446744073709551615]", "r[1-300]n[1-300]", &long] {
            assert_eq!(expand(list), Err(ListError::TooLarge));
        }
        for text in ["", "4(x", "4(2)", "-1", "9999999", "1(x65537)", "1(x65536),1"] {
            assert!(counts(text).is_err(), "{text}");
        }
    }

    #[test]
    fn only_the_end_of_a_task_is_read_as_one() {
        let both = Some((expand("n1,n2").unwrap(), "Killed"));
        assert_eq!(ended_tasks("srun: error: n[1-2]: tasks 0-1: Killed"), both);
        assert_eq!(ended_tasks("srun: error: Unable to create step for job 1: no"), None);
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn a_list_means_its_names_written_out(
            items in vec(("[a-c]{1,3}", vec((0..120u32, 0..4u32, 1..4usize), 1..4)), 1..4),
        ) {
            let (mut list, mut names) = (Vec::new(), Vec::new());
            for (prefix, ranges) in items {
                let mut written = Vec::new();
                for (first, more, width) in ranges {
                    written.push(format!("{first:0width$}-{:0width$}", first + more));
                    names.extend((first..=first + more).map(|n| format!("{prefix}{n:0width$}")));
                }
                list.push(format!("{prefix}[{}]", written.join(",")));
            }
            prop_assert_eq!(shown(&list.join(",")), names.join(" "));
        }

        #[test]
        fn any_text_gives_a_bounded_answer(text in r"[n019,\[\]\-(x) é]{0,24}") {
            prop_assert!(expand(&text).unwrap_or_default().len() <= MAX_HOSTS);
            prop_assert!(counts(&text).unwrap_or_default().len() <= MAX_HOSTS);
        }
    }
}
