//! The options that say where ranks go, and to which CPUs they are bound.

use mpictl_proto::v1::{CpuUnit, Rotation};

use super::Owner::{Both, Hydra, OpenMpi};
use super::{Row, applied};
use crate::mpiexec::values::{choose, count, set, set_once};

pub const ROWS: &[Row] = &[
    applied("ppn", 1, Hydra, |line, values| set_once(&mut line.all.ppn, values.count()?)),
    applied("oversubscribe", 0, OpenMpi, |line, _| set(&mut line.all.oversubscribe, true)),
    applied("bind-to binding", 1, Both, |line, values| {
        set(&mut line.all.binding, binding(&values.text()?)?)
    }),
];

/// Parses the value of `-bind-to`, which is `UNIT` or `UNIT:COUNT`.
fn binding(text: &str) -> Result<Option<Rotation>, String> {
    let (name, each) = text.split_once(':').unwrap_or((text, "1"));
    let units = [
        ("none", None),
        ("machine", None),
        ("rr", Some(CpuUnit::Numbered)),
        ("hwthread", Some(CpuUnit::Thread)),
        ("core", Some(CpuUnit::Core)),
        ("numa", Some(CpuUnit::Numa)),
        ("socket", Some(CpuUnit::Socket)),
    ];
    let (unit, each) = (choose(name, &units)?, count(each)?);
    Ok(unit.map(|unit| Rotation { unit: unit.into(), each }))
}
