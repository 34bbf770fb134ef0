//! The options that set the ranks' variables. Open MPI's MCA parameters are variables too.

use std::path::Path;

use super::Owner::{Both, Hydra, OpenMpi};
use super::{ASSIGNMENT, Row, accepted, applied, refused};
use crate::mpiexec::mca;
use crate::mpiexec::parser::Line;
use crate::mpiexec::values::{Values, choose, set};
use crate::mpiexec::variables::{Change, Inherit};

pub const ROWS: &[Row] = &[
    applied("env", ASSIGNMENT, Hydra, |line, values| {
        let (name, value) = values.assignment()?;
        line.program().variables.assign(name, value);
        Ok(())
    }),
    applied("envlist", 1, Hydra, |line, values| {
        set(&mut line.program().variables.inherit, Some(Inherit::only(&values.word()?)))
    }),
    applied("envnone", 0, Hydra, |line, _| {
        set(&mut line.program().variables.inherit, Some(Inherit::Only(Vec::new())))
    }),
    applied("envall", 0, Hydra, |line, _| {
        set(&mut line.program().variables.inherit, Some(Inherit::All))
    }),
    applied("genv", ASSIGNMENT, Hydra, assign_to_all),
    applied("genvlist", 1, Hydra, |line, values| {
        set(&mut line.all.variables.inherit, Some(Inherit::only(&values.word()?)))
    }),
    applied("genvnone", 0, Hydra, |line, _| {
        set(&mut line.all.variables.inherit, Some(Inherit::Only(Vec::new())))
    }),
    applied("genvall", 0, Hydra, |line, _| {
        set(&mut line.all.variables.inherit, Some(Inherit::All))
    }),
    applied("x", 1, OpenMpi, |line, values| {
        let program = Some(line.program_number());
        line.all.variables.export(&values.word()?, program)
    }),
    applied("set-env", ASSIGNMENT, OpenMpi, assign_to_all),
    applied("unset-env", 1, OpenMpi, |line, values| {
        line.all.variables.change(values.word()?, Change::Unset, None);
        Ok(())
    }),
    applied("prepend-env", 2, OpenMpi, |line, values| extend(line, values, true)),
    applied("append-env", 2, OpenMpi, |line, values| extend(line, values, false)),
    applied("prefix", 1, OpenMpi, |line, values| {
        let prefix = values.word()?;
        for (name, directory) in [("PATH", "bin"), ("LD_LIBRARY_PATH", "lib")] {
            let part = Path::new(&prefix).join(directory).into();
            let change = Change::Extend { part, separator: ':', in_front: true };
            line.all.variables.change(name, change, None);
        }
        Ok(())
    }),
    accepted("noprefix no-app-prefix", 0, OpenMpi),
    refused("pmix-prefix", 1, OpenMpi, "set MPICTL_PMIX_LIBRARY to the path of libpmix"),
    refused("app-pmix-prefix", 1, OpenMpi, "write --prepend-env LD_LIBRARY_PATH DIR/lib"),
    refused("tmpdir", 1, OpenMpi, "set TMPDIR"),
    applied("mca omca", 2, OpenMpi, |line, values| {
        let program = Some(line.program_number());
        mca::set(line, &values.text()?, values.word()?, program)
    }),
    applied("gmca gomca", 2, OpenMpi, |line, values| {
        mca::set(line, &values.text()?, values.word()?, None)
    }),
    applied("pmixmca gpmixmca", 2, OpenMpi, |line, values| {
        line.all.variables.assign(mca::variable("PMIX", &values.text()?)?, values.word()?);
        Ok(())
    }),
    applied("prtemca", 2, OpenMpi, |line, values| {
        mca::set_for_launcher(line, &values.text()?, &values.word()?)
    }),
    applied("tune am amca", 1, OpenMpi, |line, values| {
        values.text()?.split(',').try_for_each(|path| mca::read_file(line, Path::new(path)))
    }),
    applied("initial-errhandler", 1, OpenMpi, |line, values| {
        mca::set(line, "mpi_initial_errhandler", values.word()?, None)
    }),
    applied("stream-buffering", 1, OpenMpi, |line, values| {
        let mode = choose(&values.text()?, &["0", "1", "2"].map(|mode| (mode, mode)))?;
        mca::set(line, "ompi_stream_buffering", mode.into(), None)
    }),
    applied("display-comm", 0, OpenMpi, |line, _| display_comm(line, "mpi_init")),
    applied("display-comm-finalize", 0, OpenMpi, |line, _| display_comm(line, "mpi_finalize")),
    refused(
        "memory-alloc-kinds",
        1,
        Both,
        "give MPI_Session_init the key mpi_memory_alloc_kinds, or for Open MPI write \
         --mca mpi_memory_alloc_kinds KINDS",
    ),
    refused("gpu-support", 1, OpenMpi, "choose Open MPI's component with --mca accelerator NAME"),
];

fn assign_to_all(line: &mut Line, values: &mut Values) -> Result<(), String> {
    let (name, value) = values.assignment()?;
    line.all.variables.assign(name, value);
    Ok(())
}

/// Applies `--prepend-env` or `--append-env`. The name may end in a separator, as in `FLAGS[,]`.
fn extend(line: &mut Line, values: &mut Values, in_front: bool) -> Result<(), String> {
    let text = values.text()?;
    let (name, separator) = match text.strip_suffix(']').and_then(|text| text.split_once('[')) {
        Some((name, inside)) => (name, inside.parse().map_err(|_| "write NAME or NAME[:]")?),
        None => (text.as_str(), ':'),
    };
    let change = Change::Extend { part: values.word()?, separator, in_front };
    line.all.variables.change(name, change, None);
    Ok(())
}

/// Adds a moment at which Open MPI prints how its ranks are connected.
fn display_comm(line: &mut Line, moment: &str) -> Result<(), String> {
    let change = Change::Extend { part: moment.into(), separator: ',', in_front: false };
    line.all.variables.change("OMPI_MCA_ompi_display_comm", change, None);
    Ok(())
}
