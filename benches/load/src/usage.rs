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

    /// Returns the CPU time of all threads, also of those that have ended, to a hundredth of a second.
    pub fn all_cpu(self) -> Result<Duration> {
        let stat = fs::read_to_string(format!("/proc/{}/stat", self.0))?;
        let times = stat.rsplit(") ").next().unwrap_or_default().split(' ').skip(11).take(2);
        let ticks = times.map(str::parse::<u64>).sum::<std::result::Result<u64, _>>()?;
        Ok(Duration::from_millis(ticks * 10))
    }

    /// Returns how much it has written to files and sockets, in MB.
    pub fn written(self) -> Result<f64> {
        let io = fs::read_to_string(format!("/proc/{}/io", self.0))?;
        let bytes = io.lines().find_map(|line| line.strip_prefix("wchar: ")).ok_or("no count")?;
        Ok(bytes.parse::<f64>()? / 1e6)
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
