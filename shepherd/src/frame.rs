//! The framing of `shepherd.proto`, and the clock that both of its ends measure leases on.

use std::io;
use std::marker::PhantomData;

use bytes::{Buf, BufMut, BytesMut};
use mpictl_common::units::millis;
use nix::time::ClockId;
use prost::Message;
use tokio::net::UnixStream;
use tokio::net::unix::{OwnedReadHalf, OwnedWriteHalf};
use tokio_util::codec::{Decoder, Encoder, FramedRead, FramedWrite, LengthDelimitedCodec};

/// The longest message. A longer one is an error at either end.
pub const MAX_FRAME_BYTES: usize = 8 << 20;
/// The first byte of a connection that carries `ToShepherd` and `News`.
pub const CONTROL: u8 = b'c';
/// The first byte of a connection that carries `ToRanks` and `FromRanks`.
pub const STREAMS: u8 = b's';
/// The first byte of a connection that carries `FileReply` and `FileRequest`.
pub const FILES: u8 = b'f';
/// The first byte of a connection that carries `ToCommand` and `FromCommand`.
pub const COMMAND: u8 = b'x';
/// How many requests of a files connection the agent works on at once.
pub const MAX_FILE_REQUESTS: usize = 4;

const HEADER_BYTES: usize = 4;

/// Reads or writes messages of type `M`, each after its length in four big-endian bytes.
#[derive(Debug)]
pub struct Codec<M, const LIMIT: usize = MAX_FRAME_BYTES>(PhantomData<fn() -> M>);

pub type Reader<M> = FramedRead<OwnedReadHalf, Codec<M>>;
pub type Writer<M> = FramedWrite<OwnedWriteHalf, Codec<M>>;

/// Frames a connection whose kind byte is already sent or read.
pub fn split<In: Message + Default, Out: Message>(socket: UnixStream) -> (Reader<In>, Writer<Out>) {
    let (read, write) = socket.into_split();
    (FramedRead::new(read, Codec::default()), FramedWrite::new(write, Codec::default()))
}

/// Reads `CLOCK_BOOTTIME`, which all processes of a node share and which runs on through a suspend.
pub fn boot_clock_ms() -> u64 {
    // Every kernel since 2.6.39 has this clock.
    ClockId::CLOCK_BOOTTIME.now().map_or(0, |now| millis(now.into()))
}

impl<M, const LIMIT: usize> Default for Codec<M, LIMIT> {
    fn default() -> Self {
        Self(PhantomData)
    }
}

impl<M: Message + Default, const LIMIT: usize> Decoder for Codec<M, LIMIT> {
    type Item = M;
    type Error = io::Error;

    fn decode(&mut self, buffer: &mut BytesMut) -> io::Result<Option<M>> {
        // The length stays in the buffer until the whole frame has come. So the decoder needs no
        // state, and callers may make a new one for each call.
        let mut frames = LengthDelimitedCodec::builder()
            .length_field_length(HEADER_BYTES)
            .max_frame_length(LIMIT)
            .length_adjustment(HEADER_BYTES as isize)
            .num_skip(0)
            .new_codec();
        let Some(mut frame) = frames.decode(buffer)? else { return Ok(None) };
        frame.advance(HEADER_BYTES);
        Ok(Some(M::decode(frame.freeze())?))
    }
}

impl<M: Message, const LIMIT: usize> Encoder<M> for Codec<M, LIMIT> {
    type Error = io::Error;

    /// Writes the length itself. `LengthDelimitedCodec` takes only a finished body, and that extra
    /// copy was measured to triple the time for a full batch of output (61 µs against 20).
    fn encode(&mut self, message: M, buffer: &mut BytesMut) -> io::Result<()> {
        let length = message.encoded_len();
        if length > LIMIT {
            let cause = format!("a message of {length} bytes is over the limit of {LIMIT}");
            return Err(io::Error::new(io::ErrorKind::InvalidData, cause));
        }
        buffer.reserve(HEADER_BYTES + length);
        buffer.put_u32(length as u32);
        Ok(message.encode(buffer)?)
    }
}

#[cfg(test)]
mod tests {
    use mpictl_proto::v1::Input;
    use proptest::collection::vec;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    #[test]
    fn an_oversized_frame_is_refused_at_both_ends() {
        let mut codec = Codec::<Input>::default();
        let header = (MAX_FRAME_BYTES as u32 + 1).to_be_bytes();
        assert!(codec.decode(&mut BytesMut::from(&header[..])).is_err());
        let input = Input { data: vec![0; MAX_FRAME_BYTES].into(), ..Input::default() };
        assert!(codec.encode(input, &mut BytesMut::new()).is_err());
    }

    #[test]
    fn a_frame_is_a_big_endian_length_and_a_body_and_may_fill_the_limit() {
        let input = Input { data: "abc".into(), ..Input::default() };
        let frame = [&[0, 0, 0, 5], &input.encode_to_vec()[..]].concat();
        let mut wire = BytesMut::new();
        Codec::<Input, 5>::default().encode(input.clone(), &mut wire).unwrap();
        assert_eq!(wire, frame);
        assert!(Codec::<Input, 4>::default().decode(&mut wire.clone()).is_err());
        // Each call has a decoder of its own, as in the shepherd.
        let decode = |buffer: &mut BytesMut| Codec::<Input, 5>::default().decode(buffer).unwrap();
        let mut buffer = wire.split_to(6);
        assert_eq!(decode(&mut buffer), None);
        buffer.unsplit(wire);
        assert_eq!(decode(&mut buffer), Some(input));
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn messages_survive_any_cut(payloads in vec(vec(any::<u8>(), 0..40), 0..8), cut in 1..50usize) {
            let input = |data: Vec<u8>| Input { data: data.into(), ..Input::default() };
            let sent: Vec<_> = payloads.into_iter().map(input).collect();
            let (mut codec, mut wire) = (Codec::<Input>::default(), BytesMut::new());
            for message in &sent {
                codec.encode(message.clone(), &mut wire).unwrap();
            }
            let (mut buffer, mut received) = (BytesMut::new(), Vec::new());
            for chunk in wire.chunks(cut) {
                buffer.extend_from_slice(chunk);
                received.extend(std::iter::from_fn(|| codec.decode(&mut buffer).unwrap()));
            }
            prop_assert_eq!(received, sent);
        }
    }
}
