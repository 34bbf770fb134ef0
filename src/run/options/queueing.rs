//! The options that say when a job may start, and how often.

use clap::{Args, value_parser};
use mpictl_common::array;
use mpictl_proto::v1 as pb;

use crate::failure::Failure;
use crate::job_name::JobName;
use crate::profile::Profiles;
use crate::run::place::Place;

#[derive(Debug, Args)]
#[command(next_help_heading = "The queue")]
pub struct Queueing {
    /// Run the job once for each index, given as MPICTL_INDEX; 1-200%8 runs at most 8 at a time
    #[arg(long, value_name = "INDICES", value_parser = array::parse)]
    array: Option<pb::ArraySpec>,
    /// Start once this job has finished well, and be killed if it has not; may be repeated
    #[arg(long, value_name = "JOB", value_delimiter = ',')]
    after: Vec<String>,
    /// Start once this job has ended, however it did; may be repeated
    #[arg(long, value_name = "JOB", value_delimiter = ',')]
    after_any: Vec<String>,
    /// Waiting jobs with a higher one start first; only an admin may go above 0
    #[arg(long, value_name = "N", default_value_t = 0, allow_negative_numbers = true)]
    #[arg(value_parser = value_parser!(i32).range(-1000..=1000))]
    priority: i32,
}

impl Queueing {
    pub fn is_array(&self) -> bool {
        self.array.is_some()
    }

    /// Replaces what the user has typed for each predecessor with its whole id.
    pub async fn resolve_predecessors(&mut self, profiles: &Profiles) -> Result<(), Failure> {
        for job in self.after.iter_mut().chain(&mut self.after_any) {
            let name = JobName::resolve(job, profiles).await;
            *job = name.map_err(Failure::apart_from_programs)?.id().to_string();
        }
        Ok(())
    }

    /// `cores` is what one member of an array reserves.
    pub fn message(&self, place: &Place, cores: u64) -> Result<Option<pb::Queueing>, Failure> {
        let strict = self.after.iter().map(|job| (job, false));
        let after = strict.chain(self.after_any.iter().map(|job| (job, true)));
        let after = after.map(|(job, may_fail)| pb::Predecessor { job: job.clone(), may_fail });
        let mut queueing = pb::Queueing {
            priority: self.priority,
            after: after.collect(),
            array: self.array.clone(),
        };
        if !matches!(place, Place::Cluster(_)) {
            if !queueing.after.is_empty() {
                return Err(Failure::usage(
                    "--after needs a standing cluster; elsewhere, write `mpictl wait JOB && mpictl run ...`",
                ));
            }
            if self.is_array() && !place.is_this_machine() {
                return Err(Failure::usage("--array needs a standing cluster or this machine"));
            }
            // No other job is in this queue.
            queueing.priority = 0;
            // On this machine any number of ranks fits, so nothing else would hold the members back.
            let cpus = || std::thread::available_parallelism().map_or(1, |cpus| cpus.get() as u64);
            if let Some(array) = &mut queueing.array {
                array.at_once.get_or_insert_with(|| (cpus() / cores.max(1)).max(1) as u32);
            }
        }
        Ok(Some(queueing).filter(|queueing| *queueing != pb::Queueing::default()))
    }
}
