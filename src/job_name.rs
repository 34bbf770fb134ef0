//! Turns what a user has typed for a job into its id: a whole id or a unique prefix of one, and then `_INDEX`
//! for a member of an array.

use std::collections::BTreeSet;

use mpictl_common::ids::JobId;
use mpictl_proto::v1::{JobFilter, ListRequest};

use crate::failure::Failure;
use crate::job_list::JobList;
use crate::profile::Profiles;
use crate::runtime::remote_job_lists;

/// How many of the jobs that a prefix could mean are named.
const MAX_NAMED: usize = 4;

pub struct JobName {
    /// The job that was submitted, which for a member is its array.
    pub submitted: JobId,
    pub index: Option<u32>,
}

impl JobName {
    /// Ids are opaque to users, so text that cannot be one is an unknown job like any other.
    pub async fn resolve(text: &str, profiles: &Profiles) -> Result<Self, Failure> {
        let (stem, index) = JobId::split_member(text);
        let prefix = stem.trim().to_ascii_lowercase();
        let submitted = match stem.parse() {
            Ok(whole) => whole,
            Err(_) if JobId::is_prefix(&prefix) => only_job_with(prefix, profiles).await?,
            Err(_) => text.parse().map_err(Failure::refused)?,
        };
        Ok(Self { submitted, index })
    }

    pub fn id(&self) -> JobId {
        self.index.map_or(self.submitted, |index| self.submitted.member(index))
    }
}

async fn only_job_with(prefix: String, profiles: &Profiles) -> Result<JobId, Failure> {
    let filter = Some(JobFilter { id_prefix: prefix.clone(), ..Default::default() });
    let request = ListRequest { ended_limit: 10_000, waiting_limit: None, filter };
    let jobs = JobList::gather(profiles, &remote_job_lists(), &request).await?.into_jobs();
    let ids: BTreeSet<_> = jobs.iter().map(|job| job.id.as_str()).collect();
    match Vec::from_iter(ids)[..] {
        [only] => only.parse().map_err(Failure::launcher),
        [] => Err(Failure::refused(format!(
            "there is no job whose id starts with {prefix}; `mpictl status` lists the ids"
        ))),
        ref several => Err(Failure::refused(format!(
            "{prefix} could mean {} jobs, such as {}; give more of the id",
            several.len(),
            several[..several.len().min(MAX_NAMED)].join(", ")
        ))),
    }
}
