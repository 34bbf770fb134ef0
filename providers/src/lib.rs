//! Ways of getting mpictl agents started.

pub mod local;
