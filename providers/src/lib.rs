//! Ways of getting mpictl agents started.
