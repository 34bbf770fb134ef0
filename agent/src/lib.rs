//! The node agent and the shepherd of mpictl.
