//! `mpictl doctor`: checks what usually breaks, as seen from this host, and gives each remedy.

mod cluster;
mod host;

use std::path::PathBuf;

use clap::Args;
use mpictl_providers::{Diagnosis, PROVIDERS};

use crate::console::{self, escape};
use crate::failure::{EXIT_REFUSED, Failure};
use crate::profile::Profiles;
use crate::run::options::local_path;
use crate::runtime::ThisProcess;

#[derive(Args)]
pub struct Doctor {
    /// A program whose MPI library to check
    #[arg(value_parser = local_path())]
    program: Option<PathBuf>,
}

/// The result of one check.
enum Finding {
    Good(String),
    /// The check does not apply, for this reason.
    Skipped(&'static str),
    /// Jobs run, but may have trouble. This holds the problem and its remedy.
    Warning(String, &'static str),
    /// Jobs cannot run. The text gives both the problem and its remedy.
    Bad(String),
}

impl Doctor {
    /// Prints one line for each check. Returns the exit code, which is 1 if a check fails.
    pub async fn execute(self, profiles: &Profiles) -> Result<u8, Failure> {
        let mut code = 0;
        let mut show = |(subject, finding): (&str, Finding)| {
            let (mark, text) = match finding {
                Finding::Good(text) => ("ok", text),
                Finding::Skipped(why) => ("-", why.to_owned()),
                Finding::Warning(text, remedy) => ("warn", format!("{text}; {remedy}")),
                Finding::Bad(text) => {
                    code = EXIT_REFUSED;
                    ("FAIL", text)
                }
            };
            console::print(&format!("{mark:<6}{subject:<13}{}", escape(&text)))
        };
        cluster::check(profiles).await.into_iter().try_for_each(&mut show)?;
        show(("cgroups", host::cgroups()))?;
        show(("descriptors", host::descriptors()))?;
        show(("debugger", host::debugger()))?;
        host::program(self.program.as_deref()).into_iter().try_for_each(&mut show)?;
        for provider in PROVIDERS {
            if let Some(Diagnosis { subject, found }) =
                provider.diagnose(&ThisProcess::default()).await
            {
                let finding = match found {
                    Ok(Some(text)) => Finding::Good(text),
                    Ok(None) => Finding::Skipped("not installed here"),
                    Err(error) => Finding::Bad(error.to_string()),
                };
                show((subject, finding))?;
            }
        }
        Ok(code)
    }
}
