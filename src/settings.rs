//! Where providers' settings come from: the site's `config.toml`, then the user's, then `--set`.

use std::path::PathBuf;

use mpictl_providers::settings::Settings;

use crate::failure::Failure;
use crate::profile::{path_variable, user_directory};

const SITE_FILE: &str = "/etc/mpictl/config.toml";

/// Reads both files, and then applies the values of `--set`.
pub fn load(assignments: &[String]) -> Result<Settings, Failure> {
    let mut settings = Settings::new(mpictl_providers::setting_keys());
    let site = path_variable("MPICTL_SITE_CONFIG").unwrap_or_else(|| PathBuf::from(SITE_FILE));
    let own = user_directory("XDG_CONFIG_HOME", ".config").map(|dir| dir.join("config.toml"));
    // A home that this user cannot look into, as after `su`, holds no settings of theirs.
    let own = own.filter(|file| file.symlink_metadata().is_ok());
    for file in [site].into_iter().chain(own) {
        settings.read(&file).map_err(Failure::usage)?;
    }
    assignments
        .iter()
        .try_for_each(|assignment| settings.set(assignment))
        .map_err(Failure::usage)?;
    Ok(settings)
}
