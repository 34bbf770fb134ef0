//! The chaos run: random faults, often several at once, under a stream of jobs. docs/failures.md describes it.
//!
//! `scripts/chaos` starts a long run. These variables shape a run:
//!
//! | Variable | Meaning |
//! |---|---|
//! | `CHAOS_FAULTS` | How many faults, over all clusters |
//! | `CHAOS_SEED` | Chooses the faults and the jobs. Where in a job each fault lands is up to the machine. |
//! | `CHAOS_CLUSTERS` | How many independent clusters run side by side |
//! | `CHAOS_KINDS` | The kinds of fault to use, with commas between. The default is all of them. |

mod causes;
mod checks;
mod commands;
mod faults;
mod hosts;
mod injection;
mod jobs;
mod journal;
mod run;
mod tally;

use std::thread;
use std::time::Instant;

use fastrand::Rng;

use self::faults::{KINDS, Kind};
use self::run::{Ending, Run};
use self::tally::Tally;

fn setting(name: &str, default: u64) -> u64 {
    std::env::var(name).map_or(default, |text| text.parse().expect("a whole number"))
}

fn chosen_kinds(all: Vec<&'static Kind>) -> Vec<&'static Kind> {
    let Ok(names) = std::env::var("CHAOS_KINDS") else { return all };
    let named = |name| {
        let found = all.iter().copied().find(|kind| kind.name == name);
        found.unwrap_or_else(|| {
            panic!("{name:?} is none of {:?}", Vec::from_iter(all.iter().map(|kind| kind.name)))
        })
    };
    names.split(',').map(named).collect()
}

#[test]
fn every_promise_holds_under_random_faults() {
    assert_promises_hold(KINDS.iter().collect(), 36, 4);
}

#[test]
fn every_promise_holds_with_a_standby() {
    assert_promises_hold(faults::kinds_with_standby().collect(), 8, 1);
}

/// Carries out a run. The variables override its arguments.
fn assert_promises_hold(kinds: Vec<&'static Kind>, faults: u64, clusters: u64) {
    let has_standby = kinds.iter().any(|kind| kind.replaces_leader);
    let (faults, seed) = (setting("CHAOS_FAULTS", faults), setting("CHAOS_SEED", 1));
    let clusters = setting("CHAOS_CLUSTERS", clusters).clamp(1, faults);
    let (mut random, start) = (Rng::with_seed(seed), Instant::now());
    let plans = faults::deal(&chosen_kinds(kinds), faults as usize, clusters as usize, &mut random);

    // Each cluster has a thread, because its disks are in that thread's mount namespace.
    let start_cluster = |(number, plan)| {
        let (name, random) = (format!("chaos-{seed}-{number}"), random.fork());
        let builder = thread::Builder::new().name(name.clone());
        builder.spawn(move || Run::carry_out(&name, plan, has_standby, random)).unwrap()
    };
    let threads: Vec<_> = (1..).zip(plans).map(start_cluster).collect();
    let (mut tally, mut failed) = (Tally::default(), 0);
    for thread in threads {
        match thread.join().unwrap_or(Some(Ending::Failed)) {
            Some(Ending::Passed(of_cluster)) => tally.merge(of_cluster),
            Some(Ending::Failed) => failed += 1,
            None => {}
        }
    }
    assert!(failed == 0, "{failed} of {clusters} clusters failed, as is shown above");
    if !tally.is_empty() {
        let (binary, seconds) = (crate::rig::binary(), start.elapsed().as_secs());
        println!("Every check held for {}.", binary.display());
        println!(
            "{faults} faults from seed {seed}, on {clusters} clusters, in {seconds} s:\n{tally}"
        );
    }
}
