//! The `mesos.*` settings, checked.

use std::io::Read;
use std::time::Duration;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use http::HeaderValue;
use mpictl_common::trust::Address;
use mpictl_common::units::{Size, parse_duration};
use nix::unistd::{Uid, User};

use crate::settings::{self, Settings, SettingsError};

pub const KEYS: [&str; 10] = [
    "mesos.master",
    "mesos.role",
    "mesos.principal",
    "mesos.secret-file",
    "mesos.user",
    "mesos.binary",
    "mesos.binary-sha256",
    "mesos.rank-memory",
    "mesos.overhead",
    "mesos.failover-timeout",
];

pub(super) const MASTER_PORT: u16 = 5050;
const MAX_SECRET_BYTES: usize = 4096;

#[derive(Debug, thiserror::Error)]
pub enum ConfigError {
    #[error(transparent)]
    Setting(#[from] SettingsError),
    #[error("--on mesos needs a master: add --set mesos.master=HOST:5050")]
    NoMaster,
    #[error("uid {0} has no name here to run tasks under: set mesos.user")]
    NoUser(Uid),
}

/// Where a task gets the mpictl binary.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Source {
    /// From this process, which serves its own.
    Served,
    /// It is on the agents, at this path.
    Installed(String),
    /// From this URI, through Mesos's fetcher.
    Fetched(String),
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Config {
    pub(super) masters: Address,
    pub(super) roles: Vec<String>,
    pub(super) principal: Option<String>,
    /// The header for basic authentication. It is marked as sensitive, which keeps it out of
    /// `Debug`.
    pub(super) authorization: Option<HeaderValue>,
    pub(super) user: String,
    pub binary: Source,
    pub(super) checksum: Option<String>,
    /// What a task holds for each rank of a job without `--mem-per-rank`.
    pub(super) rank_memory: Size,
    /// What a task holds besides, for the agent and the shepherd.
    pub(super) overhead: Size,
    pub(super) failover_timeout: Duration,
}

impl Config {
    pub fn read(settings: &Settings) -> Result<Self, ConfigError> {
        let size = |key, mib: u64| {
            settings.parse(key, settings::memory).map(|size| size.unwrap_or(Size(mib << 20)))
        };
        let principal = settings.text("mesos.principal");
        let binary = settings.parse("mesos.binary", source)?.unwrap_or(Source::Served);
        Ok(Self {
            masters: settings.parse("mesos.master", masters)?.ok_or(ConfigError::NoMaster)?,
            roles: settings.parse("mesos.role", roles)?.unwrap_or_else(|| vec!["*".to_owned()]),
            principal: principal.map(str::to_owned),
            authorization: settings.parse("mesos.secret-file", |path| basic(principal, path))?,
            user: settings.text("mesos.user").map_or_else(own_user, |user| Ok(user.to_owned()))?,
            checksum: settings.parse("mesos.binary-sha256", |text| checksum(text, &binary))?,
            binary,
            rank_memory: size("mesos.rank-memory", 192)?,
            overhead: size("mesos.overhead", 64)?,
            failover_timeout: settings
                .parse("mesos.failover-timeout", parse_duration)?
                .unwrap_or(Duration::from_secs(60)),
        })
    }
}

fn masters(text: &str) -> Result<Address, String> {
    let text = text.to_ascii_lowercase();
    if text.contains('@') {
        return Err("give credentials as mesos.principal and mesos.secret-file".into());
    }
    if text.starts_with("zk://") {
        return Err("ZooKeeper is not read: list the masters, as in m1:5050,m2:5050".into());
    }
    if text.contains("https://") {
        return Err("HTTPS is not supported: name a port where the master takes HTTP".into());
    }
    let bare = text.split(',').map(|it| it.trim().trim_start_matches("http://"));
    let bare: Vec<&str> = bare.map(|it| it.trim_end_matches('/')).collect();
    Address::with_default_port(&bare.join(","), MASTER_PORT).map_err(|error| error.to_string())
}

/// Splits a list of roles. Checking their names is left to the master.
fn roles(text: &str) -> Result<Vec<String>, &'static str> {
    let mut roles: Vec<String> = text.split(',').map(|role| role.trim().to_owned()).collect();
    roles.sort();
    roles.dedup();
    if roles.iter().any(String::is_empty) { Err("a role's name is empty") } else { Ok(roles) }
}

