//! The server side of PMI, with no I/O.
