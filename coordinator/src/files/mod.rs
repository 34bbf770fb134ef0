//! Files on their way through the coordinator. [`InputStore`] keeps a job's inputs until nodes ask
//! for them, and [`ResultRelay`] passes results to the client. Neither holds more than a few chunks
//! in memory.

mod input_store;
mod result_relay;

pub use self::input_store::{InputError, InputStore};
pub use self::result_relay::ResultRelay;
