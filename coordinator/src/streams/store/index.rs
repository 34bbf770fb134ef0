//! Tracks which bytes of one job's streams are stored. A follower learns what has changed at a cost
//! that depends on the change, not on the size of the job.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::ops::Range;

use mpictl_common::ids::ProcessId;
use mpictl_proto::v1 as pb;

/// Names one stream of a job. Keys sort in the order in which stored output is read.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct StreamKey {
    pub attempt: u32,
    pub process: ProcessId,
    pub kind: pb::StreamKind,
}

/// What is stored of one stream.
#[derive(Debug, Clone, Default)]
pub struct Extent {
    /// The ranges of offsets that are stored, in order. There may be gaps between them.
    pub segments: VecDeque<Range<u64>>,
    /// How much the rank has written, stored or not.
    pub end: u64,
    pub closed: bool,
}

impl Extent {
    /// The offset after the last byte that is stored.
    pub fn stored_end(&self) -> u64 {
        self.segments.back().map_or(0, |last| last.end)
    }

    /// Counts the bytes that are stored.
    pub fn stored(&self) -> u64 {
        self.segments.iter().map(|segment| segment.end - segment.start).sum()
    }
}

#[derive(Default)]
pub struct Index {
    streams: HashMap<StreamKey, (u64, Extent)>,
    /// Each stream, under the version at which it last changed.
    changes: BTreeMap<u64, StreamKey>,
    version: u64,
}

impl Index {
    /// Builds an index from a listing. An empty segment only records how far its stream had got.
    pub fn from_segments(mut segments: Vec<(StreamKey, Range<u64>)>) -> Self {
        segments.sort_unstable_by_key(|(key, segment)| (*key, segment.start));
        let mut index = Self::default();
        for (key, segment) in segments {
            let mut extent = index.get(key).cloned().unwrap_or_default();
            extent.end = extent.end.max(segment.end);
            if !segment.is_empty() {
                extent.segments.push_back(segment);
            }
            index.set(key, extent);
        }
        index
    }

    pub fn get(&self, key: StreamKey) -> Option<&Extent> {
        self.streams.get(&key).map(|(_, extent)| extent)
    }

    pub fn set(&mut self, key: StreamKey, extent: Extent) {
        self.version += 1;
        self.changes.insert(self.version, key);
        if let Some((version, _)) = self.streams.insert(key, (self.version, extent)) {
            self.changes.remove(&version);
        }
    }

    pub fn iter(&self) -> impl Iterator<Item = (StreamKey, &Extent)> {
        self.streams.iter().map(|(key, (_, extent))| (*key, extent))
    }

    pub fn stored(&self) -> u64 {
        self.iter().map(|(_, extent)| extent.stored()).sum()
    }

    /// Returns the wanted streams that changed after version `seen`, and sets `seen` to the present
    /// version.
    pub fn changed_since(
        &self,
        seen: &mut u64,
        wanted: impl Fn(StreamKey) -> bool,
    ) -> Vec<(StreamKey, Extent)> {
        let first = std::mem::replace(seen, self.version) + 1;
        let keys = self.changes.range(first..).map(|(_, key)| *key).filter(|key| wanted(*key));
        keys.filter_map(|key| Some((key, self.get(key)?.clone()))).collect()
    }
}
