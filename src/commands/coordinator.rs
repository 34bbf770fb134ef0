//! Implements `mpictl coordinator`, which checks its options and runs a standing cluster's
//! coordinator.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::path::{Path, PathBuf};
use std::time::Duration;

use clap::Args;
use mpictl_common::descriptors;
use mpictl_common::trust::{Address, DEFAULT_PORT};
use mpictl_common::units::{Size, parse_duration};
use mpictl_coordinator::StandingSettings;
use mpictl_coordinator::cluster::Caps;
use mpictl_coordinator::standing::{self, ServeError};
use mpictl_coordinator::streams::LogCaps;
use tracing::level_filters::LevelFilter;

use super::daemon;
use super::standby::{self, EtcdOptions};
use crate::failure::Failure;
use crate::profile::unix_user;
use crate::run::options::local_path;
use crate::systemd;

/// The shortest `--node-timeout`. With less, an ordinary pause of a busy machine would lose nodes.
const MIN_NODE_TIMEOUT: Duration = Duration::from_millis(100);

/// The shortest `--certificate-life`. It cannot be much less, as certificates count whole seconds.
const MIN_CERTIFICATE_LIFE: Duration = Duration::from_secs(5);

#[derive(Args)]
pub struct Coordinator {
    /// Where the CA, jobs and logs are kept; the first start also writes admin.toml there
    #[arg(long, value_name = "DIR", value_parser = local_path())]
    state_dir: PathBuf,
    /// IP or IP:PORT [default: port 7733 on every interface]
    #[arg(long, value_name = "ADDR", value_parser = listen_address)]
    listen: Option<SocketAddr>,
    /// The address that tokens and profiles carry [default: worked out from --listen]
    #[arg(long, value_name = "HOST[:PORT]")]
    advertise: Option<String>,
    /// How long a node or an attached run may be silent
    #[arg(long, value_name = "DUR", value_parser = parse_duration, default_value = "30s")]
    node_timeout: Duration,
    /// How long ranks and clients wait for a coordinator that has gone
    #[arg(long, value_name = "DUR", value_parser = parse_duration, default_value = "10m")]
    orphan_timeout: Duration,
    /// A TOML file with the queue's order and the users' limits; SIGHUP has it read again
    #[arg(long, value_name = "FILE", value_parser = local_path())]
    policy: Option<PathBuf>,
    /// Stored output for each rank; the newest is kept
    #[arg(long, value_name = "SIZE", default_value = "64M")]
    log_cap_rank: Size,
    /// Stored output in all
    #[arg(long, value_name = "SIZE", default_value = "10G")]
    log_cap_total: Size,
    /// Memory for waiting and running jobs; a user may have a quarter
    #[arg(long, value_name = "SIZE", default_value = "4G")]
    queue_cap: Size,
    /// Memory for the data of barriers; a job may have a quarter
    #[arg(long, value_name = "SIZE", default_value = "4G")]
    barrier_cap: Size,
    /// Uploaded files to keep for each user, which is also the most that their jobs may bring
    #[arg(long, value_name = "SIZE", default_value = "20G")]
    cache_size: Size,
    /// How long an ended job and its output are kept
    #[arg(long, value_name = "DUR", value_parser = parse_duration, default_value = "7d")]
    keep_jobs: Duration,
    /// How long a node's or a user's certificate lasts; it is renewed after a third of that
    #[arg(long, value_name = "DUR", value_parser = parse_duration, default_value = "30d")]
    certificate_life: Duration,
    /// Start with an empty database in place of one that is missing from the state directory
    #[arg(long)]
    accept_lost_state: bool,
    /// Start from this file of `mpictl backup`, unless it has been restored here before
    #[arg(long, value_name = "FILE", value_parser = local_path())]
    restore: Option<PathBuf>,
    /// Keep output and uploaded files here, where every coordinator can reach them [default: --state-dir]
    #[arg(long, value_name = "DIR", value_parser = local_path())]
    shared_dir: Option<PathBuf>,
    /// Serve the read-only web page, at PORT on loopback or at IP:PORT
    #[arg(long, value_name = "ADDR", value_parser = http_address, num_args = 0..=1, default_missing_value = "7734")]
    web: Option<SocketAddr>,
    /// Serve /metrics for Prometheus, at PORT on loopback or at IP:PORT
    #[arg(long, value_name = "ADDR", value_parser = http_address, num_args = 0..=1, default_missing_value = "7735")]
    metrics: Option<SocketAddr>,
    #[command(flatten)]
    logging: daemon::Logging,
    #[command(flatten)]
    etcd: EtcdOptions,
}

