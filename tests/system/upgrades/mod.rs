//! Upgrades: the state of earlier releases opens, and peers of different versions work together.

mod capabilities;
mod rolling;
mod states;
