//! The node agent and the shepherd of mpictl.

pub mod frame;
pub mod process_tree;
