//! The indices of an array of jobs, which a user writes as in `1-200%8` or `0,10-50:5`.

use mpictl_proto::v1::{ArraySpec, IndexRange};

pub const MAX_MEMBERS: u32 = 1_000_000;

/// Why an array cannot have these indices.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum ArrayError {
    #[error(
        "write FIRST-LAST, with :STEP or with commas if need be, and %N for at most N at a time"
    )]
    Syntax,
    #[error("a range must not end below its start, and its step must be at least 1")]
    BadRange,
    #[error("index {0} lies within another range")]
    Overlap(u32),
    #[error("an array has 1 to {MAX_MEMBERS} members")]
    Size,
    #[error("the number after % must be at least 1")]
    NoneAtOnce,
}

/// Reads the value of `--array`. Its ranges may come in any order.
pub fn parse(text: &str) -> Result<ArraySpec, ArrayError> {
    let number = |text: &str| text.trim().parse::<u32>().map_err(|_| ArrayError::Syntax);
    let range = |text: &str| {
        let (ends, step) = text.split_once(':').unwrap_or((text, "1"));
        let (first, last) = ends.split_once('-').unwrap_or((ends, ends));
        Ok(IndexRange { first: number(first)?, last: number(last)?, step: number(step)? })
    };
    let (ranges, at_once) =
        text.split_once('%').map_or((text, None), |(it, most)| (it, Some(most)));
    let mut ranges = ranges.split(',').map(range).collect::<Result<Vec<_>, _>>()?;
    ranges.sort_by_key(|range| range.first);
    let array = ArraySpec { ranges, at_once: at_once.map(number).transpose()? };
    check(&array).map(|()| array)
}

pub fn check(array: &ArraySpec) -> Result<(), ArrayError> {
    if array.ranges.iter().any(|range| range.last < range.first || range.step == 0) {
        return Err(ArrayError::BadRange);
    }
    if let Some(pair) = array.ranges.windows(2).find(|pair| pair[1].first <= pair[0].last) {
        return Err(ArrayError::Overlap(pair[1].first));
    }
    if !(1..=MAX_MEMBERS).contains(&size(array)) {
        return Err(ArrayError::Size);
    }
    if array.at_once == Some(0) { Err(ArrayError::NoneAtOnce) } else { Ok(()) }
}

/// Counts the members of an array whose ranges are checked.
pub fn size(array: &ArraySpec) -> u32 {
    let members = |it: &IndexRange| ((it.last - it.first) / it.step).saturating_add(1);
    array.ranges.iter().map(members).fold(0, u32::saturating_add)
}

/// Returns the index that follows `last`, or with `None` the first.
pub fn next_index(array: &ArraySpec, last: Option<u32>) -> Option<u32> {
    let least = last.map_or(Some(0), |last| last.checked_add(1))?;
    let later = &array.ranges[array.ranges.partition_point(|range| range.last < least)..];
    later.iter().find_map(|range| {
        let offset = least.saturating_sub(range.first).checked_next_multiple_of(range.step)?;
        range.first.checked_add(offset).filter(|index| *index <= range.last)
    })
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn indices(array: &ArraySpec) -> Vec<u32> {
        std::iter::successors(next_index(array, None), |it| next_index(array, Some(*it))).collect()
    }

    #[test]
    fn ranges_are_read_in_any_order_and_mistakes_are_named() {
        let array = parse("20-31:5, 7,1-3 % 2").unwrap();
        assert_eq!((indices(&array), array.at_once), (vec![1, 2, 3, 7, 20, 25, 30], Some(2)));
        assert_eq!(indices(&parse("4294967294-4294967295").unwrap()), [u32::MAX - 1, u32::MAX]);
        for (text, error) in [
            ("", ArrayError::Syntax),
            ("1-", ArrayError::Syntax),
            ("3-1", ArrayError::BadRange),
            ("1-3:0", ArrayError::BadRange),
            ("1-5,5", ArrayError::Overlap(5)),
            ("0-4294967295", ArrayError::Size),
            ("1-3%0", ArrayError::NoneAtOnce),
        ] {
            assert_eq!(parse(text), Err(error), "{text}");
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn an_array_has_as_many_indices_as_its_size_says(text in "([0-9]{1,2}(-[0-9]{1,3}(:[0-9])?)?,){0,2}[0-9]{3}") {
            if let Ok(array) = parse(&text) {
                let all = indices(&array);
                prop_assert!(all.is_sorted_by(|a, b| a < b));
                prop_assert_eq!(all.len() as u32, size(&array));
            }
        }
    }
}
