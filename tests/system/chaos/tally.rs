//! Counts faults and the outcomes of jobs, for the report at the end of a run.

use std::collections::BTreeMap;
use std::fmt;

/// A part of the report.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Section {
    /// How many faults there were of each kind.
    Faults,
    /// How many of those faults came alone, and how many together with others.
    Overlaps,
    /// How many jobs there were of each kind.
    Jobs,
    /// How those jobs ended.
    Outcomes,
    /// The fault that explains each failed attempt.
    Causes,
    /// How much was checked, and what else happened.
    Other,
}

/// Counts, each under a section and a label.
#[derive(Default)]
pub struct Tally(BTreeMap<Section, BTreeMap<String, usize>>);

impl Tally {
    pub fn add(&mut self, section: Section, label: &str, amount: usize) {
        *self.0.entry(section).or_default().entry(label.to_owned()).or_default() += amount;
    }

    pub fn merge(&mut self, other: Self) {
        for (section, counts) in other.0 {
            for (label, amount) in counts {
                self.add(section, &label, amount);
            }
        }
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}

impl fmt::Display for Tally {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (section, counts) in &self.0 {
            match section {
                Section::Other => writeln!(formatter, "\nOther")?,
                _ => writeln!(formatter, "\n{section:?}: {}", counts.values().sum::<usize>())?,
            }
            for (label, count) in counts {
                writeln!(formatter, "{count:>9}  {label}")?;
            }
        }
        Ok(())
    }
}
