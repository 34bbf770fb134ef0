//! The `kubernetes.*` settings, checked.

use std::path::{Path, PathBuf};
use std::time::Duration;

use mpictl_common::units::{Size, parse_duration};

use super::template::Template;
use crate::ProviderError;
use crate::settings::{Settings, SettingsError, memory};

pub const KEYS: [&str; 14] = [
    "kubernetes.image",
    "kubernetes.context",
    "kubernetes.namespace",
    "kubernetes.pod-template",
    "kubernetes.service-account",
    "kubernetes.rank-memory",
    "kubernetes.overhead",
    "kubernetes.coordinator-memory",
    "kubernetes.gpu-resource",
    "kubernetes.keep",
    "kubernetes.binary",
    "kubernetes.installed",
    "kubernetes.workers",
    "kubernetes.secret",
];

/// The least value of `kubernetes.keep`, in which a `wait` can still read the result.
const MIN_KEEP: Duration = Duration::from_secs(10);

#[derive(Debug, Clone)]
pub struct Config {
    pub image: String,
    pub template: Template,
    /// The account of the coordinator's pod. Without one, the job gets an account of its own.
    pub service_account: Option<String>,
    /// What a pod holds for each rank of a job without `--mem-per-rank`.
    pub rank_memory: Size,
    /// What a pod holds besides, for the agent and the shepherd.
    pub overhead: Size,
    pub coordinator_memory: Size,
    pub gpu_resource: String,
    /// How long the cluster keeps the result of a detached job.
    pub keep: Duration,
    pub binary: Binary,
}

/// Which mpictl the pods run.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Binary {
    /// They are sent this program.
    Own,
    /// They are sent this file of the submitting host.
    File(PathBuf),
    /// The image has it at this path.
    Installed(String),
}

impl Config {
    pub fn read(settings: &Settings) -> Result<Self, ProviderError> {
        let text = |key| settings.text(key).map(str::to_owned);
        let size = |key, mib: u64| {
            Ok::<_, SettingsError>(settings.parse(key, memory)?.unwrap_or(Size(mib << 20)))
        };
        let template =
            settings.parse("kubernetes.pod-template", |path| Template::read(Path::new(path)))?;
        let template = template.unwrap_or_default();
        let image = text("kubernetes.image").or_else(|| template.image()).ok_or_else(|| {
            ProviderError::usage(
                "say which image the ranks run in, as in --set kubernetes.image=IMAGE; in a manifest, \
                 say how many worker pods will join, as in --set kubernetes.workers=3",
            )
        })?;
        let file = settings.parse("kubernetes.binary", readable)?.map(Binary::File);
        Ok(Self {
            image,
            template,
            service_account: settings.parse("kubernetes.service-account", object_name)?,
            rank_memory: size("kubernetes.rank-memory", 768)?,
            overhead: size("kubernetes.overhead", 256)?,
            coordinator_memory: size("kubernetes.coordinator-memory", 512)?,
            gpu_resource: text("kubernetes.gpu-resource").unwrap_or("nvidia.com/gpu".into()),
            keep: settings
                .parse("kubernetes.keep", keep)?
                .unwrap_or(Duration::from_secs(7 * 86_400)),
            binary: text("kubernetes.installed")
                .map(Binary::Installed)
                .or(file)
                .unwrap_or(Binary::Own),
        })
    }
}

/// Checks the name of a namespace or an account, which becomes a part of a URL.
pub fn object_name(text: &str) -> Result<String, &'static str> {
    let is_allowed = |byte: u8| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'-' | b'.');
    let starts_well = text.starts_with(|first: char| first.is_ascii_alphanumeric());
    (starts_well && text.len() <= 253 && text.bytes().all(is_allowed))
        .then(|| text.to_owned())
        .ok_or("a name has up to 253 lower-case letters, digits, hyphens and dots")
}

fn readable(path: &str) -> Result<PathBuf, String> {
    std::fs::File::open(path).map(|_| path.into()).map_err(|error| format!("{path}: {error}"))
}

fn keep(text: &str) -> Result<Duration, String> {
    let keep = parse_duration(text).map_err(|error| error.to_string())?;
    (keep >= MIN_KEEP).then_some(keep).ok_or("it must be at least 10s".into())
}
