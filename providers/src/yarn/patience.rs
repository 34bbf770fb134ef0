//! Decides when a job that has only a part of its containers gives them back. It does no I/O.
//!
//! YARN grants containers one at a time, so two jobs can each hold what the other lacks. Each gives up
//! after a random time, so one does so first and the other completes its set. The time doubles with
//! each round, so that a large job on a busy cluster still gathers its containers in the end. The pause
//! is short at first, and then outlasts the others' patience, since of three jobs two must pause at once.

use std::time::{Duration, Instant};

/// How often the time may double.
const MAX_DOUBLINGS: u32 = 6;

/// What the master is to do now.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Move {
    Ask,
    /// Release every container, and ask for none.
    GiveBack,
    Pause,
}

/// How far a job that waits to be placed has got.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct PartialSet {
    pub held: u32,
    /// An agent has yet to dial. The coordinator could not be told of its loss.
    pub is_starting: bool,
}

enum State {
    Content,
    Holding { held: u32, until: Instant },
    Pausing { until: Instant },
}

pub struct Patience {
    first: Duration,
    rounds: u32,
    state: State,
    random: fastrand::Rng,
}

impl Patience {
    /// `first` is the least time that the first round lasts after its last grant.
    pub fn new(first: Duration, random: fastrand::Rng) -> Self {
        Self { first, rounds: 0, state: State::Content, random }
    }

    /// Takes in the job's set, which is `None` unless the job waits for more containers to be placed.
    pub fn decide(&mut self, set: Option<PartialSet>, now: Instant) -> Move {
        let (next, step) = match (&self.state, set) {
            (State::Pausing { until }, _) if now < *until => return Move::Pause,
            (_, None) => {
                self.rounds = 0;
                (State::Content, Move::Ask)
            }
            (_, Some(PartialSet { held: 0, .. })) => (State::Content, Move::Ask),
            (State::Holding { held, until }, Some(set)) if *held == set.held => {
                if now < *until || set.is_starting {
                    return Move::Ask;
                }
                let least = if self.rounds == 0 { self.first / 2 } else { self.round_time() * 2 };
                self.rounds = MAX_DOUBLINGS.min(self.rounds + 1);
                (State::Pausing { until: now + self.up_to_twice(least) }, Move::GiveBack)
            }
            (_, Some(set)) => {
                let until = now + self.up_to_twice(self.round_time());
                (State::Holding { held: set.held, until }, Move::Ask)
            }
        };
        self.state = next;
        step
    }

    fn round_time(&self) -> Duration {
        self.first * (1 << self.rounds)
    }

    fn up_to_twice(&mut self, least: Duration) -> Duration {
        least.mul_f64(1.0 + self.random.f64())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A fair scheduler gives each free container to the asking job that has fewest, four a second.
    #[test]
    fn jobs_that_each_hold_what_the_others_lack_all_get_their_turn() {
        for seed in 0..200 {
            let (start, mut random) = (Instant::now(), fastrand::Rng::with_seed(seed));
            let (room, needed) = (6, random.u32(4..=6));
            let job = |_| (Patience::new(Duration::from_secs(15), random.fork()), 0);
            let mut jobs: Vec<_> = (0..2 + seed % 2).map(job).collect();
            for tick in 0..4 * 900 {
                let now = start + Duration::from_millis(250 * tick);
                let free = room - jobs.iter().map(|(_, held)| held).sum::<u32>();
                let asking = jobs.iter_mut().filter_map(|(patience, held)| {
                    let step =
                        patience.decide(Some(PartialSet { held: *held, is_starting: false }), now);
                    *held *= u32::from(step != Move::GiveBack);
                    (step == Move::Ask).then_some(held)
                });
                if let Some(held) = asking.min().filter(|_| free > 0) {
                    *held += 1;
                }
                jobs.retain(|(_, held)| *held < needed);
            }
            assert!(jobs.is_empty(), "seed {seed}");
        }
    }

    #[test]
    fn nothing_is_given_back_while_containers_come_or_start() {
        let (start, second) = (Instant::now(), Duration::from_secs(1));
        let mut patience = Patience::new(second * 2, fastrand::Rng::with_seed(1));
        let mut decide = |at, held, is_starting| {
            patience.decide(Some(PartialSet { held, is_starting }), start + second * at)
        };
        assert!((1..20).all(|held| decide(held, held, false) == Move::Ask));
        assert_eq!(
            [decide(50, 19, true), decide(51, 19, false), decide(51, 0, false)],
            [Move::Ask, Move::GiveBack, Move::Pause]
        );
        assert_eq!(decide(53, 0, false), Move::Ask);
    }
}
