//! The options that describe a program, or name a file of programs.

use std::path::Path;

use super::Owner::{Both, Hydra, OpenMpi};
use super::{Row, accepted, applied, refused};
use crate::mpiexec::parser::Line;
use crate::mpiexec::values::{Values, set_once};

const SHIP: &str = "write `mpictl run --file PATH`, which copies files to a directory on each node \
    and starts the ranks there";

pub const ROWS: &[Row] = &[
    applied("n np", 1, Both, ranks),
    applied("c", 1, OpenMpi, ranks),
    applied("wdir", 1, Both, directory),
    applied("wd", 1, OpenMpi, directory),
    applied("path", 1, Both, |line, values| {
        set_once(&mut line.program().search_path, values.word()?)
    }),
    applied("configfile", 1, Hydra, programs_file),
    applied("app", 1, OpenMpi, programs_file),
    refused("s preload-binary set-cwd-to-session-dir", 0, OpenMpi, SHIP),
    refused("preload-files", 1, OpenMpi, SHIP),
    refused("index-argv-by-rank", 0, OpenMpi, "let the program read MPICTL_RANK"),
    refused("pset", 1, OpenMpi, "split MPI_COMM_WORLD by its attribute MPI_APPNUM"),
    refused("hybrid-hosts", 0, Hydra, "give -wdir and -genvlist values that hold on every host"),
    // Every rank is offered both PMI and PMIx.
    accepted("personality", 1, OpenMpi),
];

fn ranks(line: &mut Line, values: &mut Values) -> Result<(), String> {
    set_once(&mut line.program().ranks, values.count()?)
}

fn directory(line: &mut Line, values: &mut Values) -> Result<(), String> {
    set_once(&mut line.program().directory, values.path()?)
}

fn programs_file(line: &mut Line, values: &mut Values) -> Result<(), String> {
    line.read_file(Path::new(&values.word()?))
}
