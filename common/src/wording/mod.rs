//! Puts a status into words, so that the command line and the web page say the same. The words are for
//! people, and may change in any release.

mod facts;
mod groups;
mod phrases;
mod states;

pub use self::facts::{COMMAND, Fact, facts};
pub use self::groups::{Group, PlacedRank, rank_groups, share_groups, sorted_ranks};
pub use self::phrases::{command, job_name, members, place_in_queue, run_time, span};
pub use self::states::{drain_reason, enforcement_name, has_ended, state_name};
