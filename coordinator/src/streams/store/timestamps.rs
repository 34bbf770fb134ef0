//! Records when stored output arrived. A timestamp covers the bytes from its offset to the next
//! one's.

/// Output that arrives within this long of a timestamp gets none of its own.
const RESOLUTION_MS: u64 = 100;
const ENCODED_BYTES: usize = 16;
/// A segment's timestamps may take as much space as its data, and this much more.
const EXTRA_BYTES: u64 = 4096;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Timestamp {
    pub offset: u64,
    /// The time of arrival, in milliseconds since the Unix epoch.
    pub at_ms: u64,
}

/// Decides which writes to one stream get a timestamp.
#[derive(Default)]
pub struct TimestampSampler {
    last_ms: u64,
    in_segment: u64,
}

impl TimestampSampler {
    /// Says whether this write gets a timestamp, and counts it if so. `length` is the length of the
    /// segment before the write.
    pub fn is_due(&mut self, length: u64, now_ms: u64) -> bool {
        let room = self.in_segment * (ENCODED_BYTES as u64) < length + EXTRA_BYTES;
        let due = length == 0 || (room && now_ms.abs_diff(self.last_ms) >= RESOLUTION_MS);
        if due {
            *self = Self {
                last_ms: now_ms,
                in_segment: if length == 0 { 1 } else { self.in_segment + 1 },
            };
        }
        due
    }
}

impl Timestamp {
    /// Encodes two little-endian numbers: the offset, and then the time.
    pub fn encode(self) -> [u8; ENCODED_BYTES] {
        (u128::from(self.at_ms) << 64 | u128::from(self.offset)).to_le_bytes()
    }

    pub fn decode(bytes: &[u8]) -> Vec<Self> {
        let numbers = bytes.as_chunks().0.iter().map(|timestamp| u128::from_le_bytes(*timestamp));
        numbers.map(|number| Self { offset: number as u64, at_ms: (number >> 64) as u64 }).collect()
    }
}
