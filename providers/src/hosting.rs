//! The `coordinator.*` settings: where the coordinator of a cluster for one job listens.

use std::net::{IpAddr, Ipv4Addr};
use std::ops::RangeInclusive;
use std::time::Duration;

use mpictl_common::trust::Address;
use mpictl_common::units::parse_duration;
use serde::{Deserialize, Serialize};

use crate::settings::{Settings, SettingsError};

pub const KEYS: [&str; 4] = [
    "coordinator.listen",
    "coordinator.ports",
    "coordinator.advertise",
    "coordinator.node-timeout",
];

/// The `coordinator.*` settings, checked.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Hosting {
    pub listen: IpAddr,
    /// The ports to try, in order. Port 0 means any free one.
    pub ports: RangeInclusive<u16>,
    /// The hosts that agents dial, with commas between. The default is this host's addresses and
    /// name.
    pub advertise: Option<String>,
    pub node_timeout: Duration,
}

impl Hosting {
    pub fn read(settings: &Settings) -> Result<Self, SettingsError> {
        let hosts = |text: &str| text.parse::<Address>().map(|_| text.to_owned());
        Ok(Self {
            listen: settings
                .parse("coordinator.listen", str::parse)?
                .unwrap_or(Ipv4Addr::UNSPECIFIED.into()),
            ports: settings.parse("coordinator.ports", ports)?.unwrap_or(0..=0),
            advertise: settings.parse("coordinator.advertise", hosts)?,
            node_timeout: settings
                .parse("coordinator.node-timeout", node_timeout)?
                .unwrap_or(Duration::from_secs(30)),
        })
    }
}

fn ports(text: &str) -> Result<RangeInclusive<u16>, &'static str> {
    let (first, last) = text.split_once('-').unwrap_or((text, text));
    let range =
        first.trim().parse().ok().zip(last.trim().parse().ok()).map(|(first, last)| first..=last);
    range.filter(|range| !range.is_empty()).ok_or("write a port, or a range such as 50000-50100")
}

fn node_timeout(text: &str) -> Result<Duration, String> {
    let timeout = parse_duration(text).map_err(|error| error.to_string())?;
    (timeout >= Duration::from_secs(1)).then_some(timeout).ok_or("it must be at least 1s".into())
}
