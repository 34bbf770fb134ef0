//! Feeds arbitrary bytes to the server. From `pmi/`:
//!
//! ```text
//! mkdir -p fuzz/corpus
//! cargo +nightly fuzz run server fuzz/corpus fuzz/seeds -- -max_total_time=600
//! ```
#![no_main]

#[path = "../../tests/protocol/exercise.rs"]
mod exercise;

// The input's tail also sets the size of a read and the foreign data, so a seed is plain traffic.
libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let last = usize::from(input.last().copied().unwrap_or_default());
    exercise::check(input, 1 + last % 64, &input[input.len().saturating_sub(last)..]);
});
