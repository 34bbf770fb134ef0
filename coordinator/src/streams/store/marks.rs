//! When stored output came. A mark gives the time of the bytes from its offset to the next mark's.

/// Output that comes within this long of a mark gets none of its own.
const GRAIN_MS: u64 = 100;
const BYTES: usize = 16;
/// A segment's marks may be as large as its data, and this much more.
const ALLOWANCE: u64 = 4096;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Mark {
    pub offset: u64,
    /// Since the Unix epoch.
    pub at_ms: u64,
}

/// Decides which writes to one stream are marked.
#[derive(Default)]
pub struct Marker {
    last_ms: u64,
    in_segment: u64,
}

impl Marker {
    /// `length` is that of the segment before the write.
    pub fn is_due(&mut self, length: u64, now_ms: u64) -> bool {
        let room = self.in_segment * (BYTES as u64) < length + ALLOWANCE;
        let due = length == 0 || (room && now_ms.abs_diff(self.last_ms) >= GRAIN_MS);
        if due {
            *self = Self {
                last_ms: now_ms,
                in_segment: if length == 0 { 1 } else { self.in_segment + 1 },
            };
        }
        due
    }
}

impl Mark {
    /// Two little-endian numbers: the offset, and then the time.
    pub fn encode(self) -> [u8; BYTES] {
        (u128::from(self.at_ms) << 64 | u128::from(self.offset)).to_le_bytes()
    }

    pub fn decode(bytes: &[u8]) -> Vec<Self> {
        let numbers = bytes.as_chunks().0.iter().map(|mark| u128::from_le_bytes(*mark));
        numbers.map(|number| Self { offset: number as u64, at_ms: (number >> 64) as u64 }).collect()
    }
}
