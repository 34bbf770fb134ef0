//! Which seeds a test runs, and how it says which one failed.

use std::panic::{self, AssertUnwindSafe};

use fastrand::Rng;

use crate::checker::Situation;
use crate::run::Outcome;

const ONLY: &str = "SIMULATION_SEED";
const MORE: &str = "SIMULATION_SEEDS";
/// A test stops once this many seeds have failed.
const MAX_FAILURES: usize = 8;

/// The one seed to run, with a trace.
pub fn only() -> Option<u64> {
    number(ONLY)
}

/// How many seeds to run: `usual`, unless more are asked for.
pub fn at_least(usual: u64) -> u64 {
    usual.max(number(MORE).unwrap_or(0))
}

/// Runs `test` on this many seeds, from 0.
pub fn each<T>(count: u64, test: impl Fn(Rng) -> T) -> Vec<T> {
    let seeds = only().map_or(0..count, |seed| seed..seed + 1);
    let (mut passed, mut failed) = (Vec::new(), Vec::new());
    for seed in seeds {
        match panic::catch_unwind(AssertUnwindSafe(|| test(Rng::with_seed(seed)))) {
            Ok(outcome) => passed.push(outcome),
            Err(_) => {
                eprintln!("that was seed {seed}");
                failed.push(seed);
            }
        }
        if failed.len() == MAX_FAILURES {
            break;
        }
    }
    assert!(failed.is_empty(), "seeds {failed:?} failed; set {ONLY} to see one step by step");
    passed
}

/// Checks that each of these situations came about in some run.
#[track_caller]
pub fn assert_reached(outcomes: &[Outcome], situations: &[Situation]) {
    for situation in situations.iter().filter(|_| only().is_none()) {
        let runs = outcomes.iter().filter(|outcome| outcome.seen.contains(situation)).count();
        println!("{situation:?} in {runs} of {} runs", outcomes.len());
        assert!(runs > 0, "no run reached {situation:?}");
    }
}

fn number(variable: &str) -> Option<u64> {
    let text = std::env::var(variable).ok()?;
    Some(text.parse().unwrap_or_else(|_| panic!("{variable} must be a number, not {text:?}")))
}
