//! The table of every option of Hydra 4 and 5 and of Open MPI 4.1 and 5. Each file holds the rows
//! of one subject. A row applies its option, accepts it because it can change nothing here, or
//! refuses it and says what to write instead.

mod environment;
mod hosts;
mod launch;
mod output;
mod placement;
mod programs;

use super::parser::Line;
use super::values::Values;

const TABLE: &[&[Row]] =
    &[programs::ROWS, hosts::ROWS, placement::ROWS, environment::ROWS, output::ROWS, launch::ROWS];

/// One option, under all its names.
pub struct Row {
    /// The names, with spaces between them. Most are in lower case and have no dashes, and then
    /// match any letter case. One with a capital matches only that case, and one with dashes only
    /// those dashes.
    pub names: &'static str,
    /// How many values follow the option.
    pub values: usize,
    pub owner: Owner,
    pub effect: Effect,
}

/// Which launcher has an option.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Owner {
    /// Both have it, or the MPI standard, or only mpictl.
    Both,
    Hydra,
    /// Only Open MPI has it, so a line that uses it gets Open MPI's defaults.
    OpenMpi,
}

/// Records an option in the line that is being read. An error is the cause of a refusal.
type Apply = fn(&mut Line, &mut Values) -> Result<(), String>;

pub enum Effect {
    Apply(Apply),
    /// The option can change nothing here.
    Accept,
    /// The option is refused with this advice.
    Refuse(&'static str),
}

/// Stands in [`Row::values`] for `NAME VALUE`, which may also be the one word `NAME=VALUE`.
pub const ASSIGNMENT: usize = usize::MAX;

const fn applied(names: &'static str, values: usize, owner: Owner, apply: Apply) -> Row {
    Row { names, values, owner, effect: Effect::Apply(apply) }
}

const fn accepted(names: &'static str, values: usize, owner: Owner) -> Row {
    Row { names, values, owner, effect: Effect::Accept }
}

const fn refused(names: &'static str, values: usize, owner: Owner, advice: &'static str) -> Row {
    Row { names, values, owner, effect: Effect::Refuse(advice) }
}

pub fn rows() -> impl Iterator<Item = &'static Row> {
    TABLE.iter().copied().flatten()
}

/// Returns the row of an option, which is given with its dashes and without a value.
pub fn find(written: &str) -> Option<&'static Row> {
    let bare = written.trim_start_matches('-');
    let named = |name: &str| rows().find(|row| row.names.split(' ').any(|own| own == name));
    named(written).or_else(|| named(bare)).or_else(|| named(&bare.to_ascii_lowercase()))
}
