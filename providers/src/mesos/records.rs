//! RecordIO, the framing of the event stream: a decimal length, a newline, and that many bytes.

use bytes::{Buf, Bytes, BytesMut};

/// A larger record is an error. An offer takes about a kilobyte, so this holds one from each agent
/// of the largest clusters.
const MAX_RECORD_BYTES: usize = 64 << 20;
const MAX_LENGTH_DIGITS: usize = 20;

/// Collects the stream's bytes, and splits them into records.
#[derive(Default)]
pub struct Records(BytesMut);

impl Records {
    pub fn push(&mut self, bytes: &[u8]) {
        self.0.extend_from_slice(bytes);
    }

    /// Takes the next record, if all of it has come.
    pub fn pop(&mut self) -> Result<Option<Bytes>, &'static str> {
        let digits = self.0.iter().take_while(|byte| byte.is_ascii_digit()).count();
        match (digits, self.0.get(digits)) {
            (..=MAX_LENGTH_DIGITS, None) => return Ok(None),
            (1..=MAX_LENGTH_DIGITS, Some(b'\n')) => {}
            _ => return Err("its answer is not a stream of Mesos events"),
        }
        let length = String::from_utf8_lossy(&self.0[..digits]).parse().ok();
        let length: usize = length
            .filter(|length| *length <= MAX_RECORD_BYTES)
            .ok_or("it sent an event of more than 64 MiB")?;
        if self.0.len() <= digits + length {
            return Ok(None);
        }
        self.0.advance(digits + 1);
        Ok(Some(self.0.split_to(length).freeze()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn records_need_not_line_up_with_chunks() {
        for seed in 0..200 {
            let mut random = fastrand::Rng::with_seed(seed);
            let mut text = || (0..random.u8(..30)).map(|_| random.char('\n'..='9')).collect();
            let sent: Vec<String> = (0..5).map(|_| text()).collect();
            let stream: String = sent.iter().map(|it| format!("{}\n{it}", it.len())).collect();
            let (mut records, mut received) = (Records::default(), Vec::new());
            for chunk in stream.as_bytes().chunks(random.usize(1..40)) {
                records.push(chunk);
                received.extend(std::iter::from_fn(|| records.pop().unwrap()));
            }
            assert_eq!(received, sent, "seed {seed}");
        }
    }

    #[test]
    fn what_is_not_a_modest_length_is_refused_at_once() {
        for bad in ["<html>", "\n", "12x", "67108865\n", "111111111111111111111"] {
            let mut records = Records::default();
            records.push(bad.as_bytes());
            assert!(records.pop().is_err(), "{bad:?}");
        }
    }
}
