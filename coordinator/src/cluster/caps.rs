//! Caps what all jobs together may hold in the coordinator's memory. One user, or one job, may have
//! a quarter of each total, so that it cannot shut the others out.

use std::collections::HashMap;

use mpictl_common::ids::{JobId, UserName};
use mpictl_common::spec::Spec;
use mpictl_common::units::Size;
use mpictl_proto::v1 as pb;
use prost::Message;

/// A total is this many times the part that one user or one job may have.
const PARTS: u64 = 4;
/// How many jobs may be waiting or running.
const MAX_LIVE_JOBS: u64 = 200_000;
/// What a word, a variable or a listed file costs in memory besides its text.
const ITEM_OVERHEAD: usize = 64;

/// The coordinator's `--queue-cap` and `--barrier-cap`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Caps {
    /// For the specifications of all live jobs.
    pub queue: Size,
    /// For the kept results and the incomplete contributions of all jobs' barriers.
    pub barriers: Size,
}

impl Caps {
    pub const DEFAULT: Self = Self { queue: Size(4 << 30), barriers: Size(4 << 30) };
}

/// Why a submission is refused.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum QueueFull {
    #[error("{0} has {max} jobs waiting or running, which is the most for one user; try again later", max = MAX_LIVE_JOBS / PARTS)]
    UserJobs(UserName),
    #[error("{MAX_LIVE_JOBS} jobs are waiting or running; try again later")]
    AllJobs,
    #[error(
        "the arguments, environments and file lists of {0}'s live jobs would pass {1}, which is the most for one user; \
         wait for some to end, or raise the coordinator's --queue-cap"
    )]
    UserBytes(UserName, Size),
    #[error(
        "the arguments, environments and file lists of all live jobs would pass {0}; \
         try again later, or raise the coordinator's --queue-cap"
    )]
    AllBytes(Size),
}

/// Counts the live jobs and the size of their specifications.
#[derive(Default)]
pub struct QueueUsage {
    all: Usage,
    by_user: HashMap<UserName, Usage>,
}

#[derive(Default, Clone, Copy)]
struct Usage {
    jobs: u64,
    bytes: u64,
}

impl QueueUsage {
    /// Checks that there is room for one more job.
    pub fn check(&self, owner: &UserName, spec: &Spec, caps: Caps) -> Result<(), QueueFull> {
        let (own, bytes) =
            (self.by_user.get(owner).copied().unwrap_or_default(), spec_memory(spec));
        let for_one_user = Size(caps.queue.0 / PARTS);
        if own.jobs >= MAX_LIVE_JOBS / PARTS {
            Err(QueueFull::UserJobs(owner.clone()))
        } else if own.bytes + bytes > for_one_user.0 {
            Err(QueueFull::UserBytes(owner.clone(), for_one_user))
        } else if self.all.jobs >= MAX_LIVE_JOBS {
            Err(QueueFull::AllJobs)
        } else if self.all.bytes + bytes > caps.queue.0 {
            Err(QueueFull::AllBytes(caps.queue))
        } else {
            Ok(())
        }
    }

    /// How many of a user's jobs are live. An array counts as one.
    pub fn jobs_of(&self, owner: &UserName) -> u64 {
        self.by_user.get(owner).map_or(0, |usage| usage.jobs)
    }

    pub fn add(&mut self, owner: &UserName, spec: &Spec) {
        let bytes = spec_memory(spec);
        for usage in [&mut self.all, self.by_user.entry(owner.clone()).or_default()] {
            *usage = Usage { jobs: usage.jobs + 1, bytes: usage.bytes + bytes };
        }
    }

    /// Undoes [`Self::add`].
    pub fn remove(&mut self, owner: &UserName, spec: &Spec) {
        let (Some(own), bytes) = (self.by_user.get_mut(owner), spec_memory(spec)) else { return };
        for usage in [&mut self.all, &mut *own] {
            *usage = Usage { jobs: usage.jobs - 1, bytes: usage.bytes.saturating_sub(bytes) };
        }
        if own.jobs == 0 {
            self.by_user.remove(owner);
        }
    }
}

