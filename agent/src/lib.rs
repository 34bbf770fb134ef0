//! The node agent and the shepherd of mpictl.

pub mod frame;
pub mod process_tree;
pub mod shepherd;
#[allow(unsafe_code)]
pub mod spawn;
