//! Tracks how many cores each user holds, and how many each has held recently.

use std::collections::HashMap;
use std::f64::consts::LN_2;
use std::time::Duration;

use mpictl_common::ids::UserName;

use super::Time;

/// Past use counts half as much after this long.
pub const HALF_LIFE: Duration = Duration::from_secs(7 * 86_400);
/// A core that is held, or is about to be, counts as this many seconds of use in advance. That makes users
/// take turns.
pub const ADVANCE_SECONDS: u64 = 3600;

#[derive(Default)]
pub struct Users(HashMap<UserName, Account>);

#[derive(Default, Clone, Copy)]
struct Account {
    cores: u64,
    /// Core seconds up to `until`, with the older ones discounted.
    recent: f64,
    until: Time,
}

impl Account {
    fn at(self, now: Time) -> Self {
        let kept = weight(now.since(self.until));
        let added = self.cores as f64 * HALF_LIFE.as_secs_f64() / LN_2 * (1.0 - kept);
        Self { recent: self.recent * kept + added, until: now, ..self }
    }
}

impl Users {
    /// Notes that one of the user's jobs held `before` cores, and now holds `after`.
    pub fn change_cores(&mut self, user: &UserName, before: u64, after: u64, now: Time) {
        let account = self.account(user, now);
        account.cores = (account.cores + after).saturating_sub(before);
    }

    /// Adds what the user had booked by `at`, under an earlier coordinator.
    pub fn add_past_use(&mut self, user: &UserName, core_seconds: f64, at: Time, now: Time) {
        self.account(user, now).recent += core_seconds * weight(now.since(at));
    }

    pub fn cores_of(&self, user: &UserName) -> u64 {
        self.0.get(user).map_or(0, |account| account.cores)
    }

    /// The core seconds by which fair share orders users.
    pub fn score(&self, user: &UserName, now: Time) -> u64 {
        let account = self.0.get(user).copied().unwrap_or_default().at(now);
        account.recent.ceil() as u64 + account.cores * ADVANCE_SECONDS
    }

    fn account(&mut self, user: &UserName, now: Time) -> &mut Account {
        let account = self.0.entry(user.clone()).or_default();
        *account = account.at(now);
        account
    }
}

fn weight(age: Duration) -> f64 {
    0.5f64.powf(age.div_duration_f64(HALF_LIFE))
}
