//! Cuts the text of a split input at line ends, into a part of about equal size for each rank.

use std::ops::Range;

use mpictl_proto::v1 as pb;

/// How much is read at first in search of a line's end. Each further read is twice as much.
const FIRST_READ_BYTES: u64 = 16 << 10;
const LONGEST_READ_BYTES: u64 = 8 << 20;
const NOT_TEXT: &str = "it is not plain text, so it cannot be cut; leave out --stage-cut";

/// Reads some bytes of an entry's file.
pub type Reader<'a> = dyn FnMut(&pb::FileEntry, Range<u64>) -> Result<Vec<u8>, String> + 'a;

/// Takes the files end to end, and returns the pieces that each rank gets, in order. A file's end is
/// also a line's end. An error has the file that caused it.
pub fn cut<'a>(
    files: &'a [pb::FileEntry],
    ranks: u32,
    read: &mut Reader,
) -> Result<Vec<pb::FileEntry>, (&'a pb::FileEntry, String)> {
    let total: u128 = files.iter().map(|file| u128::from(file.size)).sum();
    let (mut pieces, mut before) = (Vec::new(), 0u128);
    for file in files {
        let mut start = 0;
        while start < file.size {
            // A line goes to the rank in whose even share of the bytes it starts.
            let rank = (before + u128::from(start)) * u128::from(ranks) / total;
            let share_end = ((rank + 1) * total).div_ceil(ranks.into()) - before;
            let end = match u64::try_from(share_end) {
                Ok(end) if end < file.size => {
                    line_end(file, end - 1, read).map_err(|it| (file, it))?
                }
                _ => file.size,
            };
            // Compressed data has zeros in its header, if nowhere else.
            if start == 0 && end < file.size {
                line_end(file, 0, read).map_err(|it| (file, it))?;
            }
            let size = end - start;
            let piece =
                (size < file.size).then_some(pb::FilePiece { offset: start, file_size: file.size });
            pieces.push(pb::FileEntry { rank: rank as u32, size, piece, ..file.clone() });
            start = end;
        }
        before += u128::from(file.size);
    }
    Ok(pieces)
}

/// Returns the offset after the line that holds the byte at `offset`.
fn line_end(file: &pb::FileEntry, mut offset: u64, read: &mut Reader) -> Result<u64, String> {
    let mut length = FIRST_READ_BYTES;
    while offset < file.size {
        let data = read(file, offset..file.size.min(offset + length))?;
        if data.contains(&0) {
            return Err(NOT_TEXT.to_owned());
        }
        if let Some(at) = memchr::memchr(b'\n', &data) {
            return Ok(offset + at as u64 + 1);
        }
        (offset, length) = (offset + length, LONGEST_READ_BYTES.min(length * 2));
    }
    Ok(file.size)
}

#[cfg(test)]
mod tests {
    use mpictl_common::files::extent;
    use proptest::collection::vec;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn every_line_goes_whole_to_one_rank_and_the_parts_are_even(
            texts in vec("([ab]{0,9}\r?\n){0,12}[ab]{0,3}", 0..4),
            ranks in 1..9u32,
        ) {
            let file = |(index, text): (usize, &String)| {
                pb::FileEntry { mode: index as u32, size: text.len() as u64, ..Default::default() }
            };
            let files: Vec<_> = texts.iter().enumerate().map(file).collect();
            let slice = |it: &pb::FileEntry, range: Range<u64>| {
                &texts[it.mode as usize][range.start as usize..range.end as usize]
            };
            let pieces = cut(&files, ranks, &mut |it, range| Ok(slice(it, range).into())).unwrap();
            prop_assert_eq!(pieces.iter().map(|it| slice(it, extent(it).0)).collect::<String>(), texts.concat());
            prop_assert!(pieces.is_sorted_by(|a, b| a.rank <= b.rank && (a.rank, a.mode) != (b.rank, b.mode)));
            for piece in &pieces {
                let (range, size) = extent(piece);
                prop_assert!(piece.rank < ranks && (range.end == size || slice(piece, range).ends_with('\n')));
                let own: u64 = pieces.iter().filter(|it| it.rank == piece.rank).map(|it| it.size).sum();
                prop_assert!(own <= texts.concat().len() as u64 / u64::from(ranks) + 11);
            }
        }
    }
}
