//! Keeps segments in files or in memory. Calls may block, and they know nothing of the caps.

use std::collections::{HashMap, VecDeque};
use std::io;
use std::sync::{Mutex, MutexGuard, PoisonError};

use bytes::Bytes;
use mpictl_common::ids::JobId;

use super::disk::Disk;
use super::index::{Index, StreamKey};
use super::timestamps::Timestamp;

/// Names a segment: a run of one stream's bytes that begins at the offset `start`.
#[derive(Debug, Clone, Copy)]
pub struct SegmentId {
    pub job: JobId,
    pub stream: StreamKey,
    pub start: u64,
}

pub enum Backend {
    Disk(Disk),
    Memory(Mutex<Memory>),
}

#[derive(Default)]
pub struct Memory {
    jobs: HashMap<JobId, HashMap<(StreamKey, u64), Segment>>,
    /// Ended jobs that still hold data, oldest first.
    ended: VecDeque<JobId>,
}

#[derive(Default)]
struct Segment {
    data: Vec<u8>,
    timestamps: Vec<u8>,
}

fn lock(memory: &Mutex<Memory>) -> MutexGuard<'_, Memory> {
    memory.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Backend {
    /// Fails if the file system is too full to take more output.
    pub fn check_room(&self) -> io::Result<()> {
        match self {
            Self::Disk(disk) => disk.check_room(),
            Self::Memory(_) => Ok(()),
        }
    }

    /// Adds all of `data`, or none of it, to a segment that is `length` bytes long. A length of
    /// zero makes the segment.
    pub fn append(&self, id: SegmentId, length: u64, data: &[u8]) -> io::Result<()> {
        match self {
            Self::Disk(disk) => disk.append(id, length, data),
            Self::Memory(memory) => {
                let mut memory = lock(memory);
                let job = memory.jobs.entry(id.job).or_default();
                job.entry((id.stream, id.start)).or_default().data.extend_from_slice(data);
                Ok(())
            }
        }
    }

    /// Reads a part of a segment. The result is empty if the segment has been removed.
    pub fn read(&self, id: SegmentId, at: u64, length: usize) -> io::Result<Bytes> {
        match self {
            Self::Disk(disk) => disk.read(id, at, length),
            Self::Memory(memory) => {
                let memory = lock(memory);
                let data = memory.jobs.get(&id.job).and_then(|job| job.get(&(id.stream, id.start)));
                let data = data.and_then(|it| it.data.get(at as usize..at as usize + length));
                Ok(Bytes::copy_from_slice(data.unwrap_or_default()))
            }
        }
    }

    pub fn remove(&self, id: SegmentId) -> io::Result<()> {
        match self {
            Self::Disk(disk) => disk.remove(id),
            Self::Memory(memory) => {
                if let Some(job) = lock(memory).jobs.get_mut(&id.job) {
                    job.remove(&(id.stream, id.start));
                }
                Ok(())
            }
        }
    }

    /// Adds up the output on a disk. A store in memory starts empty.
    pub fn measure(&self) -> io::Result<u64> {
        if let Self::Disk(disk) = self { disk.measure() } else { Ok(0) }
    }

    pub fn jobs(&self) -> io::Result<Vec<JobId>> {
        match self {
            Self::Disk(disk) => disk.jobs(),
            Self::Memory(memory) => Ok(lock(memory).jobs.keys().copied().collect()),
        }
    }

    pub fn add_timestamp(&self, id: SegmentId, timestamp: Timestamp) -> io::Result<()> {
        match self {
            Self::Disk(disk) => disk.add_timestamp(id, &timestamp.encode()),
            Self::Memory(memory) => {
                if let Some(segment) = lock(memory)
                    .jobs
                    .get_mut(&id.job)
                    .and_then(|job| job.get_mut(&(id.stream, id.start)))
                {
                    segment.timestamps.extend(timestamp.encode());
                }
                Ok(())
            }
        }
    }

    pub fn timestamps(&self, id: SegmentId) -> io::Result<Vec<Timestamp>> {
        match self {
            Self::Disk(disk) => disk.timestamps(id).map(|bytes| Timestamp::decode(&bytes)),
            Self::Memory(memory) => {
                let memory = lock(memory);
                let segment =
                    memory.jobs.get(&id.job).and_then(|job| job.get(&(id.stream, id.start)));
                Ok(segment
                    .map(|segment| Timestamp::decode(&segment.timestamps))
                    .unwrap_or_default())
            }
        }
    }

    /// Builds a job's index from the segments that exist.
    pub fn index(&self, job: JobId) -> io::Result<Index> {
        Ok(Index::from_segments(match self {
            Self::Disk(disk) => disk.list(job)?,
            Self::Memory(memory) => (lock(memory).jobs.get(&job).into_iter().flatten())
                .map(|(&(stream, start), it)| (stream, start..start + it.data.len() as u64))
                .collect(),
        }))
    }

    /// Makes a job the newest in the list of [`Self::oldest_ended`], or takes it off if it holds no
    /// data.
    pub fn mark_ended(&self, job: JobId, holds_data: bool) -> io::Result<()> {
        match self {
            Self::Disk(disk) => disk.mark_ended(job, holds_data),
            Self::Memory(memory) => {
                let ended = &mut lock(memory).ended;
                ended.retain(|other| *other != job);
                ended.extend(holds_data.then_some(job));
                Ok(())
            }
        }
    }

    /// Lists up to `count` ended jobs that hold data, oldest first.
    pub fn oldest_ended(
        &self,
        count: usize,
        is_live: impl Fn(JobId) -> bool,
    ) -> io::Result<VecDeque<JobId>> {
        match self {
            Self::Disk(disk) => disk.oldest_ended(count, is_live),
            Self::Memory(memory) => Ok(lock(memory).ended.iter().take(count).copied().collect()),
        }
    }

    pub fn remove_job(&self, job: JobId) -> io::Result<()> {
        match self {
            Self::Disk(disk) => disk.remove_job(job),
            Self::Memory(memory) => {
                lock(memory).jobs.remove(&job);
                self.mark_ended(job, false)
            }
        }
    }
}
