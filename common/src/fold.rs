//! Writes many ranks or node names in one short line, such as `0-511,513` or `n[1-64,70]`.

use std::fmt::Write;

use crate::ids::ProcessId;

/// Past this many characters, the rest of a list is only counted.
const WIDTH: usize = 48;

/// Consecutive numbers between the same prefix and suffix.
struct Range<'a> {
    affixes: (&'a str, &'a str),
    first: &'a str,
    last: &'a str,
    count: usize,
}

/// Sorts ranks and folds them into ranges. They are written `R` in world 0 and `W.[R]` in other
/// worlds.
pub fn ranks(processes: impl IntoIterator<Item = ProcessId>) -> String {
    let mut processes: Vec<_> = processes.into_iter().collect();
    processes.sort_unstable();
    let written: Vec<_> = processes.iter().map(ProcessId::to_string).collect();
    names(written.iter().map(String::as_str))
}

/// Sorts numbers and folds them into ranges.
pub fn numbers(numbers: impl IntoIterator<Item = u32>) -> String {
    ranks(numbers.into_iter().map(|rank| ProcessId { world: 0, rank }))
}

/// Folds names into ranges of the last number in each. The names must already be in order.
pub fn names<'a>(names: impl IntoIterator<Item = &'a str>) -> String {
    let ranges = ranges(names);
    let mut width = 0;
    let mut previous = None;
    let fits = |range: &&Range<'a>| {
        let room = width < WIDTH;
        if previous.replace(range.affixes) != Some(range.affixes) {
            width += range.affixes.0.len() + range.affixes.1.len();
        }
        width += 1 + range.first.len() + if range.count > 1 { 1 + range.last.len() } else { 0 };
        room
    };
    let (shown, rest) = ranges.split_at(ranges.iter().take_while(fits).count());
    let families: Vec<_> = shown.chunk_by(|a, b| a.affixes == b.affixes).map(family).collect();
    let mut text = families.join(",");
    if !rest.is_empty() {
        let _ = write!(text, " and {} more", rest.iter().map(|range| range.count).sum::<usize>());
    }
    text
}

fn ranges<'a>(names: impl IntoIterator<Item = &'a str>) -> Vec<Range<'a>> {
    let mut ranges: Vec<Range<'a>> = Vec::new();
    for name in names {
        let (stem, suffix) =
            name.split_at(name.trim_end_matches(|c: char| !c.is_ascii_digit()).len());
        let (prefix, number) =
            stem.split_at(stem.trim_end_matches(|c: char| c.is_ascii_digit()).len());
        match ranges.last_mut() {
            Some(range) if range.affixes == (prefix, suffix) && follows(range, number) => {
                range.last = number;
                range.count += 1;
            }
            _ => ranges.push(Range {
                affixes: (prefix, suffix),
                first: number,
                last: number,
                count: 1,
            }),
        }
    }
    ranges
}

/// Whether `number` is the next in the range. A range keeps the leading zeros of its first number.
fn follows(range: &Range<'_>, number: &str) -> bool {
    let next = range.last.parse::<u64>().ok().and_then(|last| last.checked_add(1));
    next.is_some_and(|next| format!("{next:0width$}", width = range.first.len()) == number)
}

/// Writes ranges that have the same prefix and suffix.
fn family(ranges: &[Range<'_>]) -> String {
    let write = |range: &Range<'_>| match range.count {
        1 => range.first.to_owned(),
        _ => format!("{}-{}", range.first, range.last),
    };
    let numbers = ranges.iter().map(write).collect::<Vec<_>>().join(",");
    match ranges {
        [] | [Range { affixes: ("", ""), .. }, ..] => numbers,
        [Range { affixes: (prefix, suffix), count: 1, .. }] => format!("{prefix}{numbers}{suffix}"),
        [Range { affixes: (prefix, suffix), .. }, ..] => format!("{prefix}[{numbers}]{suffix}"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_fold_on_their_last_number() {
        let fold = |text: &str| names(text.split(' '));
        assert_eq!(fold("n1 n2 n3 n9 n10"), "n[1-3,9-10]");
        assert_eq!(fold("r1c08.hpc r1c09.hpc r1c10.hpc r2c01.hpc"), "r1c[08-10].hpc,r2c01.hpc");
        assert_eq!(fold("head n1 n02"), "head,n[1,02]");
    }

    #[test]
    fn spawned_worlds_keep_their_number() {
        let processes = [(1, 1), (0, 0), (1, 0), (0, 1), (0, 3)];
        assert_eq!(
            ranks(processes.map(|(world, rank)| ProcessId { world, rank })),
            "0-1,3,1.[0-1]"
        );
    }

    #[test]
    fn any_set_folds_into_a_short_line_that_accounts_for_every_rank() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..200 {
            let (size, density) = (random.u32(1..400), random.f64());
            let set: Vec<_> =
                (0..size).filter(|rank| *rank == 0 || random.f64() < density).collect();
            let text = ranks(set.iter().map(|&rank| ProcessId { world: 0, rank }));
            assert!(text.len() < WIDTH + 24, "{text}");

            let (shown, more) = text.split_once(" and ").unwrap_or((&text, "0"));
            let unfold = |range: &str| {
                let (first, last) = range.split_once('-').unwrap_or((range, range));
                first.parse::<u32>().unwrap()..=last.parse().unwrap()
            };
            let shown: Vec<_> = shown.split(',').flat_map(unfold).collect();
            let more: usize = more.trim_end_matches(" more").parse().unwrap();
            assert_eq!(shown, set[..set.len() - more]);
        }
    }
}
