//! Reads a process's use of memory and CPU from `/proc`.

use std::fs;
use std::time::Duration;

use crate::Result;

/// The process with this id.
#[derive(Clone, Copy)]
pub struct Usage(pub u32);

impl Usage {
    /// Returns the resident memory, in MB.
    pub fn resident(self) -> Result<f64> {
        self.status("VmRSS:")
    }

    /// Returns the resident memory that is not shared code, in MB.
    pub fn unshared(self) -> Result<f64> {
        self.status("RssAnon:")
    }

    /// Returns the most resident memory since the start or the last [`Self::reset_peak`], in MB.
    pub fn peak(self) -> Result<f64> {
        self.status("VmHWM:")
    }

    pub fn reset_peak(self) -> Result<()> {
        Ok(fs::write(format!("/proc/{}/clear_refs", self.0), "5")?)
    }

    /// Returns the CPU time of the threads that are alive.
    pub fn cpu(self) -> Result<Duration> {
        let spent = |task: fs::DirEntry| {
            fs::read_to_string(task.path().join("schedstat"))
                .ok()?
                .split(' ')
                .next()?
                .parse::<u64>()
                .ok()
        };
        Ok(Duration::from_nanos(
            fs::read_dir(format!("/proc/{}/task", self.0))?.flatten().filter_map(spent).sum(),
        ))
    }

    pub fn first_child(self) -> Option<Self> {
        let children = fs::read_to_string(format!("/proc/{0}/task/{0}/children", self.0)).ok()?;
        children.split(' ').next()?.parse().ok().map(Self)
    }

    fn status(self, key: &str) -> Result<f64> {
        let status = fs::read_to_string(format!("/proc/{}/status", self.0))?;
        let kib = status
            .lines()
            .find_map(|line| line.strip_prefix(key))
            .ok_or("the process has ended")?;
        Ok(kib.trim().trim_end_matches(" kB").parse::<f64>()? * 1024.0 / 1e6)
    }
}