impl Coordinator {
    pub async fn execute(self) -> Result<(), Failure> {
        if self.node_timeout < MIN_NODE_TIMEOUT {
            return Err(Failure::usage("--node-timeout must be at least 100ms"));
        }
        if self.certificate_life < MIN_CERTIFICATE_LIFE {
            return Err(Failure::usage("--certificate-life must be at least 5s"));
        }
        let listen = self.listen.unwrap_or_else(every_interface);
        let advertise = self.advertise.map(|text| Address::with_default_port(&text, listen.port()));
        let config = standing::Config {
            state_dir: self.state_dir,
            shared_dir: self.shared_dir,
            etcd: self.etcd.into_config()?,
            restore: self.restore,
            listen,
            advertise: advertise
                .transpose()
                .map_err(|error| Failure::usage(format!("--advertise: {error}")))?,
            admin: unix_user()?,
            certificate_life: self.certificate_life,
            accept_lost_state: self.accept_lost_state,
            policy: self.policy,
            web: self.web,
            metrics: self.metrics,
            settings: StandingSettings {
                node_timeout: self.node_timeout,
                orphan_timeout: self.orphan_timeout,
                keep_jobs: self.keep_jobs,
                cache_size: self.cache_size,
                caps: Caps { queue: self.queue_cap, barriers: self.barrier_cap },
                log_caps: LogCaps { per_rank: self.log_cap_rank, total: self.log_cap_total },
            },
        };
        self.logging.start(LevelFilter::INFO)?;
        descriptors::raise_limit();
        let signalled = daemon::shutdown()?;
        if config.etcd.is_some() {
            standby::keep_process_name();
        }
        let shutdown = async |health: &standing::Health| {
            systemd::report_until(signalled, async || health.is_good().await).await;
        };
        standing::serve(config, shutdown).await.map_err(|error| match error {
            ServeError::Replaced(_) => standby::start_again(&error),
            ServeError::StateDir(_)
            | ServeError::LostState(..)
            | ServeError::WrongState(_)
            | ServeError::Backup(_) => Failure::refused(error),
            ServeError::Policy(_) | ServeError::EtcdFiles(_) => Failure::usage(error),
            _ => Failure::launcher(error),
        })
    }
}

/// Returns the default address to listen on. That is the IPv6 wildcard, which covers IPv4 too,
/// unless the kernel was booted without IPv6.
fn every_interface() -> SocketAddr {
    match Path::new("/proc/net/if_inet6").exists() {
        true => (Ipv6Addr::UNSPECIFIED, DEFAULT_PORT).into(),
        false => (Ipv4Addr::UNSPECIFIED, DEFAULT_PORT).into(),
    }
}

/// Parses `IP:PORT`, or a bare `PORT` on loopback.
fn http_address(text: &str) -> Result<SocketAddr, &'static str> {
    let on_loopback = text.trim().parse().map(|port| (Ipv4Addr::LOCALHOST, port).into());
    on_loopback
        .or_else(|_| text.trim().replace("localhost", "127.0.0.1").parse())
        .map_err(|_| "write PORT or IP:PORT")
}

/// Parses `IP:PORT`, or a bare `IP` with the default port.
fn listen_address(text: &str) -> Result<SocketAddr, &'static str> {
    let text = text.trim().replace("localhost", "127.0.0.1");
    let bare = text.trim_matches(['[', ']']).parse::<IpAddr>().map(|ip| (ip, DEFAULT_PORT).into());
    text.parse()
        .or(bare)
        .map_err(|_| "write an IP address, as in 10.0.0.1, 10.0.0.1:7733 or [::1]:7733")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_listening_address_may_leave_out_its_port() {
        for (text, address) in [
            ("127.0.0.1", "127.0.0.1:7733"),
            ("localhost:0", "127.0.0.1:0"),
            ("::1", "[::1]:7733"),
            ("[::1]", "[::1]:7733"),
            ("[::1]:9", "[::1]:9"),
        ] {
            assert_eq!(listen_address(text).unwrap().to_string(), address);
        }
        assert!(listen_address("7733").is_err());
    }
}
