//! The coordinator of mpictl.
