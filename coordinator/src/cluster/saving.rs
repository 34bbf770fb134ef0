//! Tracks whether a job or a node is stored as it is now. Each has a revision, which is compared with
//! the one that was last written, and at most one write in progress.
//!
//! ```text
//! Unwritten -> Writing -> Stored    Stored -> Writing, when the revision differs
//!              Writing -> Failed    Failed -> Writing, when the revision differs or after a pause
//! ```

use std::time::Duration;

use super::Time;

/// The pause before a failed write is tried again.
const RETRY_PAUSE: Duration = Duration::from_secs(1);
/// A write that takes longer is slow. A disk that keeps up needs a few milliseconds.
const SLOW_WRITE: Duration = Duration::from_millis(50);

/// `R` is the revision. It must differ after each decision, and never return to an earlier value.
pub struct Saving<R>(State<R>);

enum State<R> {
    Unwritten,
    /// The write began at this time.
    Writing(R, Write, Time),
    Stored(R),
    Failed {
        revision: R,
        cause: String,
        retry_at: Time,
    },
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Write {
    First,
    Update,
    /// The write before this one failed.
    Retry,
}

impl<R> Default for Saving<R> {
    fn default() -> Self {
        Self(State::Unwritten)
    }
}

impl<R: Copy + PartialEq> Saving<R> {
    /// The state of something that was read from the store.
    pub fn stored(revision: R) -> Self {
        Self(State::Stored(revision))
    }

    pub fn has_stored(&self, revision: R) -> bool {
        matches!(self.0, State::Stored(stored) if stored == revision)
    }

    /// Why this revision could not be written, if that has been tried.
    pub fn failure(&self, revision: R) -> Option<&str> {
        match &self.0 {
            State::Failed { revision: tried, cause, .. } if *tried == revision => Some(cause),
            _ => None,
        }
    }

    /// Whether the last write failed.
    pub fn is_failing(&self) -> bool {
        matches!(self.0, State::Failed { .. } | State::Writing(_, Write::Retry, _))
    }

    /// Whether no write has ended yet.
    pub fn is_new(&self) -> bool {
        matches!(self.0, State::Unwritten | State::Writing(_, Write::First, _))
    }

    /// When the write in progress counts as slow.
    pub fn slow_at(&self) -> Option<Time> {
        if let State::Writing(.., began) = self.0 { Some(began + SLOW_WRITE) } else { None }
    }

    /// When a failed write is to be tried again.
    pub fn retry_at(&self) -> Option<Time> {
        if let State::Failed { retry_at, .. } = self.0 { Some(retry_at) } else { None }
    }

    /// Begins to write this revision if that is due, and returns whether it is.
    pub fn begin(&mut self, revision: R, now: Time) -> bool {
        let write = match self.0 {
            State::Unwritten => Write::First,
            State::Stored(stored) if stored != revision => Write::Update,
            State::Failed { revision: tried, retry_at, .. }
                if tried != revision || retry_at <= now =>
            {
                Write::Retry
            }
            State::Stored(_) | State::Failed { .. } | State::Writing(..) => return false,
        };
        self.0 = State::Writing(revision, write, now);
        true
    }

    /// Takes in the result of the write in progress.
    pub fn finish(&mut self, result: Result<(), String>, now: Time) {
        if let State::Writing(revision, ..) = self.0 {
            self.0 = match result {
                Ok(()) => State::Stored(revision),
                Err(cause) => State::Failed { revision, cause, retry_at: now + RETRY_PAUSE },
            };
        }
    }
}
