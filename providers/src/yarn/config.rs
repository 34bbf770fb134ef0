//! The `yarn.*` settings, checked.

use std::path::PathBuf;
use std::time::Duration;

use mpictl_common::units::{Size, parse_duration};

use crate::settings::{Settings, SettingsError, memory};

pub const KEYS: [&str; 15] = [
    "yarn.queue",
    "yarn.priority",
    "yarn.node-label",
    "yarn.name",
    "yarn.tags",
    "yarn.master-memory",
    "yarn.master-attempts",
    "yarn.rank-memory",
    "yarn.overhead",
    "yarn.gather-timeout",
    "yarn.file-systems",
    "yarn.staging-dir",
    "yarn.classpath",
    "yarn.bridge-jar",
    "yarn.binary",
];

/// These two are the ResourceManager's default limits on tags.
const MAX_TAGS: usize = 10;
const MAX_TAG_BYTES: usize = 100;

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Config {
    /// Without one, a rule of the cluster may choose the queue.
    pub queue: Option<String>,
    pub priority: u16,
    pub node_label: Option<String>,
    pub name: Option<String>,
    pub tags: Vec<String>,
    pub master_memory: Size,
    /// How many masters YARN may start, one after another. With 1, a master saves nothing for a successor.
    pub master_attempts: u16,
    /// What a container holds for each rank of a job without `--mem-per-rank`.
    pub rank_memory: Size,
    /// What a container holds besides, for the agent and the shepherd.
    pub overhead: Size,
    /// How long a job first holds a part of its containers with no new one coming.
    pub gather_timeout: Duration,
    /// The URIs of further file systems that ranks need a token for.
    pub file_systems: Vec<String>,
    pub staging_dir: Option<String>,
    pub classpath: Option<String>,
    pub bridge_jar: Option<PathBuf>,
    /// The binary to run in place of this program, as a path on this host or a Hadoop URI.
    pub binary: Option<String>,
}

impl Config {
    /// Returns the queue to submit to.
    pub fn queue(&self) -> &str {
        self.queue.as_deref().unwrap_or("default")
    }

    pub fn read(settings: &Settings) -> Result<Self, SettingsError> {
        let text = |key| settings.text(key).map(str::to_owned);
        let size = |key, mib: u64| Ok(settings.parse(key, memory)?.unwrap_or(Size(mib << 20)));
        Ok(Self {
            queue: text("yarn.queue"),
            priority: settings.parse("yarn.priority", str::parse)?.unwrap_or(0),
            node_label: text("yarn.node-label"),
            name: text("yarn.name"),
            tags: settings.parse("yarn.tags", tags)?.unwrap_or_default(),
            master_memory: size("yarn.master-memory", 1024)?,
            master_attempts: settings.parse("yarn.master-attempts", attempts)?.unwrap_or(2),
            rank_memory: size("yarn.rank-memory", 768)?,
            overhead: size("yarn.overhead", 256)?,
            gather_timeout: settings
                .parse("yarn.gather-timeout", gather_timeout)?
                .unwrap_or(Duration::from_secs(15)),
            file_systems: list(settings.text("yarn.file-systems").unwrap_or_default()),
            staging_dir: text("yarn.staging-dir").map(|dir| dir.trim_end_matches('/').to_owned()),
            classpath: text("yarn.classpath"),
            bridge_jar: settings.parse("yarn.bridge-jar", file)?,
            binary: text("yarn.binary"),
        })
    }
}

fn list(text: &str) -> Vec<String> {
    text.split(',').map(str::trim).filter(|item| !item.is_empty()).map(str::to_owned).collect()
}

fn attempts(text: &str) -> Result<u16, &'static str> {
    text.parse()
        .ok()
        .filter(|count| (1..=1000).contains(count))
        .ok_or("write a number from 1 to 1000")
}

fn gather_timeout(text: &str) -> Result<Duration, String> {
    let timeout = parse_duration(text).map_err(|error| error.to_string())?;
    if timeout < Duration::from_secs(1) {
        Err("it must be at least 1s".into())
    } else {
        Ok(timeout)
    }
}

fn tags(text: &str) -> Result<Vec<String>, String> {
    let tags = list(text);
    let plain = |tag: &String| {
        tag.len() <= MAX_TAG_BYTES && tag.bytes().all(|byte| (b' '..=b'~').contains(&byte))
    };
    if tags.len() > MAX_TAGS || !tags.iter().all(plain) {
        return Err(format!(
            "YARN takes at most {MAX_TAGS} tags, of at most {MAX_TAG_BYTES} ASCII characters"
        ));
    }
    Ok(tags)
}

fn file(text: &str) -> Result<PathBuf, String> {
    std::fs::canonicalize(text).map_err(|error| format!("{text}: {error}"))
}
