//! The options for the ranks' input and output.

use std::os::unix::ffi::OsStrExt;

use super::Owner::{Hydra, OpenMpi};
use super::{Row, applied};
use crate::mpiexec::values::{Values, set};
use crate::streams::Pattern;

pub const ROWS: &[Row] = &[
    applied("l prepend-rank", 0, Hydra, |line, _| {
        set(&mut line.all.style.label, Some(Pattern::process_label()))
    }),
    applied("prepend-pattern", 1, Hydra, |line, values| {
        set(&mut line.all.style.label, Some(Pattern::parse(values.word()?.as_bytes())?))
    }),
    applied("outfile-pattern outfile", 1, Hydra, |line, values| {
        set(&mut line.all.style.stdout_file, file_name(values)?)
    }),
    applied("errfile-pattern errfile", 1, Hydra, |line, values| {
        set(&mut line.all.style.stderr_file, file_name(values)?)
    }),
    applied("print-all-exitcodes", 0, Hydra, |line, _| set(&mut line.all.list_exit_codes, true)),
    applied("tag-output", 0, OpenMpi, |line, _| {
        set(&mut line.all.style.label, Some(Pattern::open_mpi_tag()))
    }),
];

fn file_name(values: &mut Values) -> Result<Option<Pattern>, String> {
    Pattern::parse_file_name(values.word()?.as_bytes()).map(Some)
}
