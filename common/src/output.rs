//! Compresses ranks' output on its way from the shepherd to the attached client. All of a job's
//! output crosses the coordinator's network twice, and copying and encrypting it costs more than
//! LZ4 does.

use mpictl_proto::v1::Piece;

/// The most output that one batch may hold.
pub const MAX_BATCH_BYTES: usize = 512 << 10;
/// The smallest piece that is compressed. Smaller ones would save too little.
const WORTHWHILE_BYTES: usize = 2 << 10;

/// A compressed piece does not unpack to the length that it states.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("a piece of output is damaged")]
pub struct Damaged;

/// Returns how many bytes of output a piece holds once it is unpacked.
pub fn length(piece: &Piece) -> usize {
    piece.lz4_length.map_or(piece.data.len(), |length| length as usize)
}

/// Compresses a piece in place, unless it is small or would shrink by less than a quarter.
pub fn pack(piece: &mut Piece) {
    let length = piece.data.len();
    if length >= WORTHWHILE_BYTES {
        let packed = lz4_flex::block::compress(&piece.data);
        if packed.len() <= length / 4 * 3 {
            (piece.data, piece.lz4_length) = (packed.into(), Some(length as u32));
        }
    }
}

/// Undoes [`pack`]. A piece that is not compressed is returned as it is.
pub fn unpack(piece: Piece) -> Result<Piece, Damaged> {
    let Some(length) = piece.lz4_length.map(|length| length as usize) else { return Ok(piece) };
    let data = (length <= MAX_BATCH_BYTES)
        .then(|| lz4_flex::block::decompress(&piece.data, length).ok())
        .flatten()
        .filter(|data| data.len() == length);
    Ok(Piece { data: data.ok_or(Damaged)?.into(), lz4_length: None, ..piece })
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn a_piece_comes_back_whole(word: Vec<u8>, times in 0..400usize) {
            let plain = Piece { offset: 7, data: word.repeat(times).into(), ..Piece::default() };
            let mut packed = plain.clone();
            pack(&mut packed);
            prop_assert_eq!(length(&packed), plain.data.len());
            prop_assert!(plain.data.len() < WORTHWHILE_BYTES || packed.lz4_length.is_some());
            prop_assert_eq!(unpack(packed), Ok(plain));
        }

        #[test]
        fn any_bytes_give_the_stated_length_or_an_error(data: Vec<u8>, stated in prop_oneof![0..200u32, any::<u32>()]) {
            let piece = Piece { data: data.into(), lz4_length: Some(stated), ..Piece::default() };
            prop_assert!(unpack(piece).ok().is_none_or(|piece| piece.data.len() == stated as usize));
        }
    }
}
