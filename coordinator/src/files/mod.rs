//! Files on their way through the coordinator, of which it never holds more than a few chunks in
//! memory: [`Contents`] keeps inputs until nodes want them, and [`Parcels`] hands results on.

mod contents;
mod parcels;

pub use self::contents::{ContentError, Contents};
pub use self::parcels::Parcels;
