//! A node's copy of a world's keys and values, and the encoding in which they travel.
//!
//! A pair is its key's and its value's length, each a big-endian `u16`, and then the two. So
//! contributions can be joined end to end by a coordinator that knows nothing of them. Releases
//! are kept as they came, with an index of eight bytes a key. Of two puts of a key, the later in
//! the releases wins, which is the same one on every node.

use std::hash::{BuildHasher, RandomState};
use std::{iter, mem};

use bytes::Bytes;
use hashbrown::HashTable;

use crate::error::within;
use crate::limits::{
    MAX_CONTRIBUTION_BYTES, MAX_KEY_BYTES, MAX_STORE_BYTES, MAX_STORE_PAIRS, MAX_VALUE_BYTES,
};
use crate::{ProtocolError, ReleaseError};

const HEADER_BYTES: usize = 4;

const _: () = assert!(MAX_KEY_BYTES + MAX_VALUE_BYTES <= u16::MAX as usize);
const _: () = assert!(MAX_STORE_BYTES <= u32::MAX as usize);

/// The keys and values of one world, as one node knows them.
#[derive(Default)]
pub struct Store {
    /// This node's puts since the last barrier. No get sees them, so that a program behaves the
    /// same however its ranks are placed.
    pending: Vec<u8>,
    releases: Vec<Bytes>,
    index: HashTable<Place>,
    hasher: RandomState,
    bytes: usize,
    pairs: usize,
}

/// Where a pair lies among the releases.
#[derive(Clone, Copy)]
struct Place {
    release: u32,
    offset: u32,
}

#[derive(Default)]
struct Pair<'a> {
    key: &'a [u8],
    value: &'a [u8],
}

impl<'a> Pair<'a> {
    fn read(data: &'a [u8]) -> Option<Self> {
        let (&[a, b, c, d], rest) = data.split_first_chunk::<HEADER_BYTES>()?;
        let (key, rest) = rest.split_at_checked(u16::from_be_bytes([a, b]).into())?;
        Some(Self { key, value: rest.get(..u16::from_be_bytes([c, d]).into())? })
    }

    fn at(releases: &'a [Bytes], place: Place) -> Self {
        Self::read(&releases[place.release as usize][place.offset as usize..]).unwrap_or_default()
    }

    fn size(&self) -> usize {
        HEADER_BYTES + self.key.len() + self.value.len()
    }
}

/// Lists each whole pair in `data` with its offset.
fn pairs(data: &[u8]) -> impl Iterator<Item = (usize, Pair<'_>)> {
    let mut offset = 0;
    iter::from_fn(move || {
        let pair = Pair::read(&data[offset..])?;
        let next = offset + pair.size();
        Some((mem::replace(&mut offset, next), pair))
    })
}

impl Store {
    /// Adds a pair to this node's next contribution. The parsers have checked the lengths of `key`
    /// and `value`.
    pub fn put(&mut self, key: &[u8], value: &[u8]) -> Result<(), ProtocolError> {
        let size = self.pending.len() + Pair { key, value }.size();
        within("one node's PMI puts between two barriers", size, MAX_CONTRIBUTION_BYTES)?;
        let lengths = [key, value].map(|part| (part.len() as u16).to_be_bytes());
        for part in [lengths.as_flattened(), key, value] {
            self.pending.extend_from_slice(part);
        }
        Ok(())
    }

    /// Takes this node's puts since the last barrier.
    pub fn take_contribution(&mut self) -> Bytes {
        mem::take(&mut self.pending).into()
    }

    /// Checks a barrier's release, and makes its pairs readable.
    pub fn add_release(&mut self, data: Bytes) -> Result<(), ReleaseError> {
        let (count, size) =
            pairs(&data).fold((0, 0), |(count, size), (_, pair)| (count + 1, size + pair.size()));
        if size != data.len() {
            return Err(ReleaseError::Truncated);
        }
        if self.bytes + size > MAX_STORE_BYTES || self.pairs + count > MAX_STORE_PAIRS {
            return Err(ReleaseError::StoreFull);
        }
        if count == 0 {
            return Ok(());
        }
        self.bytes += size;
        self.pairs += count;
        let release = self.releases.len() as u32;
        self.releases.push(data.clone());
        let key_at = |place: &Place| Pair::at(&self.releases, *place).key;
        let rehash = |place: &Place| self.hasher.hash_one(key_at(place));
        self.index.reserve(count, rehash);
        for (offset, Pair { key, .. }) in pairs(&data) {
            let entry = self.index.entry(self.hasher.hash_one(key), |at| key_at(at) == key, rehash);
            entry.insert(Place { release, offset: offset as u32 });
        }
        Ok(())
    }

    pub fn get(&self, key: &[u8]) -> Option<&[u8]> {
        let at = |place: &Place| Pair::at(&self.releases, *place);
        let place = self.index.find(self.hasher.hash_one(key), |place| at(place).key == key)?;
        Some(at(place).value)
    }
}