/// Estimates the memory that a specification holds.
fn spec_memory(spec: &Spec) -> u64 {
    let spec = spec.message();
    let inputs = spec.files.iter().flat_map(|files| &files.inputs);
    let items = spec.env.len()
        + spec.storage_env.len()
        + inputs.map(|input| input.entries.len()).sum::<usize>();
    (spec.encoded_len() + items * ITEM_OVERHEAD + apps_overhead(&spec.apps)) as u64
}

/// Estimates the memory that programs hold besides their encoding.
pub fn apps_overhead(apps: &[pb::App]) -> usize {
    let items = |app: &pb::App| 1 + app.argv.len() + app.env.len() + app.chosen_env.len();
    apps.iter().map(|app| items(app) * ITEM_OVERHEAD).sum()
}

/// Counts the memory that the jobs' barriers hold.
#[derive(Default)]
pub struct BarrierUsage {
    all: u64,
    by_job: HashMap<JobId, u64>,
}

impl BarrierUsage {
    /// Notes what a job holds now.
    pub fn set(&mut self, job: JobId, bytes: usize) {
        let before = match bytes {
            0 => self.by_job.remove(&job),
            _ => self.by_job.insert(job, bytes as u64),
        };
        self.all = self.all + bytes as u64 - before.unwrap_or_default();
    }

    /// Finds the job that must fail now that `grown` holds more, and says why. When the total is
    /// passed, that is the job which holds most, so a small job never pays for the large ones.
    pub fn excess(&self, grown: JobId, caps: Caps) -> Option<(JobId, String)> {
        let remedy = "exchange less data, or raise the coordinator's --barrier-cap";
        let for_one_job = Size(caps.barriers.0 / PARTS);
        if self.by_job.get(&grown).is_some_and(|bytes| *bytes > for_one_job.0) {
            let cause = format!(
                "the data of the job's barriers passed {for_one_job}, which is the most for one job"
            );
            return Some((grown, format!("{cause}; {remedy}")));
        }
        if self.all <= caps.barriers.0 {
            return None;
        }
        let (largest, _) = self.by_job.iter().max_by_key(|(job, bytes)| (**bytes, **job))?;
        let cause = format!(
            "the data of all jobs' barriers passed {}, and this job held most",
            caps.barriers
        );
        Some((*largest, format!("{cause}; {remedy}")))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::cluster::tests::spec;

    #[test]
    fn four_users_fill_the_count_of_jobs_and_an_ended_job_makes_room() {
        let (mut usage, spec) = (QueueUsage::default(), spec(1, |_| ()));
        let users: Vec<UserName> = (0..5).map(|it| format!("u{it}").parse().unwrap()).collect();
        for user in &users[..4] {
            assert_eq!(usage.check(user, &spec, Caps::DEFAULT), Ok(()));
            (0..50_000).for_each(|_| usage.add(user, &spec));
            assert_eq!(
                usage.check(user, &spec, Caps::DEFAULT),
                Err(QueueFull::UserJobs(user.clone()))
            );
        }
        assert_eq!(usage.check(&users[4], &spec, Caps::DEFAULT), Err(QueueFull::AllJobs));
        usage.remove(&users[0], &spec);
        assert_eq!(usage.check(&users[4], &spec, Caps::DEFAULT), Ok(()));
    }

    #[test]
    fn the_job_that_holds_most_fails_when_all_barriers_pass_their_cap() {
        let (mut usage, job) = (BarrierUsage::default(), JobId::from_bits);
        let caps = Caps { barriers: Size(400), ..Caps::DEFAULT };
        for (number, bytes) in [(1, 99), (2, 100), (3, 99), (4, 99), (5, 3)] {
            usage.set(job(number), bytes);
            assert_eq!(usage.excess(job(number), caps), None);
        }
        usage.set(job(5), 4);
        assert_eq!(usage.excess(job(5), caps).unwrap().0, job(2));
        usage.set(job(2), 0);
        assert_eq!(usage.excess(job(5), caps), None);
    }
}
