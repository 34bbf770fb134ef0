//! Reads and writes sizes, durations and counts in the forms that users know.

use std::fmt;
use std::str::FromStr;
use std::time::Duration;

use jiff::fmt::friendly::{SpanParser, SpanPrinter};
use jiff::{SignedDuration, SpanRelativeTo};

/// The longest duration that any option takes: ten years.
pub const MAX_DURATION: Duration = Duration::from_secs(3650 * 86_400);

/// Text that is not a size or not a duration.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum UnitError {
    #[error("{0:?} is not a size: write a number and a binary unit, such as 512M or 4GiB")]
    Size(String),
    #[error("{0:?} is not a duration of up to 3650d: write 500ms, 90s, 10m or 1h30m")]
    Duration(String),
}

/// A number of bytes. Every unit is binary, as batch systems have it, and a unit is required,
/// since those systems disagree about a bare number.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Size(pub u64);

impl FromStr for Size {
    type Err = UnitError;

    fn from_str(text: &str) -> Result<Self, UnitError> {
        let invalid = || UnitError::Size(text.to_owned());
        let lower = text.trim().to_ascii_lowercase();
        let (number, unit) = lower.split_at(lower.find(char::is_alphabetic).ok_or_else(invalid)?);
        let power = match unit.trim_end_matches("ib").trim_end_matches('b') {
            "" if unit == "b" => 0,
            "k" => 1,
            "m" => 2,
            "g" => 3,
            "t" => 4,
            _ => return Err(invalid()),
        };
        let bytes = number.trim().parse::<f64>().map_err(|_| invalid())? * 1024f64.powi(power);
        (1.0..2f64.powi(60)).contains(&bytes).then_some(Self(bytes as u64)).ok_or_else(invalid)
    }
}

impl fmt::Display for Size {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let power = (self.0.max(1).ilog2() / 10).min(4);
        let tenths = (self.0 as f64 / 1024f64.powi(power as i32) * 10.0).round();
        write!(formatter, "{} {}", tenths / 10.0, ["B", "KiB", "MiB", "GiB", "TiB"][power as usize])
    }
}

/// Reads `500ms`, `90s`, `1h30m` or `7d`. A bare number is seconds.
pub fn parse_duration(text: &str) -> Result<Duration, UnitError> {
    let lower = text.trim().to_ascii_lowercase();
    let duration = match lower.parse::<f64>() {
        Ok(seconds) => Duration::try_from_secs_f64(seconds).ok(),
        Err(_) => SpanParser::new()
            .parse_span(&lower)
            .and_then(|span| span.to_duration(SpanRelativeTo::days_are_24_hours()))
            .and_then(Duration::try_from)
            .ok(),
    };
    duration.filter(|d| *d <= MAX_DURATION).ok_or_else(|| UnitError::Duration(text.to_owned()))
}

/// Writes a duration to the millisecond, in a form that [`parse_duration`] reads.
pub fn show_duration(duration: Duration) -> String {
    SpanPrinter::new()
        .spacing(jiff::fmt::friendly::Spacing::None)
        .duration_to_string(&SignedDuration::from_millis(millis(duration.min(MAX_DURATION)) as i64))
}

/// Converts a duration to milliseconds, for the protocol's `_ms` fields.
pub fn millis(duration: Duration) -> u64 {
    duration.as_millis().try_into().unwrap_or(u64::MAX)
}

/// Writes a number with its noun, as in `1 node` or `3 nodes`.
pub fn count(number: impl TryInto<u64>, noun: &str) -> String {
    let number = number.try_into().unwrap_or(u64::MAX);
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    #[test]
    fn sizes_are_binary_and_need_a_unit() {
        for text in ["4G", "4g", "4GiB", "4GB", "4096M", " 4 GiB "] {
            assert_eq!(text.parse(), Ok(Size(4 << 30)), "{text}");
        }
        assert_eq!("1.5k".parse(), Ok(Size(1536)));
        for text in ["4096", "", "G", "-1G", "0M", "4X", "4ib", "1e3M", "99999999999T"] {
            assert!(text.parse::<Size>().is_err(), "{text}");
        }
        assert_eq!(
            [Size(64 << 20), Size(1536), Size(0)].map(|s| s.to_string()),
            ["64 MiB", "1.5 KiB", "0 B"]
        );
    }

    #[test]
    fn durations_take_units_or_bare_seconds() {
        for (text, ms) in
            [("500ms", 500), ("90", 90_000), ("0.5", 500), ("1h30M", 5_400_000), ("1d", 86_400_000)]
        {
            assert_eq!(parse_duration(text), Ok(Duration::from_millis(ms)), "{text}");
        }
        for text in ["", "-1", "-1s", "soon", "nan", "inf", "1 month", "3651d"] {
            assert!(parse_duration(text).is_err(), "{text}");
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn shown_durations_read_back(ms in 0..1u64 << 34) {
            let duration = Duration::from_millis(ms);
            prop_assert_eq!(parse_duration(&show_duration(duration)), Ok(duration));
        }
    }
}
