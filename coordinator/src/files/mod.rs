//! Files on their way through the coordinator. [`InputStore`] keeps a job's inputs until nodes ask
//! for them, and [`ResultRelay`] passes results to the client. Neither holds more than a few chunks
//! in memory. [`Suppliers`] gets an input from the client again if its copy is lost, and
//! [`InputCopies`] stands in for the client of a detached job that has outlived its first coordinator.

mod input_copies;
mod input_store;
mod result_relay;
mod stored_file;
mod suppliers;
mod user_files;

pub use self::input_copies::InputCopies;
pub use self::input_store::{InputError, InputStore, PartialUpload};
pub use self::result_relay::ResultRelay;
pub use self::suppliers::Suppliers;
