//! Which cluster the user means: the profile named by `--profile`, then by `MPICTL_PROFILE`, then
//! the user's default one.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use mpictl_common::ids::UserName;
use mpictl_common::transport::Route;
use mpictl_common::trust::Credentials;
use nix::unistd::{Uid, User};

use crate::failure::Failure;

/// The profiles that might be meant.
#[derive(Debug, Clone, Default)]
pub struct Profiles {
    pub option: Option<PathBuf>,
    pub variable: Option<PathBuf>,
    /// Where the default profile would be; it may not exist.
    pub default: Option<PathBuf>,
}

impl Profiles {
    pub fn new(option: Option<PathBuf>) -> Self {
        let config = user_directory("XDG_CONFIG_HOME", ".config");
        Self {
            option,
            variable: path_variable("MPICTL_PROFILE"),
            default: config.map(|config| config.join("profile.toml")),
        }
    }

    /// A profile that was named counts even if it is missing, so that a slip is an error and never
    /// sends a job somewhere else.
    pub fn chosen(&self) -> Option<&Path> {
        self.named()
            .or_else(|| self.default.as_deref().filter(|path| path.symlink_metadata().is_ok()))
    }

    pub fn required(&self) -> Result<&Path, Failure> {
        self.chosen().ok_or_else(|| {
            Failure::usage(
                "no cluster is chosen: give --profile FILE, set MPICTL_PROFILE, or run `mpictl login`",
            )
        })
    }

    /// Where `login` writes.
    pub fn destination(&self) -> Result<&Path, Failure> {
        self.named().or(self.default.as_deref()).ok_or_else(|| {
            Failure::usage("HOME is not set, so there is no default profile: give --profile FILE")
        })
    }

    pub fn named(&self) -> Option<&Path> {
        self.option.as_deref().or(self.variable.as_deref())
    }
}

/// The way to the cluster that a profile describes.
pub fn route(profile: &Path) -> Result<Route, Failure> {
    Ok(Route::Tls(Arc::new(Credentials::load(profile).map_err(Failure::usage)?)))
}

/// Who the user is where no profile says. One with no account is named by number.
pub fn unix_user() -> Result<UserName, Failure> {
    let uid = Uid::effective();
    let name = User::from_uid(uid).ok().flatten().and_then(|user| user.name.parse().ok());
    name.map_or_else(|| uid.to_string().parse(), Ok).map_err(Failure::launcher)
}

/// mpictl's place under one of the XDG base directories.
pub fn user_directory(variable: &str, under_home: &str) -> Option<PathBuf> {
    let named = path_variable(variable).filter(|path| path.is_absolute());
    Some(named.or_else(|| Some(path_variable("HOME")?.join(under_home)))?.join("mpictl"))
}

/// An empty variable counts as unset.
pub fn path_variable(name: &str) -> Option<PathBuf> {
    std::env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from)
}
