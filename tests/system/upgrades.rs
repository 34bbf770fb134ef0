//! State directories that earlier releases wrote.
