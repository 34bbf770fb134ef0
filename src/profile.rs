//! Finds the profile of the cluster that the user means. That is the one named by `--profile`, or
//! else by `MPICTL_PROFILE`, or else the user's default one.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use mpictl_common::ids::UserName;
use mpictl_common::transport::Route;
use mpictl_common::trust::Credentials;
use nix::unistd::{Uid, User};

use crate::failure::Failure;

/// The paths of the profiles that the user might mean.
#[derive(Debug, Clone, Default)]
pub struct Profiles {
    /// The value of `--profile`.
    pub option: Option<PathBuf>,
    /// The value of `MPICTL_PROFILE`.
    pub variable: Option<PathBuf>,
    /// Where the default profile would be; it may not exist.
    pub default: Option<PathBuf>,
}

impl Profiles {
    /// Combines the value of `--profile` with what the environment says.
    pub fn new(option: Option<PathBuf>) -> Self {
        let config = user_directory("XDG_CONFIG_HOME", ".config");
        Self {
            option,
            variable: path_variable("MPICTL_PROFILE"),
            default: config.map(|config| config.join("profile.toml")),
        }
    }

    /// Returns the profile to use, if any. The default one counts only if it exists. A named one
    /// counts even if it is missing, so that a typing mistake is an error and never sends a job
    /// somewhere else.
    pub fn chosen(&self) -> Option<&Path> {
        self.named()
            .or_else(|| self.default.as_deref().filter(|path| path.symlink_metadata().is_ok()))
    }

    /// Returns the profile to use, or a usage error that says how to choose one.
    pub fn required(&self) -> Result<&Path, Failure> {
        self.chosen().ok_or_else(|| {
            Failure::usage(
                "no cluster is chosen: give --profile FILE, set MPICTL_PROFILE, or run `mpictl login`",
            )
        })
    }

    /// Returns the path at which `login` writes a profile.
    pub fn destination(&self) -> Result<&Path, Failure> {
        self.named().or(self.default.as_deref()).ok_or_else(|| {
            Failure::usage("HOME is not set, so there is no default profile: give --profile FILE")
        })
    }

    /// Returns the profile that `--profile` or `MPICTL_PROFILE` names, and never the default one.
    pub fn named(&self) -> Option<&Path> {
        self.option.as_deref().or(self.variable.as_deref())
    }
}

/// Loads a profile, and returns the route to its coordinator.
pub fn route(profile: &Path) -> Result<Route, Failure> {
    Ok(Route::Tls(Arc::new(Credentials::load(profile).map_err(Failure::usage)?)))
}

/// Returns the name of the Unix user, for use where no profile names the user. A user with no
/// account is named by uid.
pub fn unix_user() -> Result<UserName, Failure> {
    let uid = Uid::effective();
    let name = User::from_uid(uid).ok().flatten().and_then(|user| user.name.parse().ok());
    name.map_or_else(|| uid.to_string().parse(), Ok).map_err(Failure::launcher)
}

/// Returns mpictl's directory under an XDG base directory. The base is the absolute path in
/// `variable`, or else `under_home` in the user's home.
pub fn user_directory(variable: &str, under_home: &str) -> Option<PathBuf> {
    let named = path_variable(variable).filter(|path| path.is_absolute());
    Some(named.or_else(|| Some(path_variable("HOME")?.join(under_home)))?.join("mpictl"))
}

/// Returns the path in an environment variable. An empty variable counts as unset.
pub fn path_variable(name: &str) -> Option<PathBuf> {
    std::env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from)
}
