//! Implements `mpictl completions` and `mpictl man-pages`. Both are generated from the definition
//! of the command line.

use std::fs;
use std::io;
use std::path::{Path, PathBuf};

use clap::{Args, Command, CommandFactory};
use clap_complete::Shell;
use clap_mangen::Man;
use clap_mangen::roff::{Roff, roman};

use super::Cli;
use crate::failure::Failure;
use crate::run::options::local_path;
use crate::{console, mpiexec};

#[derive(Args)]
pub struct Completions {
    /// Which shell
    #[arg(ignore_case = true)]
    shell: Shell,
}

#[derive(Args)]
pub struct ManPages {
    /// Where to write them; it is made if need be
    #[arg(value_parser = local_path())]
    dir: PathBuf,
}

impl Completions {
    pub fn execute(self) -> Result<(), Failure> {
        // The command is rebuilt without its hidden subcommands, which the generators would offer
        // too.
        let all = Cli::command();
        let mut shown = Command::new("mpictl")
            .version(env!("CARGO_PKG_VERSION"))
            .args(all.get_arguments())
            .subcommands(visible(&all));
        let mut script = Vec::new();
        clap_complete::generate(self.shell, &mut shown, "mpictl", &mut script);
        console::print(String::from_utf8_lossy(&script).trim_end())
    }
}

impl ManPages {
    pub fn execute(self) -> Result<(), Failure> {
        let mut all = Cli::command().disable_help_subcommand(true);
        all.build();
        fs::create_dir_all(&self.dir).and_then(|()| write_pages(&all, &self.dir)).map_err(|error| {
            Failure::refused(format!("cannot write man pages in {:?}: {error}", self.dir))
        })
    }
}

fn visible(command: &Command) -> impl Iterator<Item = &Command> {
    command.get_subcommands().filter(|command| !command.is_hide_set())
}

/// Writes the man page of `command`, and one for each of its visible subcommands.
fn write_pages(command: &Command, dir: &Path) -> io::Result<()> {
    // The examples are added below, because clap_mangen would run their lines together.
    let man = Man::new(command.clone().after_help(None::<&str>))
        .source(concat!("mpictl ", env!("CARGO_PKG_VERSION")))
        // An empty date would shift the fields that follow it.
        .date(" ");
    let mut page = Vec::new();
    man.render(&mut page)?;
    // clap does not know mpiexec's options, so its page gets the text of `mpiexec -help`.
    if command.get_name() == "mpiexec" {
        verbatim("USAGE", mpiexec::HELP.lines().skip(2)).to_writer(&mut page)?;
    }
    let examples = command.get_after_help().map(ToString::to_string).unwrap_or_default();
    let lines = examples.lines().skip(1).map(|line| line.strip_prefix("  ").unwrap_or(line));
    verbatim("EXAMPLES", lines).to_writer(&mut page)?;
    fs::write(dir.join(man.get_filename()), page)?;
    visible(command).try_for_each(|command| write_pages(command, dir))
}

/// Makes a section whose lines are shown as they are.
fn verbatim<'a>(heading: &str, lines: impl Iterator<Item = &'a str>) -> Roff {
    let mut section = Roff::new();
    section.control("SH", [heading]).control("nf", []);
    for line in lines {
        section.text([roman(line)]);
    }
    section.control("fi", []);
    section
}