/// Builds the header for basic authentication, with the secret in the file at `path`.
fn basic(principal: Option<&str>, path: &str) -> Result<HeaderValue, String> {
    let principal = principal.ok_or("set mesos.principal too")?;
    let mut text = String::new();
    std::fs::File::open(path)
        .and_then(|file| file.take(MAX_SECRET_BYTES as u64 + 1).read_to_string(&mut text))
        .map_err(|error| format!("{path}: {error}"))?;
    let secret = text.trim_start_matches('\u{feff}').trim();
    if secret.is_empty() || secret.contains('\n') || text.len() > MAX_SECRET_BYTES {
        return Err(format!("{path} must hold only the secret, on one line of up to 4 KiB"));
    }
    let header = format!("Basic {}", BASE64_STANDARD.encode(format!("{principal}:{secret}")));
    let mut header = HeaderValue::try_from(header).map_err(|error| error.to_string())?;
    header.set_sensitive(true);
    Ok(header)
}

fn own_user() -> Result<String, ConfigError> {
    let uid = Uid::effective();
    User::from_uid(uid).ok().flatten().map(|user| user.name).ok_or(ConfigError::NoUser(uid))
}

fn source(text: &str) -> Result<Source, &'static str> {
    if text.starts_with('/') {
        Ok(Source::Installed(text.to_owned()))
    } else if !text.contains("://") {
        Err("write an absolute path on the agents, or a URI such as hdfs:///apps/mpictl")
    } else if text.contains(['\\', '\'']) {
        Err("Mesos fetches no URI that holds a backslash or a single quote")
    } else {
        Ok(Source::Fetched(text.to_owned()))
    }
}

fn checksum(text: &str, binary: &Source) -> Result<String, &'static str> {
    if *binary == Source::Served {
        return Err("it is the checksum of mesos.binary, which is not set");
    }
    let valid = text.len() == 64 && text.bytes().all(|byte| byte.is_ascii_hexdigit());
    valid.then(|| text.to_ascii_lowercase()).ok_or("write the 64 digits that sha256sum prints")
}

#[cfg(test)]
pub(super) mod tests {
    use super::*;

    pub fn config(assignments: &[&str]) -> Result<Config, String> {
        let mut settings = Settings::new(KEYS);
        for assignment in ["mesos.master=m", "mesos.user=ada"].iter().chain(assignments) {
            settings.set(assignment).unwrap();
        }
        Config::read(&settings).map_err(|error| error.to_string())
    }

    #[test]
    fn masters_are_read_as_people_write_them() {
        let masters = config(&["mesos.master=HTTP://A:1/, b, [::1]"]).unwrap().masters;
        assert_eq!(masters.to_string(), "a:1,b:5050,[::1]:5050");
    }

    #[test]
    fn a_secret_may_be_saved_by_any_editor_and_is_never_shown() {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, "\u{feff}open sesame\r\n\r\n").unwrap();
        let setting = format!("mesos.secret-file={}", file.path().display());
        let config = config(&["mesos.principal=Aladdin", &setting]).unwrap();
        assert!(!format!("{config:?}").contains("QWxh"));
        assert_eq!(config.authorization.unwrap(), "Basic QWxhZGRpbjpvcGVuIHNlc2FtZQ==");
    }

    #[test]
    fn each_mistake_names_its_remedy() {
        for (settings, remedy) in [
            ("mesos.master=", "--set mesos.master="),
            ("mesos.master=zk://z:2181/mesos", "list the masters"),
            ("mesos.master=https://m", "HTTP"),
            ("mesos.master=http://ada:secret@m", "mesos.secret-file"),
            ("mesos.role=a,,b", "empty"),
            ("mesos.secret-file=/dev/null", "mesos.principal"),
            ("mesos.principal=a mesos.secret-file=/dev/zero", "4 KiB"),
            ("mesos.binary=bin/mpictl", "absolute path"),
            ("mesos.binary=/a mesos.binary-sha256=abc", "64 digits"),
            ("mesos.rank-memory=512", "binary unit"),
        ] {
            let error = config(&settings.split(' ').collect::<Vec<_>>()).unwrap_err();
            assert!(error.contains(remedy), "{settings}: {error}");
        }
    }
}
