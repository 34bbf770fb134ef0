//! Tracks whether a job's attached `mpictl run` is still there.

use crate::cluster::Time;

pub struct ClientState {
    heard_at: Time,
    presence: Presence,
    gone_for_good: bool,
    /// How often the client has suspended or resumed the job.
    switches: u32,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Presence {
    Active,
    /// It has stopped itself with its connection open, so its silence means nothing.
    Suspended,
    /// Its connection closed while it was suspended. The ranks stay stopped, and silence counts again.
    SuspendedAndDisconnected,
}

impl ClientState {
    pub fn new(suspended: bool, now: Time) -> Self {
        let presence = if suspended { Presence::Suspended } else { Presence::Active };
        Self { heard_at: now, presence, gone_for_good: false, switches: 0 }
    }

    pub fn spoke(&mut self, suspended: bool, now: Time) {
        let switches = self.switches.wrapping_add((suspended != self.is_suspended()).into());
        *self = Self { gone_for_good: self.gone_for_good, switches, ..Self::new(suspended, now) };
    }

    pub fn disconnected(&mut self, now: Time) {
        if self.presence == Presence::Suspended {
            (self.presence, self.heard_at) = (Presence::SuspendedAndDisconnected, now);
        }
    }

    /// Gives the client a full timeout from now.
    pub fn forgive_silence(&mut self, now: Time) {
        self.heard_at = now;
    }

    /// Stops waiting for the client.
    pub fn give_up(&mut self) {
        self.gone_for_good = true;
    }

    pub fn is_given_up(&self) -> bool {
        self.gone_for_good
    }

    /// Whether the client has asked for the ranks to be stopped.
    pub fn is_suspended(&self) -> bool {
        self.presence != Presence::Active
    }

    /// A number that changes whenever [`Self::is_suspended`] does, and never changes back.
    pub fn revision(&self) -> u32 {
        self.switches
    }

    /// Since when the client has been silent. `None` while its silence does not count.
    pub fn silent_since(&self) -> Option<Time> {
        (self.presence != Presence::Suspended && !self.gone_for_good).then_some(self.heard_at)
    }
}
