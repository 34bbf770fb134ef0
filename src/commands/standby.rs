//! The options of `mpictl coordinator` for standbys, and how a leader that was replaced becomes a standby again.

use std::ffi::CString;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use clap::Args;
use mpictl_common::units::{Size, parse_duration};
use mpictl_coordinator::etcd::{Endpoint, EtcdConfig};

use crate::failure::Failure;
use crate::run::options::local_path;

/// etcd grants no shorter lease at its defaults. With a longer one, jobs that may restart lose their own leases first.
const LEADER_TIMEOUTS: std::ops::RangeInclusive<Duration> =
    Duration::from_secs(2)..=Duration::from_secs(3600);
const MAX_ENDPOINTS: usize = 16;

#[derive(Args)]
#[command(next_help_heading = "Standby coordinators")]
pub struct EtcdOptions {
    /// Keep the state in the etcd with these members, where another coordinator can take it over
    #[arg(long, value_name = "URL,...", value_delimiter = ',')]
    etcd: Vec<Endpoint>,
    /// The certificate of the CA that signed the members' certificates, in PEM
    #[arg(long, value_name = "FILE", requires = "etcd", value_parser = local_path())]
    etcd_ca: Option<PathBuf>,
    /// The certificate to show the members, in PEM
    #[arg(long, value_name = "FILE", requires_all = ["etcd_ca", "etcd_key"], value_parser = local_path())]
    etcd_cert: Option<PathBuf>,
    /// The key of that certificate, in PEM
    #[arg(long, value_name = "FILE", requires = "etcd_cert", value_parser = local_path())]
    etcd_key: Option<PathBuf>,
    /// What this cluster's keys start with
    #[arg(long, value_name = "PREFIX", requires = "etcd", default_value = "/mpictl")]
    etcd_prefix: String,
    /// The members' quota; new jobs are refused at four fifths of it
    #[arg(long, value_name = "SIZE", requires = "etcd", default_value = "2G")]
    etcd_quota: Size,
    /// How long the leader may be silent before a standby takes over
    #[arg(long, value_name = "DUR", requires = "etcd", value_parser = parse_duration, default_value = "5s")]
    leader_timeout: Duration,
}

impl EtcdOptions {
    /// Returns `None` for a coordinator that keeps its state in its directory.
    pub fn into_config(self) -> Result<Option<EtcdConfig>, Failure> {
        if self.etcd.len() > MAX_ENDPOINTS {
            return Err(Failure::usage(format!("--etcd takes at most {MAX_ENDPOINTS} members")));
        }
        if let Some(endpoint) = self.etcd.iter().find(|it| it.is_secure != self.etcd_ca.is_some()) {
            let remedy = if endpoint.is_secure {
                "give --etcd-ca"
            } else {
                "write https, or leave out --etcd-ca"
            };
            return Err(Failure::usage(format!("--etcd {endpoint}: {remedy}")));
        }
        if !LEADER_TIMEOUTS.contains(&self.leader_timeout) {
            return Err(Failure::usage("--leader-timeout is from 2s to 1h"));
        }
        Ok((!self.etcd.is_empty()).then_some(EtcdConfig {
            endpoints: self.etcd,
            ca: self.etcd_ca,
            certificate: self.etcd_cert.zip(self.etcd_key),
            prefix: self.etcd_prefix,
            quota: self.etcd_quota,
            leader_timeout: self.leader_timeout,
        }))
    }
}

/// Runs this program again in this process, with the same arguments. That ends every task, thread and connection at
/// once, and keeps the pid that a service manager watches. It returns only if that fails.
pub fn start_again(why: &impl std::fmt::Display) -> Failure {
    tracing::warn!("{why}; it starts again as a standby");
    let mut words = std::env::args_os();
    // This path works even if an upgrade has replaced the file.
    let error =
        Command::new("/proc/self/exe").arg0(words.next().unwrap_or_default()).args(words).exec();
    Failure::launcher(format!("{why}, and it cannot start again: {error}"))
}

/// Names the process after its first argument, since [`start_again`] leaves it named `exe`.
pub fn keep_process_name() {
    let program = std::env::args_os().next().unwrap_or_default();
    if let Some(name) =
        Path::new(&program).file_name().and_then(|name| CString::new(name.as_bytes()).ok())
    {
        let _ = nix::sys::prctl::set_name(&name);
    }
}
