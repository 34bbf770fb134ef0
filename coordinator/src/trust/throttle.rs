//! Limits how often one address may try to enrol.
//!
//! Each try adds to the address's debt, which is a length of time and shrinks as time passes. An
//! address with too much debt is turned away. A refused try costs far more than a good one, so
//! guessing is slow while many real agents behind one gateway still get in.

use std::collections::HashMap;
use std::net::IpAddr;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

const MAX_DEBT: Duration = Duration::from_secs(10);
const COST_OF_TRY: Duration = Duration::from_micros(500);
const COST_OF_REFUSAL: Duration = Duration::from_millis(500);
/// How many addresses are tracked. Past this, new ones wait until others are out of debt.
const MAX_ADDRESSES: usize = 65_536;

/// Holds the time at which each address will be out of debt.
#[derive(Default)]
pub struct Throttle(Mutex<HashMap<IpAddr, Instant>>);

impl Throttle {
    /// Says whether the address may try now, and charges it for the try if so.
    pub fn admit(&self, address: IpAddr, now: Instant) -> bool {
        let mut debts = self.debts();
        if debts.len() == debts.capacity().min(MAX_ADDRESSES) {
            debts.retain(|_, clear| *clear > now);
        }
        let admitted = debts
            .get(&address)
            .map_or(debts.len() < MAX_ADDRESSES, |clear| *clear < now + MAX_DEBT);
        if admitted {
            let clear = debts.entry(address).or_insert(now);
            *clear = now.max(*clear) + COST_OF_TRY;
        }
        admitted
    }

    /// Charges the address for a try that was refused.
    pub fn refused(&self, address: IpAddr, now: Instant) {
        self.debts().entry(address).and_modify(|clear| {
            *clear = (*clear + COST_OF_REFUSAL).min(now + MAX_DEBT + COST_OF_REFUSAL)
        });
    }

    fn debts(&self) -> MutexGuard<'_, HashMap<IpAddr, Instant>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_guesser_is_held_to_two_tries_a_second_and_a_crowd_gets_in() {
        let (throttle, now) = (Throttle::default(), Instant::now());
        let (guesser, gateway) = (IpAddr::from([10, 0, 0, 1]), IpAddr::from([10, 0, 0, 2]));
        let guesses = |at| {
            (0..1000)
                .filter(|_| throttle.admit(guesser, at))
                .inspect(|_| throttle.refused(guesser, at))
                .count()
        };
        assert_eq!([guesses(now), guesses(now + Duration::from_secs(1))], [20, 2]);
        assert_eq!((0..30_000).filter(|_| throttle.admit(gateway, now)).count(), 20_000);
    }
}
