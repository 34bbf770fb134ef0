//! How often one address may try to enrol. Each try puts the address further into debt, which time
//! pays off. A refused one costs far more, so a crowd of real agents behind one gateway gets in.

use std::collections::HashMap;
use std::net::IpAddr;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

const MAX_DEBT: Duration = Duration::from_secs(10);
const TRY: Duration = Duration::from_micros(500);
const REFUSAL: Duration = Duration::from_millis(500);
/// Past this, new addresses wait until others are out of debt.
const MAX_ADDRESSES: usize = 65_536;

/// When each address will be out of debt.
#[derive(Default)]
pub struct Throttle(Mutex<HashMap<IpAddr, Instant>>);

impl Throttle {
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
            *clear = now.max(*clear) + TRY;
        }
        admitted
    }

    pub fn refused(&self, address: IpAddr, now: Instant) {
        self.debts()
            .entry(address)
            .and_modify(|clear| *clear = (*clear + REFUSAL).min(now + MAX_DEBT + REFUSAL));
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
